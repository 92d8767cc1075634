//! A linear layer with a bias and a low-rank adapter, for all rows alike or for each group of rows.
//!
//! The adapter's second product joins the sums of the weight's, so no pass over the result adds them up.

pub(crate) mod cuda;
mod layer;
mod products;

use backfuse_cuda::Source;
use backfuse_elementwise::{accumulate, as_matrix, cast, copy, full, sum_to};
use backfuse_tensor::{Context, DType, Dims, Result, SavedTensor, Tensor, dims};

pub use self::layer::{ForParameters, Layer, LowRank};
#[doc(hidden)]
pub use crate::grouped::cuda::{gated_program, with_gate};

use self::{
    layer::{check, ranges},
    products::{Products, Projection, Reduction},
};
use crate::{
    flip,
    grouped::{Groups, GroupsOf},
};

const OP: &str = "linear";

/// What [`backward`] needs.
pub struct Saved {
    /// Only for the gradients of the weight and of A.
    x: Option<SavedTensor>,
    /// Only for that of `x`.
    weight: Option<SavedTensor>,
    adapter: Option<LowRank<SavedTensor>>,
    /// `scale · x Aᵀ`.
    low: Option<Tensor>,
    groups: Option<GroupsOf<SavedTensor>>,
    /// Of `x`, the weight and the result.
    shapes: [Dims; 3],
    dtype: DType,
    needs: [bool; 5],
}

/// Applies `layer` to `x [.., in]`, or to `x [rows, in]` that is sorted into `groups`. `needs` says which gradients
/// are wanted: that of `x`, and those of [`Layer::parameters`].
pub fn forward(
    ctx: &Context,
    x: &Tensor,
    layer: &Layer<Tensor>,
    groups: Option<Groups<'_>>,
    needs: [bool; 5],
) -> Result<(Tensor, Saved)> {
    // SAFETY: there is no gate.
    unsafe { forward_gated(ctx, x, layer, groups, needs, None) }.map(|(out, _, saved)| (out, saved))
}

/// As [`forward`]. Where the product can do so at a gain, it also applies a `gate` made by [`with_gate`] to the two
/// halves of each row of the result, and gives that second.
///
/// # Safety
/// The gate's device code is launched, and must touch no memory.
#[doc(hidden)]
pub unsafe fn forward_gated(
    ctx: &Context,
    x: &Tensor,
    layer: &Layer<Tensor>,
    groups: Option<Groups<'_>>,
    mut needs: [bool; 5],
    gate: Option<&'static Source>,
) -> Result<(Tensor, Option<Tensor>, Saved)> {
    check(&ctx.begin(OP, x), x, layer, groups)?;
    let (products, rows) = (Products { ctx, groups }, as_matrix(ctx, x, 1)?);
    let project = |adapter: &LowRank<Tensor>| {
        let factor = flip(&adapter.a)?;
        let out = ctx.empty(&[rows.shape()[0], factor.shape()[factor.rank() - 1]], x.dtype())?;
        let projection = Projection { factor, scale: adapter.scale, out: out.clone() };
        products.thin(&rows, &rows.shape()[1..], Some(projection), None)?;
        Ok([out, flip(&block_diagonal(ctx, adapter)?)?])
    };
    let second = layer.adapter.as_ref().map(project).transpose()?;
    let (out, gated) =
        products.sum([&rows, &flip(&layer.weight)?], second.as_ref(), layer.bias.as_ref(), gate)?;
    let like_x = |rows: Tensor| rows.view(&[&x.shape()[..x.rank() - 1], &rows.shape()[1..]].concat());
    let (out, gated) = (like_x(out)?, gated.map(like_x).transpose()?);

    needs[1..].iter_mut().zip(layer.parameters()).for_each(|(needs, given)| *needs &= given.is_some());
    let Layer { weight, adapter, .. } = layer.map(Tensor::save);
    let saved = Saved {
        x: (needs[1] || needs[3]).then(|| x.save()),
        weight: needs[0].then_some(weight),
        adapter,
        low: second.filter(|_| needs[4]).map(|[low, _]| low),
        groups: groups.map(Groups::save),
        shapes: [x, &layer.weight, &out].map(|tensor| dims(tensor.shape())),
        dtype: x.dtype(),
        needs,
    };
    Ok((out, gated, saved))
}

/// `[out, parts · rank]`, in which each part's B meets only its own A.
fn block_diagonal(ctx: &Context, LowRank { b, parts, .. }: &LowRank<Tensor>) -> Result<Tensor> {
    let (&[outputs, rank], 2..) = (b.shape(), parts.len()) else { return Ok(b.clone()) };
    let all = full(ctx, &[outputs, parts.len() * rank], b.dtype(), 0.0)?;
    for (part, (start, len)) in ranges(parts).enumerate() {
        copy(ctx, &all.narrow(0, start, len)?.narrow(1, part * rank, rank)?, &b.narrow(0, start, len)?)?;
    }
    Ok(all)
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        let factors = self.adapter.iter().flat_map(|adapter| [&adapter.a, &adapter.b]);
        let groups = self.groups.iter().map(GroupsOf::tensor);
        self.x.iter().chain(&self.weight).chain(factors).chain(groups).try_for_each(|saved| saved.check(OP))
    }

    /// Lets go of `x`, for a caller that will give it to [`backward_through`].
    #[doc(hidden)]
    pub fn without_input(self) -> Saved {
        Saved { x: None, ..self }
    }
}

/// The wanted gradients of `x` and of the parameters. One that has a main gradient is added into that, and not
/// returned.
pub fn backward(
    ctx: &Context,
    saved: &Saved,
    upstream: &Tensor,
    main_grads: ForParameters<&Tensor>,
) -> Result<(Option<Tensor>, ForParameters<Tensor>)> {
    backward_through(ctx, saved, upstream, main_grads, |grad_x, _| {
        Ok((grad_x, saved.x.as_ref().map(|x| x.get(ctx, OP)).transpose()?))
    })
}

/// As [`backward`], where `through` takes the gradient of `x` further. If its flag is set, it must also give `x`,
/// which it may be able to write in that same pass.
#[doc(hidden)]
pub fn backward_through<T>(
    ctx: &Context,
    saved: &Saved,
    upstream: &Tensor,
    main_grads: ForParameters<&Tensor>,
    through: impl FnOnce(Option<Tensor>, bool) -> Result<(T, Option<Tensor>)>,
) -> Result<(T, ForParameters<Tensor>)> {
    let Saved { shapes: [x_shape, weight_shape, out_shape], dtype, needs, .. } = saved;
    let (check, get) = (ctx.begin("linear_backward", upstream), |saved: &SavedTensor| saved.get(ctx, OP));
    check.shape("upstream", upstream, out_shape)?;
    check.dtype("upstream", upstream, *dtype)?;
    let factors = saved.adapter.as_ref().map(|low| Ok([get(&low.a)?, get(&low.b)?])).transpose()?;
    let factor_shape = |which: usize| factors.as_ref().map_or(&[][..], |factors| factors[which].shape());
    let shapes = [weight_shape, &out_shape[out_shape.len() - 1..], factor_shape(0), factor_shape(1)];
    for (main, shape) in main_grads.iter().zip(shapes).filter_map(|(main, shape)| Some(((*main)?, shape))) {
        check.float("main_grad", main)?;
        check.shape("main_grad", main, shape)?;
        check.writable("main_grad", main)?;
    }
    let groups = saved.groups.as_ref().map(|groups| groups.get(ctx, OP)).transpose()?;
    let groups = groups.as_ref().map(GroupsOf::as_ref);
    let (products, upstream) = (Products { ctx, groups }, &as_matrix(ctx, upstream, 1)?);
    // Products add straight into these, and others get sums of their own.
    let straight = main_grads.map(|main| main.filter(|main| products::can_add_into(main, upstream)));
    let sums = |which: usize| {
        let zeros = || full(ctx, shapes[which], DType::F32, 0.0);
        needs[1 + which].then(|| straight[which].cloned().map_or_else(zeros, Ok)).transpose()
    };

    let (grad_a, grad_b, mut second) = (sums(2)?, sums(3)?, None);
    if let Some((adapter, [a, b])) = saved.adapter.as_ref().zip(factors.as_ref()) {
        let shape = [upstream.shape()[0], a.shape()[a.rank() - 2]];
        let grad_low = (needs[0] || needs[3]).then(|| ctx.empty(&shape, *dtype)).transpose()?;
        let projection =
            grad_low.clone().map(|out| Projection { factor: b.clone(), scale: adapter.scale, out });
        let reduction = saved.low.clone().zip(grad_b.clone()).map(|(thin, sums)| Reduction { thin, sums });
        products.thin(upstream, &adapter.parts, projection, reduction)?;
        second = grad_low.map(|grad_low| [grad_low, a.clone()]);
    }
    let grad_x =
        |weight| products.sum([upstream, &get(weight)?], second.as_ref(), None, None)?.0.view(x_shape);
    let wants_x = needs[1] || needs[3];
    let (earlier, x) = through(saved.weight.as_ref().map(grad_x).transpose()?, wants_x)?;

    let mut grad_weight = None;
    if wants_x {
        check.option(x.is_some(), "x", "missing", "the layer's input")?;
        let x = x.as_ref().expect("it has been checked");
        check.shape("x", x, x_shape).and(check.dtype("x", x, *dtype))?;
        let x = &as_matrix(ctx, x, 1)?;
        if let Some((sums, [grad_low, _])) = grad_a.as_ref().zip(second) {
            products.thin(x, &x.shape()[1..], None, Some(Reduction { thin: grad_low, sums: flip(sums)? }))?;
        }
        grad_weight = match (needs[1], main_grads[0]) {
            (false, _) => None,
            (true, None) => Some(products.outer(upstream, x)?),
            (true, Some(_)) => {
                sums(0)?.map(|sums| products.add_outer(upstream, x, &sums).map(|()| sums)).transpose()?
            }
        };
    }
    let grad_bias = needs[2].then(|| sum_to(ctx, upstream, shapes[1], DType::F32)).transpose()?;

    let mut grads = [grad_weight, grad_bias, grad_a, grad_b];
    for (grad, main) in grads.iter_mut().zip(main_grads) {
        *grad = match (grad.take(), main) {
            (Some(sums), Some(main)) if !sums.shares_storage(main) => {
                accumulate(ctx, main, &sums).map(|()| None)?
            }
            (Some(sums), None) if sums.dtype() != *dtype => Some(cast(ctx, &sums, *dtype)?),
            (grad, main) => grad.filter(|_| main.is_none()),
        };
    }
    Ok((earlier, grads))
}
