//! What a training step needs between the fused ops: arithmetic with broadcasting, copies, sums, sorting
//! and random tensors. Results are computed in f32 and rounded once.
//!
//! ```
//! use backfuse_elementwise::{Reduction, l1_loss, l1_loss_backward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let x = Tensor::from_slice(&[1.0f32, 5.0], &[2], Cpu)?;
//! let target = Tensor::from_slice(&[2.0f32, 2.0], &[2], Cpu)?;
//! let (loss, saved) = l1_loss(&ctx, &x, &target, Reduction::Mean, [true, false])?;
//! assert_eq!(loss.item()?, 2.0);
//!
//! let [grad_x, _] = l1_loss_backward(&ctx, &saved, &Tensor::from_slice(&[1.0f32], &[], Cpu)?)?;
//! assert_eq!(grad_x.unwrap().to_f32_vec()?, [-0.5, 0.5]);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod arrange;
mod l1;
mod map;
mod random;
mod round;
mod sort;
mod sum;

pub use arrange::{aligned_rows, as_matrix, concat, contiguous, merge_rows, realize, reshape};
pub use l1::{SavedL1, l1_loss, l1_loss_backward};
pub use map::{accumulate, cast, copy, fill, full, functions::*, mul_assign};
pub use random::randn;
pub use round::round_to_integers;
pub use sum::{Reduction, mean, sum, sum_of_squares, sum_to};
// For the other op crates and the engine.
#[doc(hidden)]
pub use {
    map::{
        cuda::{prepare_fill, prepare_rounding},
        discard_if_faulted,
    },
    random::mix_seed,
    sort::{Key, sort_ids},
};

use backfuse_cuda::{Program, Specs};
use backfuse_tensor::DType;

/// A program for each regime of this crate's device code, for checking that all of it compiles.
#[doc(hidden)]
pub fn cuda_programs(_: Specs, dtype: DType) -> Vec<Program> {
    let others = [
        random::cuda::program(dtype),
        l1::cuda::program(dtype),
        round::cuda::program(dtype, DType::I16),
        sort::cuda::program(DType::I16),
    ];
    [map::cuda::programs(dtype), sum::cuda::programs(dtype), others.into()].concat()
}
