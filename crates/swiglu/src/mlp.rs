//! A whole SwiGLU layer: one product for the gate and `up`, the activation, and the down projection. On Hopper the
//! first product applies the activation to its own sums, which spares a pass over them.

use backfuse_cuda::Source;
use backfuse_matmul::{
    grouped::Groups,
    linear::{self, ForParameters, Layer},
};
use backfuse_tensor::{Context, Result, Tensor};

use crate::{Input, Options, linear as down};

pub(crate) static GATE: Source = Source(&linear::with_gate(("gate.cuh", include_str!("gate.cuh"))));

/// What [`backward`] needs.
pub struct Saved {
    gate_up: linear::Saved,
    down: down::Saved,
}

/// `down(silu(gate) * up)`, where the first of `layers` gives the gate and then `up`. `needs` says which gradients
/// are wanted: that of `x`, and those of each layer's [parameters](Layer::parameters).
pub fn forward(
    ctx: &Context,
    x: &Tensor,
    [gate_up, down]: [&Layer<Tensor>; 2],
    groups: Option<Groups<'_>>,
    needs: [bool; 9],
) -> Result<(Tensor, Saved)> {
    let [first @ .., _, _, _, _] = needs;
    let ([.., weight, bias, a, b], needs_packed) = (needs, first.contains(&true));
    // SAFETY: the gate only computes with its two numbers.
    let (packed, hidden, gate_up) =
        unsafe { linear::forward_gated(ctx, x, gate_up, groups, first, Some(&GATE)) }?;
    let (input, needs_input) = (Input::Packed(&packed), [needs_packed, false]);
    let activated = match hidden {
        Some(hidden) => (hidden, crate::Saved::new(input, Options::SWIGLU, needs_input)?),
        None => crate::forward(ctx, input, Options::SWIGLU, needs_input)?,
    };
    let (out, down) = down::after(ctx, activated, down, groups, [needs_packed, weight, bias, a, b])?;
    Ok((out, Saved { gate_up, down }))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.gate_up.check().and(self.down.check())
    }
}

/// The wanted gradients of `x` and of each layer's parameters. One that has a main gradient is added into that, and
/// not returned.
pub fn backward(
    ctx: &Context,
    saved: &Saved,
    upstream: &Tensor,
    main_grads: [ForParameters<&Tensor>; 2],
) -> Result<(Option<Tensor>, [ForParameters<Tensor>; 2])> {
    let ([packed, _], down) = down::backward_with(ctx, &saved.down, upstream, main_grads[1])?;
    let first = packed.map(|packed| linear::backward(ctx, &saved.gate_up, &packed, main_grads[0]));
    let (x, gate_up) = first.transpose()?.unwrap_or_default();
    Ok((x, [gate_up, down]))
}
