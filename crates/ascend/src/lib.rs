//! The Ascend back end of backfuse.
