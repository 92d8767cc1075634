//! One product with no gradient, into a new tensor or into the caller's.

use backfuse_aclnn::Queue;
use backfuse_elementwise::{cast, fill, reshape};
use backfuse_tensor::{Backend, Context, DType, Error, Result, Tensor, broadcast_shapes};

use crate::{OP, Options, ascend, cpu, cuda};

/// What becomes of a product's f32 sums before they are rounded.
#[derive(Clone, Copy, Debug, Default)]
pub enum Epilogue<'a> {
    /// Nothing.
    #[default]
    None,
    /// Each row gains this vector, which has the output's dtype.
    Bias(&'a Tensor),
    /// They gain what the output holds.
    Accumulate,
}

/// Where [`product_into`] writes, and how.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    /// `[M, N]` with dense rows, in f32 or the inputs' dtype.
    pub out: &'a Tensor,
    /// What is added.
    pub epilogue: Epilogue<'a>,
    /// The bytes of scratch that the product may use. One CPU thread needs up to 2 MiB, whatever this says.
    pub workspace: usize,
}

/// `a [M, K] · b [K, N]`, with K at least 1, into a tensor of the caller's.
pub fn product_into(
    ctx: &Context,
    a: &Tensor,
    b: &Tensor,
    to: Destination<'_>,
    options: Options,
) -> Result<()> {
    let (check, out) = (ctx.begin(OP, a), to.out);
    check.float("a", a)?;
    let ([rows, depth], [_, cols]) = (check.axes("a", a, "[M, K]")?, check.axes("b", b, "[K, N]")?);
    check.require(depth > 0, "a", a, "at least one column")?;
    check.shape("b", b, &[depth, cols])?;
    check.dtype("b", b, a.dtype())?;
    check.shape("out", out, &[rows, cols])?;
    check.require([a.dtype(), DType::F32].contains(&out.dtype()), "out", out, "f32 or the inputs' dtype")?;
    check.writable("out", out)?;
    let is_apart = !out.shares_storage(a) && !out.shares_storage(b);
    check.require(is_apart && out.has_aligned_rows(1), "out", out, "dense rows, apart from the inputs")?;
    let epilogue = match to.epilogue {
        Epilogue::Bias(bias) => {
            check.shape("bias", bias, &[cols])?;
            check.dtype("bias", bias, out.dtype())?;
            // A copy is dense, aligned, and apart from the output.
            Epilogue::Bias(&cast(ctx, bias, bias.dtype())?)
        }
        other => other,
    };
    if out.numel() == 0 {
        return Ok(());
    }
    let (left, right) = (a.broadcast_to(&[1, rows, depth])?, b.broadcast_to(&[1, depth, cols])?);
    run(ctx, &Operand::new(ctx, left)?, &Operand::new(ctx, right)?, Destination { epilogue, ..to }, options)
}

fn run(ctx: &Context, left: &Operand, right: &Operand, to: Destination<'_>, options: Options) -> Result<()> {
    match ctx.backend() {
        Backend::Cpu => cpu::product(ctx, left, right, to),
        Backend::Cuda(stream) => cuda::product(ctx, stream, left, right, to, options),
        Backend::Ascend(stream) => ascend::product(Queue::new(ctx, stream), left, right, to),
    }
}

/// `[batch, rows, cols]` with dense rows or, if `transposed`, dense columns.
pub(crate) struct Operand {
    pub tensor: Tensor,
    pub transposed: bool,
    /// Elements between dense rows or columns; at least their length.
    pub pitch: usize,
}

impl Operand {
    fn new(ctx: &Context, tensor: Tensor) -> Result<Operand> {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        let pitch = |dense: usize, other: usize| {
            let pitch = if shape[other] == 1 { shape[dense] } else { strides[other] };
            ((shape[dense] == 1 || strides[dense] == 1) && pitch >= shape[dense]).then_some(pitch)
        };
        match (pitch(2, 1), pitch(1, 2)) {
            (Some(pitch), _) => Ok(Operand { tensor, transposed: false, pitch }),
            (_, Some(pitch)) => Ok(Operand { tensor, transposed: true, pitch }),
            _ => Operand::new(ctx, cast(ctx, &tensor, tensor.dtype())?),
        }
    }
}

pub(crate) fn product(
    ctx: &Context,
    a: &Tensor,
    b: &Tensor,
    dtype: DType,
    options: Options,
) -> Result<Tensor> {
    let out = ctx.empty(&product_shape(a, b)?, dtype)?;
    let (depth, cols) = (b.shape()[b.rank() - 2], b.shape()[b.rank() - 1]);
    if out.numel() == 0 || depth == 0 {
        return fill(ctx, &out, 0.0).map(|()| out);
    }
    // With one `b` for the whole batch, one large product is quicker than many small ones.
    let batch_axes = if b.rank() == 2 { &[] } else { &out.shape()[..out.rank() - 2] };
    let batch = batch_axes.iter().product();
    let rows = out.numel() / batch / cols;
    let operand = |input: &Tensor, rows, cols| {
        let repeated =
            if b.rank() == 2 { input } else { &input.broadcast_to(&[batch_axes, &[rows, cols]].concat())? };
        Operand::new(ctx, reshape(ctx, repeated, &[batch, rows, cols])?)
    };
    let (left, right, flat) =
        (operand(a, rows, depth)?, operand(b, depth, cols)?, out.view(&[batch * rows, cols])?);
    run(
        ctx,
        &left,
        &right,
        Destination { out: &flat, epilogue: Epilogue::None, workspace: usize::MAX },
        options,
    )?;
    Ok(out)
}

pub(crate) fn product_shape(a: &Tensor, b: &Tensor) -> Result<Vec<usize>> {
    let (a_batch, rows) = a.shape()[..a.rank() - 1].split_at(a.rank().saturating_sub(2));
    let mismatch =
        || Error::shape(OP, "b", b.shape(), format_args!("batch axes that broadcast with {a_batch:?}"));
    let batch = broadcast_shapes(a_batch, &b.shape()[..b.rank() - 2]).ok_or_else(mismatch)?;
    Ok([&batch, rows, &b.shape()[b.rank() - 1..]].concat())
}

pub(crate) fn flip(matrices: &Tensor) -> Result<Tensor> {
    matrices.transpose(matrices.rank() - 2, matrices.rank() - 1)
}
