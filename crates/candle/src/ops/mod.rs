//! A file for each op, which only says what its inputs are and calls its crate.
//!
//! An input that is not given is stood in for by another that is, detached.

pub mod embed;
pub mod norm;
pub mod rope;
pub mod sdpa;
pub mod swiglu;
pub mod xent;

use candle_core::Tensor;

/// The length of the last axis. The op crates refuse a tensor that has none.
fn width(tensor: &Tensor) -> usize {
    tensor.dims().last().copied().unwrap_or(1)
}
