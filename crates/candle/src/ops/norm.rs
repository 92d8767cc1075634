use backfuse_norm::{Member, Options, backward, forward};
use candle_core::{Result, Tensor};

use crate::call::{Call, Input::Differentiable};

/// RMSNorm of `x [.., width]` over its last axis, times `weight [width]`, as `candle_nn::ops::rms_norm`.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    rms_norm_with(x, weight, Options { eps, ..Options::default() })
}

/// [`rms_norm`] with options.
pub fn rms_norm_with(x: &Tensor, weight: &Tensor, options: Options) -> Result<Tensor> {
    normalise("rms_norm", x, weight, None, options)
}

/// LayerNorm of `x [.., width]` over its last axis, with a `weight` and a `bias` of `[width]`, as
/// `candle_nn::ops::layer_norm`.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    normalise("layer_norm", x, weight, Some(bias), Options { eps, ..Options::default() })
}

/// [`rms_norm`] of `x + residual`, and that sum, in one pass.
pub fn add_rms_norm(x: &Tensor, residual: &Tensor, weight: &Tensor, eps: f32) -> Result<(Tensor, Tensor)> {
    add_rms_norm_with(x, residual, weight, Options { eps, ..Options::default() })
}

/// [`add_rms_norm`] with options.
pub fn add_rms_norm_with(
    x: &Tensor,
    residual: &Tensor,
    weight: &Tensor,
    options: Options,
) -> Result<(Tensor, Tensor)> {
    let inputs =
        [Differentiable("x", x), Differentiable("residual", residual), Differentiable("weight", weight)];
    let needs = [x.track_op() || residual.track_op(), weight.track_op(), false];
    let (call, (outputs, saved)) =
        Call::forward("add_rms_norm", inputs, x.elem_count(), |ctx, [x, residual, weight]| {
            forward(ctx, Member::AddRms(residual), x, Some(weight), options, needs)
        })?;
    // A node has one result, so the sum is a node of its own, on which the norm depends.
    let to_both =
        Box::new(|_: &Tensor, upstream: &Tensor| Ok([Some(upstream.clone()), Some(upstream.clone()), None]));
    let summed =
        call.output_with(outputs.summed.expect("the member has this output"), &[x, residual], to_both)?;
    let normed = call.output(outputs.normed, [&summed, weight], move |ctx, upstream| {
        backward(ctx, &saved, [Some(upstream), None]).map(|[summed, weight, _]| [summed, weight])
    })?;
    Ok((normed, summed))
}

fn normalise(
    op: &'static str,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: Options,
) -> Result<Tensor> {
    let absent = weight.detach();
    let parents = [x, weight, bias.unwrap_or(&absent)];
    let inputs =
        [Differentiable("x", x), Differentiable("weight", weight), Differentiable("bias", parents[2])];
    let (call, (outputs, saved)) = Call::forward(op, inputs, x.elem_count(), |ctx, [x, weight, given]| {
        let member = if bias.is_some() { Member::Layer(Some(given)) } else { Member::Rms };
        forward(ctx, member, x, Some(weight), options, parents.map(Tensor::track_op))
    })?;
    call.output(outputs.normed, parents, move |ctx, upstream| backward(ctx, &saved, [Some(upstream), None]))
}
