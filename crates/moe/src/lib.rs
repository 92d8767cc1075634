//! What surrounds the experts of a mixture-of-experts layer: choosing each token's experts, sorting tokens by
//! expert, and summing their results. Nothing waits for the device, and everything repeats bit for bit.
//!
//! ```
//! use backfuse_moe::{dispatch, route};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let logits = Tensor::from_slice(&[3.0f32, 0.0, 3.0], &[1, 3], Cpu)?;
//! let ([weights, chosen], _) = route::forward(&ctx, &logits, route::Options::top(2))?;
//! let sorted = dispatch::Dispatch::new(&chosen, 3)?;
//! // What the two chosen experts made of the token.
//! let rows = Tensor::from_slice(&[4.0f32, 8.0], &[2, 1], Cpu)?;
//! let (out, saved) = dispatch::unpermute(&ctx, &rows, &weights, &sorted, [true; 2])?;
//! assert_eq!(out.item()?, 6.0);
//!
//! let upstream = Tensor::from_slice(&[10.0f32], &[1, 1], Cpu)?;
//! let [grad_rows, grad_weights] = dispatch::unpermute_backward(&ctx, &saved, &upstream)?;
//! assert_eq!(grad_rows.unwrap().to_f32_vec()?, [5.0, 5.0]);
//! assert_eq!(grad_weights.unwrap().to_f32_vec()?, [40.0, 80.0]);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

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
