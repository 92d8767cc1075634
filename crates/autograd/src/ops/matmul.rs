use backfuse_matmul::{Options, Saved, backward, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

impl Var {
    /// `self [.., M, K] · other [.., K, N]`, with broadcast batch axes.
    pub fn matmul(&self, other: &Var) -> Result<Var> {
        self.matmul_with(other, Options::default())
    }

    /// [`Var::matmul`] with options.
    pub fn matmul_with(&self, other: &Var, options: Options) -> Result<Var> {
        apply(
            "matmul",
            [self, other],
            |ctx, [a, b], needs| forward(ctx, a, b, options, needs),
            |ctx, saved, upstream, _| backward(ctx, saved, upstream),
        )
    }
}
