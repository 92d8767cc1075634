//! The built-in ops.

mod concat;
mod elementwise;
mod embed;
mod l1;
mod leaves;
mod linear;
mod matmul;
mod moe;
mod norm;
mod rope;
mod sdpa;
mod sum;
mod swiglu;
mod views;
mod xent;

pub use concat::concat;
pub use embed::{embedding, embedding_with};
pub use l1::l1_loss;
pub use linear::{Linear, LowRank, glu_linear, glu_linear_with, swiglu_mlp};
pub use moe::{grouped_matmul, permute_tokens, route, unpermute_tokens};
pub use norm::{add_rms_norm, gated_rms_norm, layer_norm, rms_norm};
pub use rope::{rms_norm_rope, rope, rope_with, split_rope};
pub use sdpa::{sdpa, sdpa_with};
pub use swiglu::{geglu, glu, swiglu, swiglu_packed};
pub use xent::{
    Head, cross_entropy, cross_entropy_with, linear_cross_entropy, linear_cross_entropy_with,
    linear_log_probs,
};

use backfuse_tensor::{Context, Result, Tensor};

use crate::{Gradient, Var, apply};

impl Var {
    /// Records an op that is linear in its one input, so that its backward needs nothing saved.
    fn linear_map<G: Into<Gradient>>(
        &self,
        op: &'static str,
        forward: impl FnOnce(&Context, &Tensor) -> Result<Tensor>,
        backward: impl Fn(&Context, &Tensor) -> Result<G> + Send + Sync + 'static,
    ) -> Result<Var> {
        apply(
            op,
            [self],
            |ctx, [x], _| Ok((forward(ctx, x)?, ())),
            move |ctx, _, upstream, _| Ok([Some(backward(ctx, upstream)?)]),
        )
    }
}

/// For an op crate whose backward takes a second output's gradient, whether or not the call had that output.
fn first_two<const O: usize>(upstream: [Option<&Tensor>; O]) -> [Option<&Tensor>; 2] {
    [upstream[0], upstream.get(1).copied().flatten()]
}

/// For an op crate whose `None` stands for a gradient of zero.
fn or_zero<const N: usize>(grads: [Option<Tensor>; N]) -> [Option<Gradient>; N] {
    grads.map(|grad| Some(grad.map_or(Gradient::Zero, Gradient::Dense)))
}

/// An op crate's `Saved` owns its check, which names the op itself.
macro_rules! saved_state {
    ($saved:ty) => {
        impl crate::SavedState for $saved {
            fn check(&self, _: &'static str) -> backfuse_tensor::Result<()> {
                <$saved>::check(self)
            }
        }
    };
}

use saved_state;
