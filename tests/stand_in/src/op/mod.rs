//! Everything that an operator is written with. See `cast.rs` for the smallest one.

pub mod argument;
pub mod descriptor;
mod dtype;
pub mod executor;
mod shape;
mod tensor;
mod transfer;

pub use dtype::{DType, Element, Scalar};
pub(crate) use executor::operator;
pub use executor::{Kernel, kernel};
pub use shape::{axis_index, broadcast_shapes};
pub use tensor::{Out, Tensor};

pub use crate::error::{Error, Result};
pub(crate) use crate::error::{refuse, require};
pub use crate::runtime::device::deterministic;
