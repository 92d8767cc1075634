use backfuse_elementwise::{self as elementwise, Reduction, SavedL1};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(SavedL1);

/// `|input - target|`, reduced, for tensors of one shape and dtype. A tie or a NaN passes no gradient.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[1.0f32, 5.0], &[2], Cpu)?.trainable()?;
/// let target = Var::from_slice(&[2.0f32, 2.0], &[2], Cpu)?;
/// let loss = l1_loss(&x, &target, Reduction::Mean)?;
/// assert_eq!(loss.item()?, 2.0);
/// loss.backward()?;
/// assert_eq!(x.grad().unwrap().to_f32_vec()?, [-0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
pub fn l1_loss(input: &Var, target: &Var, reduction: Reduction) -> Result<Var> {
    apply(
        "l1_loss",
        [input, target],
        |ctx, [input, target], needs| elementwise::l1_loss(ctx, input, target, reduction, needs),
        |ctx, saved, upstream, _| elementwise::l1_loss_backward(ctx, saved, upstream),
    )
}
