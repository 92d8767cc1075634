//! Matrix products with broadcast batches, in groups of rows or as an adapted linear layer, summed in f32 and rounded once.

mod ascend;
mod cpu;
mod cuda;
pub mod grouped;
pub mod linear;
pub mod reference;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{cast, fill, reshape, sum_to};
use backfuse_tensor::{Backend, Context, DType, Dims, Error, Result, SavedTensor, Tensor, broadcast_shapes};

const OP: &str = "matmul";

/// A program for each regime of this crate's device code.
#[doc(hidden)]
pub fn cuda_programs(specs: backfuse_cuda::Specs, dtype: DType) -> Vec<backfuse_cuda::Program> {
    [grouped::cuda::programs(specs, dtype), linear::cuda::programs(specs, dtype)].concat()
}

/// The options of a matrix product.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// Lets a GPU cut f32 inputs to 11 significant bits, which is several times faster.
    pub allow_tf32: bool,
}

/// What [`backward`] needs. Each input is kept only for the other's gradient.
pub struct Saved {
    inputs: [Option<SavedTensor>; 2],
    shapes: [Dims; 2],
    out_shape: Dims,
    dtype: DType,
    /// Whether `b`'s columns are dense, as when it is a linear layer's transposed weight.
    b_transposed: bool,
    options: Options,
}

/// `a [.., M, K] · b [.., K, N]`. If `b` has two axes, `a` may be `[K]`. `needs` says which gradients are wanted.
pub fn forward(
    ctx: &Context,
    a: &Tensor,
    b: &Tensor,
    options: Options,
    needs: [bool; 2],
) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(OP, a);
    check.float("a", a)?;
    check.dtype("b", b, a.dtype())?;
    check.require(b.rank() >= 2, "b", b, "at least two axes")?;
    check.require(a.rank() >= 2 || a.rank() == 1 && b.rank() == 2, "a", a, "at least two axes")?;
    let depth = a.shape()[a.rank() - 1];
    check.require(
        b.shape()[b.rank() - 2] == depth,
        "b",
        b,
        format_args!("{depth} rows to match {:?}", a.shape()),
    )?;
    let out = product(ctx, a, b, a.dtype(), options)?;
    let saved = Saved {
        inputs: [needs[1].then(|| a.save()), needs[0].then(|| b.save())],
        shapes: [a.shape().into(), b.shape().into()],
        out_shape: out.shape().into(),
        dtype: a.dtype(),
        b_transposed: b.strides()[b.rank() - 2] == 1,
        options,
    };
    Ok((out, saved))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.inputs.iter().flatten().try_for_each(|input| input.check(OP))
    }
}

/// The gradients of `a` and `b` that [`forward`] was told are wanted.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let check = ctx.begin("matmul_backward", upstream);
    check.shape("upstream", upstream, &saved.out_shape)?;
    check.dtype("upstream", upstream, saved.dtype)?;
    // Repeats of a broadcast input are summed before they are rounded.
    let gradient =
        |left: &Tensor, right: &Tensor, shape: &[usize]| match product_shape(left, right)? == *shape {
            true => product(ctx, left, right, saved.dtype, saved.options),
            false => sum_to(ctx, &product(ctx, left, right, DType::F32, saved.options)?, shape, saved.dtype),
        };
    let grad_a = |b: &SavedTensor| gradient(upstream, &flip(&b.get(ctx, OP)?)?, &saved.shapes[0]);
    let grad_b = |a: &SavedTensor| {
        let a = a.get(ctx, OP)?;
        if saved.shapes[1].len() > 2 {
            return gradient(&flip(&a)?, upstream, &saved.shapes[1]);
        }
        let (a, upstream) = (merge_rows(ctx, &a)?, merge_rows(ctx, upstream)?);
        match saved.b_transposed {
            // Laid out as `b` is, so that a weight gets a contiguous gradient.
            true => flip(&product(ctx, &flip(&upstream)?, &a, saved.dtype, saved.options)?),
            false => product(ctx, &flip(&a)?, &upstream, saved.dtype, saved.options),
        }
    };
    Ok([saved.inputs[1].as_ref().map(grad_a).transpose()?, saved.inputs[0].as_ref().map(grad_b).transpose()?])
}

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
struct Operand {
    tensor: Tensor,
    transposed: bool,
    /// Elements between dense rows or columns; at least their length.
    pitch: usize,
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

fn product(ctx: &Context, a: &Tensor, b: &Tensor, dtype: DType, options: Options) -> Result<Tensor> {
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

fn product_shape(a: &Tensor, b: &Tensor) -> Result<Vec<usize>> {
    let (a_batch, rows) = a.shape()[..a.rank() - 1].split_at(a.rank().saturating_sub(2));
    let mismatch =
        || Error::shape(OP, "b", b.shape(), format_args!("batch axes that broadcast with {a_batch:?}"));
    let batch = broadcast_shapes(a_batch, &b.shape()[..b.rank() - 2]).ok_or_else(mismatch)?;
    Ok([&batch, rows, &b.shape()[b.rank() - 1..]].concat())
}

fn flip(matrices: &Tensor) -> Result<Tensor> {
    matrices.transpose(matrices.rank() - 2, matrices.rank() - 1)
}

fn merge_rows(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    let (rows, cols) = input.shape().split_at(input.rank() - 1);
    reshape(ctx, input, &[rows.iter().product(), cols[0]])
}
