//! Counting and listing the tokens that are not ignored.

pub mod ascend;
pub mod cpu;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, DType, Result, Scalar, Tensor};

use crate::Options;

/// How the error reads when a caller's bound is too low: a token's place among the kept ones is out of range.
const TOO_MANY_KEPT: &str = "linear_cross_entropy has more kept tokens than `most_kept`";

/// The sum of the kept targets' class weights, and their number. The CPU always finds them, and fails on a bad
/// target. An accelerator does so only if they are `wanted`.
pub fn tally(
    ctx: &Context,
    op: &'static str,
    targets: &Tensor,
    classes: usize,
    options: &Options,
    wanted: bool,
) -> Result<Option<[Scalar; 2]>> {
    let (ignore_index, weight) = (options.ignore_index, options.weight.as_ref());
    Ok(match ctx.backend() {
        Backend::Cpu => Some(cpu::tally(op, targets, classes, ignore_index, weight)?.map(Scalar::Host)),
        Backend::Cuda(stream) if wanted => {
            let sums = ctx.empty(&[2], DType::F32)?;
            cuda::tally(stream, targets, classes, ignore_index, weight, &sums)?;
            Some([sums.narrow(0, 0, 1)?.into(), sums.narrow(0, 1, 1)?.into()])
        }
        Backend::Ascend(stream) if wanted => {
            Some(ascend::tally(Queue::new(ctx, stream), targets, classes, options)?)
        }
        Backend::Cuda(_) | Backend::Ascend(_) => None,
    })
}

/// Every token's number, those of kept tokens first and in order, and how many of them to compute. The CPU
/// counts those. An accelerator takes `most_kept`, since the host would have to wait for a count.
pub fn kept_first(
    ctx: &Context,
    targets: &Tensor,
    ignore_index: i64,
    most_kept: usize,
) -> Result<(Tensor, usize)> {
    let order = ctx.empty(&[targets.numel()], DType::I64)?;
    let computed = match ctx.backend() {
        Backend::Cpu => cpu::kept_first(targets, ignore_index, most_kept, &order)?,
        Backend::Cuda(stream) => {
            cuda::kept_first(stream, targets, ignore_index, most_kept, &order).map(|()| most_kept)?
        }
        Backend::Ascend(stream) => {
            ascend::kept_first(Queue::new(ctx, stream), targets, ignore_index, most_kept, &order)
                .map(|()| most_kept)?
        }
    };
    Ok((order, computed))
}
