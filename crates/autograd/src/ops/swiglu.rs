use backfuse_swiglu::{Input, Options, Saved, backward, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// `silu(gate) * up`.
pub fn swiglu(gate: &Var, up: &Var) -> Result<Var> {
    glu(Input::Separate(gate, up), Options::SWIGLU)
}

/// [`swiglu`] of the two halves of the last axis, gate first.
pub fn swiglu_packed(packed: &Var) -> Result<Var> {
    glu(Input::Packed(packed), Options::SWIGLU)
}

/// `gelu(gate) * up`, with GELU in its tanh form.
pub fn geglu(gate: &Var, up: &Var) -> Result<Var> {
    glu(Input::Separate(gate, up), Options::GEGLU)
}

/// Any gated activation.
pub fn glu(input: Input<&Var>, options: Options) -> Result<Var> {
    let (&first, second) = input.parts();
    apply(
        "swiglu",
        [first, second.unwrap_or(&&first.detach())],
        |ctx, parts, needs| forward(ctx, input.with(parts), options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}
