//! A linear layer with a bias and a low-rank adapter, for all rows alike or for each group of rows.
//!
//! The adapter's second product joins the sums of the weight's, so no pass over the result adds them up.

pub(crate) mod cuda;
mod products;

use backfuse_cuda::Source;
use backfuse_elementwise::{accumulate, as_matrix, cast, copy, full, sum_to};
use backfuse_tensor::{Check, Context, DType, Dims, Error, Result, SavedTensor, Tensor, dims};

#[doc(hidden)]
pub use crate::grouped::cuda::{gated_program, with_gate};

use self::products::{Products, Projection, Reduction};
use crate::{
    flip,
    grouped::{self, Groups},
};

const OP: &str = "linear";

/// `x · weightᵀ + bias`, plus the adapter's part. All tensors have `x`'s dtype. For groups of rows, the weight and
/// the adapter's matrices have a first axis with one for each group, and there is no bias.
#[derive(Clone, Debug)]
pub struct Layer<T> {
    /// `[out, in]`.
    pub weight: T,
    /// `[out]`.
    pub bias: Option<T>,
    /// A LoRA adapter.
    pub adapter: Option<LowRank<T>>,
}

/// One LoRA adapter for each part of a layer's outputs, such as q, k and v. Part `p` gains `scale · x Aₚᵀ Bₚᵀ`.
#[derive(Clone, Debug)]
pub struct LowRank<T> {
    /// The parts' A, stacked: `[parts · rank, in]`.
    pub a: T,
    /// The parts' B, stacked: `[out, rank]`.
    pub b: T,
    /// LoRA's alpha over its rank.
    pub scale: f32,
    /// The number of outputs of each part. Groups of rows have only one part.
    pub parts: Vec<usize>,
}

/// With no bias and no adapter.
impl<T> From<T> for Layer<T> {
    fn from(weight: T) -> Layer<T> {
        Layer { weight, bias: None, adapter: None }
    }
}

impl<T> Layer<T> {
    /// The weight, the bias, A and B, in the order of their gradients.
    pub fn parameters(&self) -> [Option<&T>; 4] {
        let adapter = self.adapter.as_ref();
        [Some(&self.weight), self.bias.as_ref(), adapter.map(|low| &low.a), adapter.map(|low| &low.b)]
    }

    /// The same layer of other things.
    pub fn try_map<U>(&self, convert: impl Fn(&T) -> Result<U>) -> Result<Layer<U>> {
        let adapter = self.adapter.as_ref().map(|LowRank { a, b, scale, parts }| {
            Ok(LowRank { a: convert(a)?, b: convert(b)?, scale: *scale, parts: parts.clone() })
        });
        Ok(Layer {
            weight: convert(&self.weight)?,
            bias: self.bias.as_ref().map(&convert).transpose()?,
            adapter: adapter.transpose()?,
        })
    }
}

/// Each part's first output, and the number of its outputs.
fn ranges(parts: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    parts.iter().scan(0, |end, &len| Some((std::mem::replace(end, *end + len), len)))
}

/// What [`backward`] needs.
pub struct Saved {
    /// Only for the gradients of the weight and of A.
    x: Option<SavedTensor>,
    /// Only for that of `x`.
    weight: Option<SavedTensor>,
    adapter: Option<LowRank<SavedTensor>>,
    /// `scale · x Aᵀ`.
    low: Option<Tensor>,
    groups: Option<(SavedTensor, bool)>,
    /// Of `x`, the weight and the result.
    shapes: [Dims; 3],
    dtype: DType,
    needs: [bool; 5],
}

/// The gradients of the weight, the bias, A and B; or the main gradients that they are added into.
pub type ForParameters<T> = [Option<T>; 4];

/// Applies `layer` to `x [.., in]`, or to `x [rows, in]` that is sorted into `groups`. `needs` says which gradients
/// are wanted: that of `x`, and those of [`Layer::parameters`].
pub fn forward(
    ctx: &Context,
    x: &Tensor,
    layer: &Layer<Tensor>,
    groups: Option<Groups<'_>>,
    needs: [bool; 5],
) -> Result<(Tensor, Saved)> {
    forward_gated(ctx, x, layer, groups, needs, None).map(|(out, _, saved)| (out, saved))
}

/// As [`forward`]. Where the product can do so at a gain, it also applies a `gate` made by [`with_gate`] to the two
/// halves of each row of the result, and gives that second.
#[doc(hidden)]
pub fn forward_gated(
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
        products.thin(&rows, Some(Projection { factor, scale: adapter.scale, out: out.clone() }), None)?;
        Ok([out, flip(&block_diagonal(ctx, adapter)?)?])
    };
    let second = layer.adapter.as_ref().map(project).transpose()?;
    let (out, gated) =
        products.sum([&rows, &flip(&layer.weight)?], second.as_ref(), layer.bias.as_ref(), gate)?;
    let like_x = |rows: Tensor| rows.view(&[&x.shape()[..x.rank() - 1], &rows.shape()[1..]].concat());
    let (out, gated) = (like_x(out)?, gated.map(like_x).transpose()?);

    needs[1..].iter_mut().zip(layer.parameters()).for_each(|(needs, given)| *needs &= given.is_some());
    let Layer { weight, adapter, .. } = layer.try_map(|parameter| Ok(parameter.save()))?;
    let saved = Saved {
        x: (needs[1] || needs[3]).then(|| x.save()),
        weight: needs[0].then_some(weight),
        adapter,
        low: second.filter(|_| needs[4]).map(|[low, _]| low),
        groups: groups.map(|groups| (groups.tensor().save(), groups.are_offsets())),
        shapes: [x, &layer.weight, &out].map(|tensor| dims(tensor.shape())),
        dtype: x.dtype(),
        needs,
    };
    Ok((out, gated, saved))
}

fn check(check: &Check, x: &Tensor, layer: &Layer<Tensor>, groups: Option<Groups<'_>>) -> Result<()> {
    let weight = &layer.weight;
    match groups {
        Some(groups) => {
            check.axes::<3>("weight", weight, "[groups, out, in]")?;
            grouped::check(check, x, &flip(weight)?, groups)?;
        }
        None if matches!(weight.shape(), [_, inputs] if x.shape().last() == Some(inputs)) => {
            check.float("x", x)?
        }
        None => {
            let expected = format_args!("[out, in] for an input of shape {:?}", x.shape());
            return Err(Error::shape(OP, "weight", weight.shape(), expected));
        }
    }
    for (name, parameter) in ["weight", "bias", "a", "b"].into_iter().zip(layer.parameters()) {
        parameter.map_or(Ok(()), |parameter| check.dtype(name, parameter, x.dtype()))?;
    }
    let (stack, &[outputs, inputs]) = weight.shape().split_last_chunk().expect("it has been checked");
    if let Some(bias) = &layer.bias {
        check.require(groups.is_none(), "bias", bias, "none for groups of rows")?;
        check.shape("bias", bias, &[outputs])?;
    }
    let Some(LowRank { a, b, scale, parts }) = &layer.adapter else { return Ok(()) };
    let (_, rank) = check.last_axis("b", b)?;
    check.require(rank > 0, "b", b, "a rank of at least 1")?;
    check.shape("b", b, &[stack, &[outputs, rank]].concat())?;
    let total = parts.iter().copied().fold(0, usize::saturating_add);
    let fits = total == outputs && (parts.len() == 1 || parts.len() > 1 && groups.is_none());
    let expected = format_args!("sizes that add up to {outputs}, and only one for groups of rows");
    check.option(fits, "parts", format_args!("{parts:?}"), expected)?;
    check.shape("a", a, &[stack, &[parts.len().saturating_mul(rank), inputs]].concat())?;
    check.option(scale.is_finite(), "scale", scale, "a finite number")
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
        let groups = self.groups.iter().map(|(groups, _)| groups);
        self.x.iter().chain(&self.weight).chain(factors).chain(groups).try_for_each(|saved| saved.check(OP))
    }

    /// Lets go of `x`, for a caller that will give it to [`backward_through`].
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
    let sizes =
        saved.groups.as_ref().map(|(sizes, are_offsets)| Ok((get(sizes)?, *are_offsets))).transpose()?;
    let groups = sizes.as_ref().map(|(sizes, are_offsets)| Groups::new(sizes, *are_offsets));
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
        products.thin_in_parts(upstream, &adapter.parts, projection, reduction)?;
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
            products.thin(x, None, Some(Reduction { thin: grad_low, sums: flip(sums)? }))?;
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
