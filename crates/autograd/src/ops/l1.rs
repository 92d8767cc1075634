use backfuse_elementwise::{self as elementwise, Reduction, SavedL1};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(SavedL1);

/// `|input - target|`, reduced, for tensors of one shape and dtype. A tie or a NaN passes no gradient.
pub fn l1_loss(input: &Var, target: &Var, reduction: Reduction) -> Result<Var> {
    apply(
        "l1_loss",
        [input, target],
        |ctx, [input, target], needs| elementwise::l1_loss(ctx, input, target, reduction, needs),
        |ctx, saved, upstream, _| elementwise::l1_loss_backward(ctx, saved, upstream),
    )
}
