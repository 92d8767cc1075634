use backfuse_tensor::{Context, Result, Tensor};
use backfuse_xent::{
    Extras, Options, Returns, Saved, backward, forward,
    linear::{self, Chunking, Inputs, LogProbOptions},
};

use super::{first_two, leaves::Leaves, or_zero};
use crate::{Var, apply, apply_many};

super::saved_state!(Saved);
super::saved_state!(linear::Saved);

/// The cross entropy of `logits [.., classes]` against the integer classes `target [..]`, or against soft
/// labels, which are floats in the logits' shape.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let logits = Var::full(&[2, 4], 0.0, F32, Cpu)?.trainable()?;
/// // The second token is ignored.
/// let target = Tensor::from_slice(&[3, -100], &[2], Cpu)?;
/// let loss = cross_entropy(&logits, &target, XentOptions::default())?;
/// assert!((loss.item()? - 4f32.ln()).abs() < 1e-4);
/// loss.backward()?;
/// assert!((logits.grad().unwrap().narrow(0, 0, 1)?.narrow(1, 3, 1)?.item()? + 0.75).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn cross_entropy(logits: &Var, target: &Tensor, options: Options) -> Result<Var> {
    cross_entropy_with(logits, target, options, Returns::default()).map(|(loss, _)| loss)
}

/// As [`cross_entropy`], with the extra outputs that `returns` asks for.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let logits = Var::from_slice(&[2.0f32, 0.0, 2.0, 0.0], &[2, 2], Cpu)?;
/// let target = Tensor::from_slice(&[0, 1], &[2], Cpu)?;
/// let returns = Returns { token_accuracy: true, ..Default::default() };
/// let (_loss, extras) = cross_entropy_with(&logits, &target, XentOptions::default(), returns)?;
/// assert_eq!(extras.token_accuracy.unwrap().item()?, 0.5);
/// # Ok::<(), Error>(())
/// ```
pub fn cross_entropy_with(
    logits: &Var,
    target: &Tensor,
    options: Options,
    returns: Returns,
) -> Result<(Var, Extras)> {
    let mut extras = Extras::default();
    let loss = apply(
        "cross_entropy",
        [logits],
        |ctx, [logits], [needs]| {
            let (loss, saved);
            (loss, extras, saved) = forward(ctx, logits, target, &options, returns, needs)?;
            Ok((loss, saved))
        },
        |ctx, saved, upstream, _| Ok([Some(backward(ctx, saved, upstream)?)]),
    )?;
    Ok((loss, extras))
}

/// A model's output layer, applied without ever holding all its logits.
#[derive(Clone, Copy, Debug)]
pub struct Head<'a> {
    /// `[classes, width]`. If it has a main gradient, its gradient is summed in f32 and added there.
    pub weight: &'a Var,
    /// `[classes]`.
    pub bias: Option<&'a Var>,
    /// How memory and time are spent.
    pub chunking: Chunking,
}

/// Without a bias.
impl<'a> From<&'a Var> for Head<'a> {
    fn from(weight: &'a Var) -> Head<'a> {
        Head { weight, bias: None, chunking: Chunking::default() }
    }
}

/// The cross entropy, in f32, of `head`'s logits for `hidden [.., width]` against the classes `target [..]`.
/// A weight by itself is a [`Head`].
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let hidden = Var::randn(&[2, 8], 1.0, 0, F32, Cpu)?;
/// let weight = Var::randn(&[100, 8], 0.1, 1, F32, Cpu)?;
/// let target = Tensor::from_slice(&[17, 42], &[2], Cpu)?;
/// let loss = linear_cross_entropy(&hidden, &weight, &target, XentOptions::default())?;
/// let in_steps = cross_entropy(&hidden.linear(&weight)?, &target, XentOptions::default())?;
/// assert!((loss.item()? - in_steps.item()?).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn linear_cross_entropy<'a>(
    hidden: &Var,
    head: impl Into<Head<'a>>,
    target: &Tensor,
    options: Options,
) -> Result<Var> {
    linear_cross_entropy_with(hidden, head, target, options, Returns::default()).map(|(loss, _)| loss)
}

/// As [`linear_cross_entropy`], with the extra outputs that `returns` asks for.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let hidden = Var::from_slice(&[1.0f32, -1.0], &[2, 1], Cpu)?;
/// let weight = Var::from_slice(&[-1.0f32, 0.0, 1.0], &[3, 1], Cpu)?;
/// let target = Tensor::from_slice(&[2, 1], &[2], Cpu)?;
/// let returns = Returns { predicted_tokens: true, ..Default::default() };
/// let (_loss, extras) = linear_cross_entropy_with(&hidden, &weight, &target, Default::default(), returns)?;
/// assert_eq!(extras.predicted_tokens.unwrap().to_vec::<i64>()?, [2, 0]);
/// # Ok::<(), Error>(())
/// ```
pub fn linear_cross_entropy_with<'a>(
    hidden: &Var,
    head: impl Into<Head<'a>>,
    target: &Tensor,
    options: Options,
    returns: Returns,
) -> Result<(Var, Extras)> {
    let (head, mut extras) = (head.into(), Extras::default());
    let [loss] = head.apply("linear_cross_entropy", hidden, target, |ctx, inputs, needs| {
        let (loss, saved);
        (loss, extras, saved) = linear::forward(ctx, inputs, &options, head.chunking, returns, needs)?;
        Ok(([loss], saved))
    })?;
    Ok((loss, extras))
}

/// For each token, the log-probability that `head` gives its target, and the entropy of that distribution.
/// Both are f32 and differentiable.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// // Four equally likely classes.
/// let hidden = Var::full(&[1, 8], 1.0, F32, Cpu)?;
/// let weight = Var::full(&[4, 8], 0.0, F32, Cpu)?;
/// let target = Tensor::from_slice(&[3], &[1], Cpu)?;
/// let (log_prob, entropy) = linear_log_probs(&hidden, &weight, &target, LogProbOptions::default())?;
/// assert!((log_prob.item()? - 0.25f32.ln()).abs() < 1e-4);
/// assert!((entropy.item()? - 4f32.ln()).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn linear_log_probs<'a>(
    hidden: &Var,
    head: impl Into<Head<'a>>,
    target: &Tensor,
    options: LogProbOptions,
) -> Result<(Var, Var)> {
    let head = head.into();
    let forward = |ctx: &Context, inputs: Inputs<'_>, needs| {
        linear::log_probs(ctx, inputs, &options, head.chunking, needs)
    };
    head.apply("linear_log_probs", hidden, target, forward).map(Into::into)
}

impl Head<'_> {
    fn apply<const O: usize>(
        self,
        op: &'static str,
        hidden: &Var,
        target: &Tensor,
        forward: impl FnOnce(&Context, Inputs<'_>, [bool; 3]) -> Result<([Tensor; O], linear::Saved)>,
    ) -> Result<[Var; O]> {
        let (leaves, no_bias) = (Leaves::of([Some(self.weight)]), self.weight.detach());
        apply_many(
            op,
            [hidden, self.weight, self.bias.unwrap_or(&no_bias)],
            |ctx, [hidden, weight, bias], needs| {
                forward(ctx, Inputs { hidden, weight, bias: self.bias.and(Some(bias)), target }, needs)
            },
            move |ctx, saved, upstream, _| {
                let [main_grad] = leaves.main_grads();
                linear::backward(ctx, saved, first_two(upstream), main_grad.as_ref()).map(or_zero)
            },
        )
    }
}
