use backfuse_norm::{Options, Saved, backward, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// RMSNorm of `x [.., width]` over its last axis, times `offset + weight [width]`.
pub fn rms_norm(x: &Var, weight: &Var, options: Options) -> Result<Var> {
    apply(
        "rms_norm",
        [x, weight],
        |ctx, [x, weight], needs| forward(ctx, x, weight, options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}
