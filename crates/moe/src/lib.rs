//! What surrounds the experts of a mixture-of-experts layer: choosing each token's experts, sorting tokens by
//! expert, and summing their results. Nothing waits for the device, and everything repeats bit for bit.

pub mod dispatch;
pub mod reference;
pub mod route;

use backfuse_cuda::{Program, Specs, pack_len};
use backfuse_tensor::DType;

/// A program for each regime of this crate's device code, for checking that all of it compiles.
#[doc(hidden)]
pub fn cuda_programs(_: Specs, dtype: DType) -> Vec<Program> {
    vec![
        route::cuda::program(dtype, 128),
        dispatch::cuda::program([dtype; 2], 1),
        dispatch::cuda::program([dtype, DType::F32], pack_len(dtype, 0)),
    ]
}
