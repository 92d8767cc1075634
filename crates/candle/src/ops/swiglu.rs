use backfuse_swiglu::{Input, Options, backward, forward};
use candle_core::{Result, Tensor};

use crate::call::{Call, Input::Differentiable};

/// `silu(gate) * up` of the two halves of the last axis, gate first, as `candle_nn::ops::swiglu`.
pub fn swiglu(packed: &Tensor) -> Result<Tensor> {
    swiglu_with(Input::Packed(packed), Options::SWIGLU)
}

/// `silu(gate) * up` of two tensors of one shape.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    swiglu_with(Input::Separate(gate, up), Options::SWIGLU)
}

/// Any gated activation, of a gate and an `up` in any arrangement.
pub fn swiglu_with(input: Input<&Tensor>, options: Options) -> Result<Tensor> {
    let (&first, up) = input.parts();
    let (name, len) =
        if up.is_some() { ("gate", first.elem_count()) } else { ("packed", first.elem_count() / 2) };
    let absent = first.detach();
    let parents = [first, up.copied().unwrap_or(&absent)];
    let inputs = [Differentiable(name, first), Differentiable("up", parents[1])];
    let (call, (out, saved)) = Call::forward("swiglu", inputs, len, |ctx, arrays| {
        forward(ctx, input.with(arrays.each_ref()), options, parents.map(Tensor::track_op))
    })?;
    call.output(out, parents, move |ctx, upstream| backward(ctx, &saved, upstream))
}
