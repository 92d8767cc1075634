use backfuse_norm::{Member, Options, Saved, backward, forward};
use backfuse_tensor::{Result, Tensor};

use super::{first_two, or_zero};
use crate::{Var, apply_many, mode::recomputes_cheap};

super::saved_state!(Saved);

/// RMSNorm of `x [.., width]` over its last axis, times `offset + weight [width]`. The weight may be `None`.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[2.0, -2.0].map(bf16::from_f32), &[2], Cpu)?;
/// let weight = Var::from_slice(&[1.0, 3.0].map(bf16::from_f32), &[2], Cpu)?;
/// assert_eq!(rms_norm(&x, &weight, NormOptions::default())?.value().to_f32_vec()?, [1.0, -3.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn rms_norm<'a>(x: &Var, weight: impl Into<Option<&'a Var>>, options: Options) -> Result<Var> {
    normalise(x, weight.into(), None, |_| Member::Rms, options).map(|[normed]| normed)
}

/// [`rms_norm`] of `x + residual`, and that sum, in one pass.
///
/// ```
/// # use backfuse::{DType::Bf16, Device::Cpu, *};
/// let x = Var::from_slice(&[1.0, -3.0].map(bf16::from_f32), &[2], Cpu)?;
/// let ones = Var::full(&[2], 1.0, Bf16, Cpu)?;
/// let (normed, summed) = add_rms_norm(&x, &ones, &ones, NormOptions::default())?;
/// assert_eq!(summed.value().to_f32_vec()?, [2.0, -2.0]);
/// assert_eq!(normed.value().to_f32_vec()?, [1.0, -1.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn add_rms_norm(x: &Var, residual: &Var, weight: &Var, options: Options) -> Result<(Var, Var)> {
    normalise(x, Some(weight), Some(residual), |residual| Member::AddRms(residual), options).map(Into::into)
}

/// [`rms_norm`] of `x`, times `silu(gate)`.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let x = Var::full(&[4], 3.0, F32, Cpu)?;
/// let gate = Var::full(&[4], 1.0, F32, Cpu)?;
/// let weight = Var::full(&[4], 2.0, F32, Cpu)?;
/// let y = gated_rms_norm(&x, &gate, &weight, NormOptions::default())?;
/// // silu(1) is 0.73106.
/// assert!((y.mean()?.item()? - 2.0 * 0.73106).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn gated_rms_norm(x: &Var, gate: &Var, weight: &Var, options: Options) -> Result<Var> {
    normalise(x, Some(weight), Some(gate), |gate| Member::GatedRms(gate), options).map(|[normed]| normed)
}

/// LayerNorm of `x [.., width]` over its last axis. The weight and the bias are `[width]`, of one dtype, or `None`.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[1.0, 5.0].map(bf16::from_f32), &[2], Cpu)?;
/// let bias = Var::from_slice(&[10.0, 10.0].map(bf16::from_f32), &[2], Cpu)?;
/// assert_eq!(layer_norm(&x, None, &bias, 1e-5)?.value().to_f32_vec()?, [9.0, 11.0]);
/// # Ok::<(), Error>(())
/// ```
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
