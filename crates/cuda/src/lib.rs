//! The NVIDIA back end: memory, streams, run-time compilation, launches and cuBLASLt. It knows no op.
//!
//! The driver, NVRTC and cuBLASLt are loaded when first needed, so building needs no toolkit.

mod blas;
mod buffer;
mod cache;
mod compile;
mod fault;
mod gpu;
mod graph;
mod launch;
mod libraries;
mod modules;
mod nccl;
mod stream;
mod tensor_map;

pub use blas::{Gemm, GemmOperand};
pub use buffer::Buffer;
pub use compile::{MATRIX_UNITS, Program, Source};
pub use fault::FaultSite;
pub use gpu::{Gpu, Specs, device_count};
pub use graph::Graph;
pub use launch::{Arg, Divisor, Grid};
pub use libraries::prefer_pip_sites;
pub use nccl::{Communicator, NcclId};
pub use stream::Stream;
pub use tensor_map::TensorMap;

/// Elements of `dtype` in the widest access of at most 16 bytes that divides `width`.
pub fn pack_len(dtype: backfuse_core::DType, width: usize) -> usize {
    1 << (width | (16 / dtype.size())).trailing_zeros()
}
