//! Tensors, devices, and the context that ops run in. Nothing here computes or knows of graphs.

mod access;
mod arena;
mod check;
mod context;
mod device;
mod replay;
mod saved;
mod scalar;
mod storage;
mod tensor;
mod transfer;
mod watch;

pub use access::{Reader, Writer};
pub use backfuse_core::{DType, Dims, Element, Error, Layout, Real, Result, Walk, broadcast_shapes, dims};
pub use check::Check;
pub use context::{Allocator, Backend, Context};
pub use device::Device;
pub use replay::Replay;
pub use saved::SavedTensor;
pub use scalar::Scalar;
pub use storage::{ForeignMemory, Lender};
pub use tensor::Tensor;
pub use watch::{Used, UsedTensor, watch};
