//! The L1 loss.

mod ascend;
mod cpu;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, DType, Result, SavedTensor, Tensor};

use crate::{Reduction, arrange::aligned_flat, sum::reduce};

const OP: &str = "l1_loss";

/// The elements of one partial sum, which a thread or a block takes.
const PART: usize = 1 << 13;

/// What [`l1_loss_backward`] needs.
pub struct SavedL1 {
    inputs: [SavedTensor; 2],
    reduction: Reduction,
    needs: [bool; 2],
}

/// One launch over dense tensors of one length.
struct Pass {
    /// The input and the target.
    inputs: [Tensor; 2],
    /// In backward: one number for all elements, or one for each.
    upstream: Option<Tensor>,
    divisor: f32,
    /// The losses in forward; the two gradients in backward.
    outputs: [Option<Tensor>; 2],
    /// In forward, an f32 sum of each part's losses.
    sums: Option<Tensor>,
}

/// `|input - target|`, reduced, for tensors of one shape and dtype. The mean of nothing is NaN, as in PyTorch.
/// `needs` says which gradients are wanted.
pub fn l1_loss(
    ctx: &Context,
    input: &Tensor,
    target: &Tensor,
    reduction: Reduction,
    needs: [bool; 2],
) -> Result<(Tensor, SavedL1)> {
    let (check, count) = (ctx.begin(OP, input), input.numel());
    check.float("input", input)?;
    check.like("target", target, input)?;
    let is_reduced = reduction != Reduction::None;
    let pass = Pass {
        inputs: [aligned_flat(ctx, input)?, aligned_flat(ctx, target)?],
        upstream: None,
        divisor: 1.0,
        outputs: [ctx.empty_like_if(!is_reduced, input)?, None],
        sums: is_reduced.then(|| ctx.empty(&[count.div_ceil(PART)], DType::F32)).transpose()?,
    };
    pass.run(ctx)?;
    let factor = if reduction == Reduction::Mean { 1.0 / count as f32 } else { 1.0 };
    let loss = match (pass.outputs, pass.sums) {
        ([Some(losses), _], _) => losses,
        (_, sums) => reduce(ctx, check, &sums.expect("one or the other"), &[], input.dtype(), false, factor)?,
    };
    Ok((loss, SavedL1 { inputs: [input.save(), target.save()], reduction, needs }))
}

impl SavedL1 {
    /// Fails if [`l1_loss_backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.inputs.iter().try_for_each(|input| input.check(OP))
    }
}

/// The gradients that [`l1_loss`] was told are wanted. A tie or a NaN has a sign of 0.
pub fn l1_loss_backward(ctx: &Context, saved: &SavedL1, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let (input, target) = (saved.inputs[0].get(ctx, OP)?, saved.inputs[1].get(ctx, OP)?);
    let check = ctx.begin("l1_loss_backward", upstream);
    check.shape(
        "upstream",
        upstream,
        if saved.reduction == Reduction::None { input.shape() } else { &[] },
    )?;
    check.dtype("upstream", upstream, input.dtype())?;
    let pass = Pass {
        inputs: [aligned_flat(ctx, &input)?, aligned_flat(ctx, &target)?],
        upstream: Some(aligned_flat(ctx, upstream)?),
        divisor: if saved.reduction == Reduction::Mean { input.numel() as f32 } else { 1.0 },
        outputs: [ctx.empty_like_if(saved.needs[0], &input)?, ctx.empty_like_if(saved.needs[1], &input)?],
        sums: None,
    };
    pass.run(ctx).map(|()| pass.outputs)
}

impl Pass {
    fn run(&self, ctx: &Context) -> Result<()> {
        match ctx.backend() {
            Backend::Cpu => cpu::run(self),
            Backend::Cuda(stream) => cuda::run(stream, self),
            Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), self),
        }
    }
}
