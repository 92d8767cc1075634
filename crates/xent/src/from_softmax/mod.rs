//! A backward for callers who kept the softmax and not the logits.

mod ascend;
mod cpu;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{as_matrix, cast, contiguous, mul_as, reshape};
use backfuse_tensor::{Backend, Context, DType, Result, Tensor};

const OP: &str = "cross_entropy_backward";

/// `(softmax - one_hot(target)) * upstream`, computed in f32 and rounded once to `dtype`: the gradient of the
/// plain loss. `softmax` is `[.., classes]`, and `upstream` one number or one for each token.
pub fn backward_from_softmax(
    ctx: &Context,
    softmax: &Tensor,
    target: &Tensor,
    upstream: &Tensor,
    ignore_index: i64,
    dtype: DType,
) -> Result<Tensor> {
    let check = ctx.begin(OP, softmax);
    check.float("softmax", softmax)?;
    let (token_shape, classes) = check.last_axis("softmax", softmax)?;
    check.indices("target", target)?;
    check.shape("target", target, token_shape)?;
    check.float("upstream", upstream)?;
    check.shape("upstream", upstream, if upstream.rank() == 0 { &[] } else { token_shape })?;
    check.option(dtype.is_float(), "dtype", dtype, "f32, bf16 or f16")?;

    let (rows, target) = (as_matrix(ctx, softmax, 1)?, contiguous(ctx, target)?);
    let upstream = cast(ctx, &upstream.broadcast_to(token_shape)?, DType::F32)?.view(&[target.numel(), 1])?;
    // This is right but for the targets and the ignored rows, which are then written again from the inputs.
    let gradient = mul_as(ctx, &rows, &upstream, dtype)?;
    match ctx.backend() {
        Backend::Cpu => cpu::correct([&rows, &target, &upstream], ignore_index, classes, &gradient)?,
        Backend::Cuda(stream) => cuda::correct(stream, [&rows, &target, &upstream], ignore_index, &gradient)?,
        Backend::Ascend(stream) => {
            ascend::correct(Queue::new(ctx, stream), [&rows, &target, &upstream], ignore_index, &gradient)?
        }
    }
    reshape(ctx, &gradient, softmax.shape())
}
