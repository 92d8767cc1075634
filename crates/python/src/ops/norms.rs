use backfuse_norm::{Casting, Member, Options, backward, forward};
use backfuse_tensor::{Context, Result, Tensor};
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

pub fn options(call: &Call<'_>) -> PyResult<Options> {
    let modes = [("llama", Casting::Llama), ("gemma", Casting::Gemma), ("none", Casting::None)];
    Ok(Options {
        eps: call.option("eps")?,
        offset: call.option("offset")?,
        casting: call.choice("mode", &modes)?,
    })
}

pub fn rms_norm(call: &Call<'_>) -> PyResult<Outcome> {
    let (options, needs) = (options(call)?, call.needs());
    call.run(&["x", "weight?"], |ctx, [x], [weight]| normalise(ctx, Member::Rms, x, weight, options, needs))
}

pub fn add_rms_norm(call: &Call<'_>) -> PyResult<Outcome> {
    let (options, needs) = (options(call)?, call.needs());
    call.run(&["x", "weight?", "residual"], |ctx, [x, residual], [weight]| {
        normalise(ctx, Member::AddRms(residual), x, weight, options, needs)
    })
}

pub fn gated_rms_norm(call: &Call<'_>) -> PyResult<Outcome> {
    let (options, needs) = (options(call)?, call.needs());
    call.run(&["x", "weight?", "gate"], |ctx, [x, gate], [weight]| {
        normalise(ctx, Member::GatedRms(gate), x, weight, options, needs)
    })
}

pub fn layer_norm(call: &Call<'_>) -> PyResult<Outcome> {
    let (options, needs) = (Options { eps: call.option("eps")?, ..Options::default() }, call.needs());
    call.run(&["x", "weight?", "bias?"], |ctx, [x], [weight, bias]| {
        normalise(ctx, Member::Layer(bias), x, weight, options, needs)
    })
}

fn normalise(
    ctx: &Context,
    member: Member<'_>,
    x: &Tensor,
    weight: Option<&Tensor>,
    options: Options,
    needs: [bool; 3],
) -> Result<Done> {
    let (outputs, saved) = forward(ctx, member, x, weight, options, needs)?;
    let has_sum = outputs.summed.is_some();
    Ok(Done::new([outputs.normed].into_iter().chain(outputs.summed)).with_backward(
        saved,
        move |ctx, saved, upstream| {
            backward(ctx, saved, [upstream[0].as_ref(), upstream[1].as_ref().filter(|_| has_sum)])
        },
    ))
}
