use backfuse_swiglu::{Saved, SavedPacked, backward, backward_packed, forward, forward_packed};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);
super::saved_state!(SavedPacked);

/// `silu(gate) * up`.
pub fn swiglu(gate: &Var, up: &Var) -> Result<Var> {
    apply(
        "swiglu",
        [gate, up],
        |ctx, [gate, up], needs| forward(ctx, gate, up, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}

/// [`swiglu`] of the two halves of the last axis, gate first.
pub fn swiglu_packed(packed: &Var) -> Result<Var> {
    apply(
        "swiglu",
        [packed],
        |ctx, [packed], _| forward_packed(ctx, packed),
        |ctx, saved, upstream, _| Ok([Some(backward_packed(ctx, saved, upstream)?)]),
    )
}
