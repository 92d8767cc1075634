//! Sums in f32, in an order that depends on the shape alone.

pub(crate) mod ascend;
mod cpu;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Check, Context, DType, Dims, Result, Tensor, broadcast_shapes};

use crate::{contiguous, fill};

/// How a loss combines its terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Not at all.
    None,
}

/// One pass: a contiguous `[outer, len, inner]` becomes `[outer, parts, inner]`, where each part sums
/// `chunk` positions of the middle axis.
#[derive(Clone, Copy)]
struct Pass {
    outer: usize,
    len: usize,
    inner: usize,
    chunk: usize,
    /// Whether to sum squares.
    square: bool,
    /// Multiplies each sum.
    factor: f32,
}

impl Pass {
    fn parts(&self) -> usize {
        self.len.div_ceil(self.chunk)
    }
}

/// The sum of all elements, in `input`'s dtype.
pub fn sum(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    sum_to(ctx, input, &[], input.dtype())
}

/// The mean of all elements, in `input`'s dtype: NaN if there are none, as in PyTorch.
pub fn mean(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    reduce(ctx, ctx.begin("mean", input), input, &[], input.dtype(), false, 1.0 / input.numel() as f32)
}

/// The sum of the squares of all elements, in f32.
pub fn sum_of_squares(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    reduce(ctx, ctx.begin("sum_of_squares", input), input, &[], DType::F32, true, 1.0)
}

/// Undoes broadcasting: sums the axes along which `shape` would be repeated to give `input`'s.
pub fn sum_to(ctx: &Context, input: &Tensor, shape: &[usize], dtype: DType) -> Result<Tensor> {
    reduce(ctx, ctx.begin("sum", input), input, shape, dtype, false, 1.0)
}

pub(crate) fn reduce(
    ctx: &Context,
    check: Check,
    input: &Tensor,
    shape: &[usize],
    dtype: DType,
    mut square: bool,
    factor: f32,
) -> Result<Tensor> {
    check.float("input", input)?;
    check.option(dtype.is_float(), "dtype", dtype, "f32, bf16 or f16")?;
    let fits = broadcast_shapes(shape, input.shape()).as_deref() == Some(input.shape());
    check.require(fits, "input", input, format_args!("a shape that {shape:?} broadcasts to"))?;
    let out = ctx.empty(shape, dtype)?;
    if input.numel() == 0 {
        return fill(ctx, &out, 0.0 * factor).map(|()| out);
    }
    if let Backend::Cuda(stream) = ctx.backend() {
        cuda::prepare(stream, input.dtype(), dtype)?;
    }
    let mut lens = Dims::from(input.shape());
    let is_kept =
        |axis: usize| (axis + shape.len()).checked_sub(input.rank()).is_some_and(|axis| shape[axis] > 1);
    let mut partial = contiguous(ctx, input)?;
    loop {
        // The innermost run of axes that are still to be summed.
        let end = (0..lens.len())
            .rfind(|&axis| lens[axis] > 1 && !is_kept(axis))
            .map_or(lens.len(), |axis| axis + 1);
        let start = (0..end).rfind(|&axis| is_kept(axis)).map_or(0, |axis| axis + 1);
        let [outer, len, inner]: [usize; 3] =
            [&lens[..start], &lens[start..end], &lens[end..]].map(|lens| lens.iter().product());
        // With nothing to sum, one long row is quicker than many sums of one term.
        let (outer, inner) = if len == 1 { (1, outer * inner) } else { (outer, inner) };
        let mut pass =
            Pass { outer, len, inner, chunk: if inner == 1 { 32768 } else { 2048 }, square, factor };
        let is_last = outer * pass.parts() * inner == out.numel();
        pass.factor = if is_last { factor } else { 1.0 };
        let sums = if is_last { out.clone() } else { ctx.empty(&[outer, pass.parts(), inner], DType::F32)? };
        match ctx.backend() {
            Backend::Cpu => cpu::run(pass, &partial, &sums)?,
            Backend::Cuda(stream) => cuda::run(stream, pass, &partial, &sums)?,
            Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), pass, &partial, &sums)?,
        }
        if is_last {
            return Ok(out);
        }
        lens[start..end].fill(1);
        (lens[start], partial, square) = (pass.parts(), sums, false);
    }
}
