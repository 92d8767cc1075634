use backfuse_tensor::{Result, Tensor};
use backfuse_xent::{Options, Saved, backward, forward};

use crate::{Var, apply};

super::saved_state!(Saved);

/// The cross entropy of `logits [.., classes]` against the class numbers `target [..]`.
pub fn cross_entropy(logits: &Var, target: &Tensor, options: Options) -> Result<Var> {
    apply(
        "cross_entropy",
        [logits],
        |ctx, [logits], [needs]| forward(ctx, logits, target, &options, needs),
        |ctx, saved, upstream, _| Ok([Some(backward(ctx, saved, upstream)?)]),
    )
}
