//! The parts of the `backfuse` program: a decoder and its files, the data, and training.

pub mod data;
pub mod model;
pub mod run;
mod source;
pub mod train;

pub use source::Source;
