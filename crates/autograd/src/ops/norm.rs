use backfuse_norm::{Member, Options, Saved, backward, forward};
use backfuse_tensor::{Result, Tensor};

use super::{first_two, or_zero};
use crate::{Var, apply_many, mode::recomputes_cheap};

super::saved_state!(Saved);

/// RMSNorm of `x [.., width]` over its last axis, times `offset + weight [width]`. The weight may be `None`.
pub fn rms_norm<'a>(x: &Var, weight: impl Into<Option<&'a Var>>, options: Options) -> Result<Var> {
    normalise(x, weight.into(), None, |_| Member::Rms, options).map(|[normed]| normed)
}

/// [`rms_norm`] of `x + residual`, and that sum, in one pass.
pub fn add_rms_norm(x: &Var, residual: &Var, weight: &Var, options: Options) -> Result<(Var, Var)> {
    normalise(x, Some(weight), Some(residual), |residual| Member::AddRms(residual), options).map(Into::into)
}

/// [`rms_norm`] of `x`, times `silu(gate)`.
pub fn gated_rms_norm(x: &Var, gate: &Var, weight: &Var, options: Options) -> Result<Var> {
    normalise(x, Some(weight), Some(gate), |gate| Member::GatedRms(gate), options).map(|[normed]| normed)
}

/// LayerNorm of `x [.., width]` over its last axis. The weight and the bias are `[width]`, of one dtype, or `None`.
pub fn layer_norm<'a>(
    x: &Var,
    weight: impl Into<Option<&'a Var>>,
    bias: impl Into<Option<&'a Var>>,
    eps: f32,
) -> Result<Var> {
    let (bias, options) = (bias.into(), Options { eps, ..Options::default() });
    normalise(x, weight.into(), bias, |given| Member::Layer(bias.and(Some(given))), options)
        .map(|[normed]| normed)
}

fn normalise<const O: usize>(
    x: &Var,
    weight: Option<&Var>,
    third: Option<&Var>,
    member: impl Fn(&Tensor) -> Member<'_>,
    options: Options,
) -> Result<[Var; O]> {
    let absent = x.detach();
    apply_many(
        member(x.value()).name(),
        [x, weight.unwrap_or(&absent), third.unwrap_or(&absent)],
        |ctx, [x, given, third], needs| {
            let (outputs, saved) = forward(ctx, member(third), x, weight.and(Some(given)), options, needs)?;
            if recomputes_cheap() && matches!(member(third), Member::Rms | Member::AddRms(_)) {
                let inputs = [outputs.summed.as_ref().unwrap_or(x)].into_iter().chain(weight.map(Var::value));
                outputs.normed.recompute_with(&Vec::from_iter(inputs.cloned()), move |ctx, inputs| {
                    Ok(forward(ctx, Member::Rms, &inputs[0], inputs.get(1), options, [false; 3])?.0.normed)
                });
            }
            let mut outputs = [Some(outputs.normed), outputs.summed];
            Ok((
                std::array::from_fn(|index| outputs[index].take().expect("the member has this output")),
                saved,
            ))
        },
        |ctx, saved, upstream: [_; O], _| backward(ctx, saved, first_two(upstream)).map(or_zero),
    )
}
