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
pub fn cross_entropy(logits: &Var, target: &Tensor, options: Options) -> Result<Var> {
    cross_entropy_with(logits, target, options, Returns::default()).map(|(loss, _)| loss)
}

/// As [`cross_entropy`], with the extra outputs that `returns` asks for.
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
pub fn linear_cross_entropy<'a>(
    hidden: &Var,
    head: impl Into<Head<'a>>,
    target: &Tensor,
    options: Options,
) -> Result<Var> {
    linear_cross_entropy_with(hidden, head, target, options, Returns::default()).map(|(loss, _)| loss)
}

/// As [`linear_cross_entropy`], with the extra outputs that `returns` asks for.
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
