//! The parts of the `backfuse` program: a decoder and its files, the data, and training.
//!
//! They are public for the program and its tests, and may change in any release. The library is the `backfuse` crate.

pub mod data;
pub mod model;
pub mod run;
mod source;
pub mod train;

pub use source::Source;
