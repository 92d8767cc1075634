//! RMSNorm over the last axis, alone, after a residual add or before a gate, and LayerNorm.
//!
//! Backward reads the input anyway, so it recomputes each row's statistics and forward saves none.
//!
//! ```
//! use backfuse_norm::{Member, Options, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let x = Tensor::from_slice(&[2.0f32, -2.0], &[2], Cpu)?;
//! let weight = Tensor::from_slice(&[1.0f32, 3.0], &[2], Cpu)?;
//! let options = Options { eps: 0.0, ..Options::default() };
//! let (outputs, saved) = forward(&ctx, Member::Rms, &x, Some(&weight), options, [true, true, false])?;
//! assert_eq!(outputs.normed.to_f32_vec()?, [1.0, -3.0]);
//!
//! let upstream = Tensor::from_slice(&[4.0f32, 0.0], &[2], Cpu)?;
//! let [grad_x, grad_weight, _] = backward(&ctx, &saved, [Some(&upstream), None])?;
//! assert_eq!(grad_x.unwrap().to_f32_vec()?, [1.0, 1.0]);
//! assert_eq!(grad_weight.unwrap().to_f32_vec()?, [4.0, 0.0]);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod cpu;
mod cuda;
mod options;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;
pub use options::{Casting, Options};

/// The kernels' bodies, for an op that fuses a norm with its own work.
#[doc(hidden)]
pub mod parts {
    pub use crate::{
        ascend::rows::Rows,
        cpu::{
            group_height,
            row::{Normaliser, Row},
            widened,
        },
        cuda::{BODY, Spread, scaling_arg},
        options::{Formula, Kind},
    };
}

use backfuse_aclnn::Queue;
use backfuse_elementwise::{aligned_rows, as_matrix, full, sum_to};
use backfuse_tensor::{Backend, Context, DType, Result, SavedTensor, Tensor};

use crate::options::{Formula, Kind};

/// Which norm to apply, with its third input.
#[derive(Clone, Copy, Debug)]
pub enum Member<'a> {
    /// `x / rms(x) * (offset + weight)`.
    Rms,
    /// RMSNorm of the rounded sum of `x` and this, which is a second output.
    AddRms(&'a Tensor),
    /// RMSNorm, times the SiLU of this gate.
    GatedRms(&'a Tensor),
    /// LayerNorm, with this bias `[width]`.
    Layer(Option<&'a Tensor>),
}

impl<'a> Member<'a> {
    /// Its name in errors.
    pub fn name(self) -> &'static str {
        self.parts().0
    }

    fn parts(self) -> (&'static str, Kind, Option<&'a Tensor>) {
        match self {
            Member::Rms => ("rms_norm", Kind::Rms, None),
            Member::AddRms(residual) => ("add_rms_norm", Kind::AddRms, Some(residual)),
            Member::GatedRms(gate) => ("gated_rms_norm", Kind::GatedRms, Some(gate)),
            Member::Layer(bias) => ("layer_norm", Kind::Layer, bias),
        }
    }
}

/// What [`forward`] gives, in `x`'s shape and dtype.
pub struct Outputs {
    /// The norm's result.
    pub normed: Tensor,
    /// From [`Member::AddRms`], what it normalised.
    pub summed: Option<Tensor>,
}

/// What [`backward`] needs.
pub struct Saved {
    op: &'static str,
    /// What was normalised.
    x: SavedTensor,
    weight: Option<SavedTensor>,
    gate: Option<SavedTensor>,
    /// Of the weight and the bias.
    parameters: DType,
    formula: Formula,
    needs: [bool; 3],
}

/// Normalises `x [.., width]`, with a `weight [width]` of any float dtype or none. `needs` says which gradients
/// are wanted: those of `x`, the weight, and the member's own input.
pub fn forward(
    ctx: &Context,
    member: Member<'_>,
    x: &Tensor,
    weight: Option<&Tensor>,
    options: Options,
    needs: [bool; 3],
) -> Result<(Outputs, Saved)> {
    let (op, kind, third) = member.parts();
    let check = ctx.begin(op, x);
    check.float("x", x)?;
    let (_, width) = check.last_axis("x", x)?;
    check.require(width < 1 << 30, "x", x, "a width below 2^30")?;
    let (side, bias) = if kind == Kind::Layer { (None, third) } else { (third, None) };
    let parameters = weight.or(bias).unwrap_or(x).dtype();
    for (name, parameter) in [("weight", weight), ("bias", bias)] {
        let Some(parameter) = parameter else { continue };
        check.float(name, parameter)?;
        check.shape(name, parameter, &[width])?;
        check.dtype(name, parameter, parameters)?;
    }
    side.map_or(Ok(()), |side| check.like(if kind == Kind::AddRms { "residual" } else { "gate" }, side, x))?;
    options.check(&check)?;

    let formula = Formula::new(kind, options, x.dtype(), weight.map(Tensor::dtype));
    let pass = Pass::new(ctx, formula, [Some(x), side, None], [weight, bias], [true, kind == Kind::AddRms])?;
    match ctx.backend() {
        _ if x.numel() == 0 => {}
        Backend::Cpu => cpu::forward(ctx, &pass)?,
        Backend::Cuda(stream) => cuda::forward(stream, &pass)?,
        Backend::Ascend(stream) => ascend::forward(Queue::new(ctx, stream), &pass)?,
    }
    let [normed, summed] = pass.into_outputs(x.shape())?;
    let saved = Saved {
        op,
        x: summed.as_ref().unwrap_or(x).save(),
        weight: weight.map(Tensor::save),
        gate: side.filter(|_| kind == Kind::GatedRms).map(Tensor::save),
        parameters,
        formula,
        needs: [needs[0], needs[1] && weight.is_some(), needs[2] && third.is_some()],
    };
    Ok((Outputs { normed: normed.expect("it was asked for"), summed }, saved))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        [&self.x].into_iter().chain(&self.weight).chain(&self.gate).try_for_each(|saved| saved.check(self.op))
    }
}

/// The gradients that [`forward`] was told are wanted, from those of `normed` and `summed`. `None` stands for
/// zero on both sides. A residual's gradient is the same tensor as `x`'s.
pub fn backward(ctx: &Context, saved: &Saved, upstream: [Option<&Tensor>; 2]) -> Result<[Option<Tensor>; 3]> {
    let Saved { op, mut formula, needs, .. } = *saved;
    let get = |saved: &Option<SavedTensor>| saved.as_ref().map(|saved| saved.get(ctx, op)).transpose();
    let (x, weight, gate) = (saved.x.get(ctx, op)?, get(&saved.weight)?, get(&saved.gate)?);
    let (check, kind) = (ctx.begin(op, &x), formula.kind);
    upstream.iter().flatten().try_for_each(|upstream| check.like("upstream", upstream, &x))?;
    let has_no_extra = upstream[1].is_none() || kind == Kind::AddRms;
    check.option(
        has_no_extra,
        "upstream",
        "a gradient of `summed`",
        "none, since there is no such output",
    )?;
    let to_both = |grad: Option<Tensor>, grad_weight| {
        [grad.clone().filter(|_| needs[0]), grad_weight, grad.filter(|_| needs[2])]
    };
    if upstream[0].is_none() {
        return Ok(to_both(upstream[1].cloned(), None));
    }
    if kind == Kind::AddRms && upstream[1].is_none() {
        formula.kind = Kind::Rms;
    }

    let needs_third = |member| needs[2] && kind == member;
    let inputs = [Some(&x), gate.as_ref().or(upstream[1]), upstream[0]];
    let wanted = [needs[0] || needs_third(Kind::AddRms), needs_third(Kind::GatedRms)];
    let pass = Pass::new(ctx, formula, inputs, [weight.as_ref(), None], wanted)?;
    let (sums, width) = ([needs[1], needs_third(Kind::Layer)], pass.x.shape()[1]);
    let partials = match ctx.backend() {
        _ if x.numel() == 0 => both(sums, |wanted| wanted.then(|| full(ctx, &[width], DType::F32, 0.0)))?,
        Backend::Cpu => cpu::backward(ctx, &pass, sums)?,
        Backend::Cuda(stream) => cuda::backward(ctx, stream, &pass, sums)?,
        Backend::Ascend(stream) => ascend::backward(Queue::new(ctx, stream), &pass, sums)?,
    };
    let [grad_weight, grad_bias] =
        both(partials, |partial| partial.map(|partial| sum_to(ctx, &partial, &[width], saved.parameters)))?;
    let [grad_x, grad_gate] = pass.into_outputs(x.shape())?;
    Ok(match kind {
        Kind::AddRms => to_both(grad_x, grad_weight),
        _ => [grad_x, grad_weight, grad_gate.or(grad_bias)],
    })
}

/// One launch, forward or backward. Matrices are `[rows, width]`, with dense and aligned rows.
struct Pass {
    formula: Formula,
    x: Tensor,
    /// The gate; or the residual in forward, and the sum's upstream gradient in backward.
    side: Option<Tensor>,
    upstream: Option<Tensor>,
    /// The weight and the bias.
    parameters: [Option<Tensor>; 2],
    /// `normed` and `summed`, or the gradients of `x` and the gate.
    outputs: [Option<Tensor>; 2],
}

impl Pass {
    fn new(
        ctx: &Context,
        formula: Formula,
        [x, side, upstream]: [Option<&Tensor>; 3],
        parameters: [Option<&Tensor>; 2],
        outputs: [bool; 2],
    ) -> Result<Pass> {
        let x = x.expect("every pass has one");
        let pack = ctx.pack_len(x);
        let [side, upstream] =
            both([side, upstream], |input| input.map(|input| as_matrix(ctx, input, pack)))?;
        let parameters = both(parameters, |vector| vector.map(|vector| aligned_rows(ctx, vector, pack)))?;
        let x = as_matrix(ctx, x, pack)?;
        let outputs = both(outputs, |wanted| wanted.then(|| ctx.empty_like(&x)))?;
        Ok(Pass { formula, x, side, upstream, parameters, outputs })
    }

    fn into_outputs(self, shape: &[usize]) -> Result<[Option<Tensor>; 2]> {
        both(self.outputs, |output| output.map(|output| output.view(shape)))
    }
}

/// `make` of each of two items, where it may give nothing or fail.
fn both<T, U>([first, second]: [T; 2], make: impl Fn(T) -> Option<Result<U>>) -> Result<[Option<U>; 2]> {
    Ok([make(first).transpose()?, make(second).transpose()?])
}
