//! Clipping by norm, without the host learning the norm.

use backfuse_aclnn::Queue;
use backfuse_elementwise::sum_of_squares;
use backfuse_tensor::{Backend, Context, DType, Result, Scalar, Tensor};

use crate::{ascend, cuda};

/// Added to the norm, as in PyTorch's `clip_grad_norm_`.
pub const EPS: f32 = 1e-6;

/// Each is one f32 on the gradient's device.
pub struct Clipping {
    /// Of the scaled gradient, before clipping.
    pub norm: Tensor,
    /// For [`Options::grad_scale`](crate::Options::grad_scale). If the norm is not finite, neither is this.
    pub grad_scale: Tensor,
    /// 1 if the norm is finite, and otherwise 0: what a count of steps grows by.
    pub taken: Tensor,
}

/// How to bring the norm of `grad * grad_scale` down to `largest`, which may be infinite. `grad` is only read.
pub fn clip(ctx: &Context, grad: &Tensor, grad_scale: &Scalar, largest: f32) -> Result<Clipping> {
    let check = ctx.begin("clip", grad);
    check.option(largest > 0.0, "largest", largest, "a number above 0")?;
    grad_scale.check(&check, "grad_scale")?;
    let (squares, out) = (sum_of_squares(ctx, grad)?, ctx.empty(&[3], DType::F32)?);
    match ctx.backend() {
        Backend::Cpu => {
            let grad_scale = grad_scale.get()?;
            let norm = squares.item()?.sqrt() * grad_scale;
            let factor = if norm.is_finite() { grad_scale * (largest / (norm + EPS)).min(1.0) } else { norm };
            out.write()?.elements().copy_from_slice(&[norm, factor, f32::from(norm.is_finite())]);
        }
        Backend::Cuda(stream) => cuda::clip(stream, &out, &squares, grad_scale, largest)?,
        Backend::Ascend(stream) => {
            ascend::clip(Queue::new(ctx, stream), &out, &squares, grad_scale, largest)?
        }
    }
    let number = |at| out.narrow(0, at, 1)?.view(&[]);
    Ok(Clipping { norm: number(0)?, grad_scale: number(1)?, taken: number(2)? })
}
