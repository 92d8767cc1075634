//! Cross entropy, with its gradient made in the same pass: from logits with [`forward`], or from hidden states
//! and an output layer with [`linear`], which never holds all the logits.
//!
//! ```
//! use backfuse_xent::{Options, Returns, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let logits = Tensor::from_slice(&[0.0f32; 4], &[1, 4], Cpu)?;
//! let target = Tensor::from_slice(&[3], &[1], Cpu)?;
//! let (loss, _, saved) = forward(&ctx, &logits, &target, &Options::default(), Returns::default(), true)?;
//! assert!((loss.item()? - 4f32.ln()).abs() < 1e-4);
//!
//! let grad = backward(&ctx, &saved, &Tensor::from_slice(&[1.0f32], &[], Cpu)?)?;
//! assert!((grad.narrow(1, 3, 1)?.item()? + 0.75).abs() < 1e-4);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod classes;
mod criterion;
mod from_softmax;
pub mod linear;
mod logits;
mod options;
pub mod reference;
mod rows;
mod tokens;

pub use backfuse_elementwise::Reduction;
pub use from_softmax::backward_from_softmax;
pub use logits::{Saved, backward, forward};
pub use options::{Extras, Options, Returns};

use backfuse_cuda::{Program, Specs};
use backfuse_tensor::DType;

/// A program for each regime of this crate's device code, for checking that all of it compiles.
#[doc(hidden)]
pub fn cuda_programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let small =
        [tokens::cuda::program(DType::I64), from_softmax::cuda::program([DType::F32, dtype, DType::I32])];
    [&rows::cuda::programs(specs, dtype)[..], &small].concat()
}
