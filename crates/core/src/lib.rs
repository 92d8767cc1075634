//! Dtypes, layouts and errors, and the few pieces that every back end shares.

mod dtype;
mod error;
pub mod fault;
mod layout;
pub mod ordered;
pub mod pool;
mod real;
mod walk;

pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use layout::{Dims, Layout, MAX_RANK, broadcast_shapes, dims};
pub use real::Real;
pub use walk::Walk;
