//! The built-in ops.

mod concat;
mod elementwise;
mod embed;
mod matmul;
mod norm;
mod rope;
mod sdpa;
mod sum;
mod swiglu;
mod views;
mod xent;

pub use concat::concat;
pub use embed::embedding;
pub use norm::rms_norm;
pub use rope::rope;
pub use sdpa::sdpa;
pub use swiglu::{swiglu, swiglu_packed};
pub use xent::{
    Head, cross_entropy, cross_entropy_with, linear_cross_entropy, linear_cross_entropy_with,
    linear_log_probs,
};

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
