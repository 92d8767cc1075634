use backfuse_swiglu::{Activation, Input, Options, backward, forward, linear};
use backfuse_tensor::Tensor;
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

/// With whether the input is interleaved.
fn options(call: &Call<'_>) -> PyResult<(Options, bool)> {
    let (slope, interleaved): (Option<f32>, bool) = (call.option("slope")?, call.option("interleaved")?);
    let swish = Activation::Swish(slope.unwrap_or(1.0));
    let activations = [("silu", Activation::Silu), ("gelu_tanh", Activation::GeluTanh), ("swish", swish)];
    let activation = call.choice("activation", &activations)?;
    if slope.is_some() && !matches!(activation, Activation::Swish(_)) {
        return Err(call.refusal("slope", "given", "none, unless the activation is swish"));
    }
    if interleaved && call.tensors[1].is_some() {
        return Err(call.refusal("up", "given", "none, since an interleaved `gate` holds it"));
    }
    let options = Options {
        activation,
        gate_multiplier: call.option("gate_multiplier")?,
        down_multiplier: call.option("down_multiplier")?,
        limit: call.option("limit")?,
        up_offset: call.option("up_offset")?,
    };
    Ok((options, interleaved))
}

fn input<'a>(gate: &'a Tensor, up: Option<&'a Tensor>, interleaved: bool) -> Input<&'a Tensor> {
    match up {
        Some(up) => Input::Separate(gate, up),
        None if interleaved => Input::Interleaved(gate),
        None => Input::Packed(gate),
    }
}

pub fn swiglu(call: &Call<'_>) -> PyResult<Outcome> {
    let ((options, interleaved), needs) = (options(call)?, call.needs());
    call.run(&["gate", "up?"], |ctx, [gate], [up]| {
        let (out, saved) = forward(ctx, input(gate, up, interleaved), options, needs)?;
        Ok(Done::new([out]).with_simple_backward(saved, backward))
    })
}

pub fn glu_linear(call: &Call<'_>) -> PyResult<Outcome> {
    let ((options, interleaved), needs) = (options(call)?, call.needs());
    call.run(&["gate", "up?", "weight"], |ctx, [gate, weight], [up]| {
        let (out, saved) = linear::forward(ctx, input(gate, up, interleaved), weight, options, needs)?;
        Ok(Done::new([out]).with_simple_backward(saved, linear::backward))
    })
}
