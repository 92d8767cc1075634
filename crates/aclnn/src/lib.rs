//! CANN's operators on backfuse's tensors.
