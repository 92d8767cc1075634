//! Matrix products with broadcast batches, in groups of rows or as an adapted linear layer, summed in f32 and rounded once.
//!
//! ```
//! use backfuse_matmul::{Options, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let a = Tensor::from_slice(&[1.0f32, 2.0], &[1, 2], Cpu)?;
//! let b = Tensor::from_slice(&[3.0f32, 4.0], &[2, 1], Cpu)?;
//! let (out, saved) = forward(&ctx, &a, &b, Options::default(), [true; 2])?;
//! assert_eq!(out.item()?, 11.0);
//!
//! let upstream = Tensor::from_slice(&[10.0f32], &[1, 1], Cpu)?;
//! let [grad_a, grad_b] = backward(&ctx, &saved, &upstream)?;
//! assert_eq!(grad_a.unwrap().to_f32_vec()?, [30.0, 40.0]);
//! assert_eq!(grad_b.unwrap().to_f32_vec()?, [10.0, 20.0]);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod cpu;
mod cuda;
pub mod grouped;
pub mod linear;
mod product;
pub mod reference;

#[doc(hidden)]
pub use product::{Destination, Epilogue, product_into};

use backfuse_elementwise::{merge_rows, sum_to};
use backfuse_tensor::{Context, DType, Dims, Result, SavedTensor, Tensor};

use crate::product::{Operand, flip, product, product_shape};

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
