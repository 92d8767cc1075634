//! What a training step needs between the fused ops: arithmetic with broadcasting, copies, sums and
//! random tensors. Results are computed in f32 and rounded once.

mod arrange;
mod map;
mod random;
mod sum;

pub use arrange::{aligned_rows, as_matrix, concat, contiguous, reshape};
pub use map::{accumulate, cast, copy, discard_if_faulted, fill, full, functions::*, mul_assign};
pub use random::randn;
pub use sum::{mean, sum, sum_of_squares, sum_to};

use backfuse_cuda::{Program, Specs};
use backfuse_tensor::DType;

/// A program for each regime of this crate's device code, for checking that all of it compiles.
#[doc(hidden)]
pub fn cuda_programs(_: Specs, dtype: DType) -> Vec<Program> {
    [map::cuda::programs(dtype), sum::cuda::programs(dtype), vec![random::cuda::program(dtype)]].concat()
}
