//! RMSNorm over the last axis, with Llama's roundings.
//!
//! Backward reads the input anyway, so it recomputes each row's root mean square and forward saves none.

mod cpu;
mod cuda;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;

use backfuse_elementwise::{aligned_rows, as_matrix, full, sum_to};
use backfuse_tensor::{Backend, Context, Result, SavedTensor, Scalar, Tensor};

const OP: &str = "rms_norm";

/// The options of RMSNorm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// Added to the mean square. The default is 1e-6.
    pub eps: f32,
    /// Added to the weight, for models whose weights start at 0.
    pub offset: f32,
}

impl Default for Options {
    fn default() -> Self {
        Options { eps: 1e-6, offset: 0.0 }
    }
}

/// What [`backward`] needs.
pub struct Saved {
    x: SavedTensor,
    weight: SavedTensor,
    options: Options,
    needs: [bool; 2],
}

/// `x [.., width] / rms(x) * (offset + weight [width])`, in `x`'s dtype. `needs` says which gradients are wanted.
pub fn forward(
    ctx: &Context,
    x: &Tensor,
    weight: &Tensor,
    options: Options,
    needs: [bool; 2],
) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(OP, x);
    check.float("x", x)?;
    check.float("weight", weight)?;
    let (_, width) = check.last_axis("x", x)?;
    check.require(width < 1 << 30, "x", x, "a width below 2^30")?;
    check.shape("weight", weight, &[width])?;
    Scalar::Host(options.eps).check(&check, "eps")?;
    check.option(options.offset.is_finite(), "offset", options.offset, "a finite number")?;

    let inputs = Inputs::new(ctx, x, weight, options)?;
    let y = ctx.empty_like(&inputs.x)?;
    match ctx.backend() {
        _ if x.numel() == 0 => {}
        Backend::Cpu => cpu::forward(&inputs, &y)?,
        Backend::Cuda(stream) => cuda::forward(stream, &inputs, &y)?,
    }
    Ok((y.view(x.shape())?, Saved { x: x.save(), weight: weight.save(), options, needs }))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.x.check(OP).and(self.weight.check(OP))
    }
}

/// The gradients of `x` and `weight` that [`forward`] was told are wanted.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let check = ctx.begin("rms_norm_backward", upstream);
    let (x, weight) = (saved.x.get(ctx, OP)?, saved.weight.get(ctx, OP)?);
    check.like("upstream", upstream, &x)?;
    let inputs = Inputs::new(ctx, &x, &weight, saved.options)?;
    let upstream = as_matrix(ctx, upstream, inputs.pack)?;
    let grad_x = ctx.empty_like_if(saved.needs[0], &inputs.x)?;
    // One f32 row of the weight's gradient for each group of rows.
    let partial = match ctx.backend() {
        _ if x.numel() == 0 => {
            saved.needs[1].then(|| full(ctx, weight.shape(), weight.dtype(), 0.0)).transpose()?
        }
        Backend::Cpu => cpu::backward(ctx, &inputs, &upstream, grad_x.as_ref(), saved.needs[1])?,
        Backend::Cuda(stream) => {
            cuda::backward(ctx, stream, &inputs, &upstream, grad_x.as_ref(), saved.needs[1])?
        }
    };
    let grad_weight =
        partial.map(|partial| sum_to(ctx, &partial, weight.shape(), weight.dtype())).transpose()?;
    Ok([grad_x.map(|grad| grad.view(x.shape())).transpose()?, grad_weight])
}

/// Checked arguments in the layout that kernels want.
struct Inputs {
    /// `[rows, width]`, with dense rows.
    x: Tensor,
    weight: Tensor,
    /// Rows start at multiples of this many elements.
    pack: usize,
    options: Options,
}

impl Inputs {
    fn new(ctx: &Context, x: &Tensor, weight: &Tensor, options: Options) -> Result<Inputs> {
        let pack = ctx.pack_len(x);
        Ok(Inputs { x: as_matrix(ctx, x, pack)?, weight: aligned_rows(ctx, weight, pack)?, pack, options })
    }
}
