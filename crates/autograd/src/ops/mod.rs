//! The built-in ops.

mod concat;
mod elementwise;
mod embed;
mod l1;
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

use backfuse_tensor::Tensor;

use crate::Gradient;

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
