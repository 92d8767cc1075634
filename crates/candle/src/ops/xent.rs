use backfuse_elementwise::realize;
use backfuse_tensor::Context;
use backfuse_xent::{
    Options, Returns, backward, forward,
    linear::{self, Chunking, Inputs},
};
use candle_core::{Result, Tensor};

use crate::call::{
    Call,
    Input::{Constant, Differentiable},
};

/// The mean cross entropy of `logits [.., classes]` against the classes `target [..]`, as
/// `candle_nn::loss::cross_entropy`. A target of -100 is ignored. Floats in the logits' shape are soft labels.
pub fn cross_entropy(logits: &Tensor, target: &Tensor) -> Result<Tensor> {
    cross_entropy_with(logits, target, Options::default())
}

/// [`cross_entropy`] with options. `overwrite_logits` is ignored, since other tensors may share their memory.
pub fn cross_entropy_with(logits: &Tensor, target: &Tensor, options: Options) -> Result<Tensor> {
    let (options, needs) = (Options { overwrite_logits: false, ..options }, logits.track_op());
    let inputs = [Differentiable("logits", logits), Constant("target", target)];
    let (call, (loss, _, saved)) = Call::forward("cross_entropy", inputs, 0, |ctx, [logits, target]| {
        forward(ctx, logits, target, &options, Returns::default(), needs)
    })?;
    call.output(loss, [logits], move |ctx, upstream| Ok([Some(backward(ctx, &saved, upstream)?)]))
}

/// The [`cross_entropy`], in f32, of the logits `hidden [.., width] · weight [classes, width]ᵀ`, which exist only a
/// chunk of tokens at a time.
pub fn linear_cross_entropy(hidden: &Tensor, weight: &Tensor, target: &Tensor) -> Result<Tensor> {
    linear_cross_entropy_with(hidden, weight, None, target, Options::default(), Chunking::default())
}

/// [`linear_cross_entropy`] with a `bias [classes]` and options.
pub fn linear_cross_entropy_with(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    target: &Tensor,
    options: Options,
    chunking: Chunking,
) -> Result<Tensor> {
    let absent = weight.detach();
    let parents = [hidden, weight, bias.unwrap_or(&absent)];
    let inputs = [
        Differentiable("hidden", hidden),
        Differentiable("weight", weight),
        Differentiable("bias", parents[2]),
        Constant("target", target),
    ];
    let (call, (loss, _, saved)) =
        Call::forward("linear_cross_entropy", inputs, 0, |ctx, [hidden, weight, given, target]| {
            let inputs = Inputs { hidden, weight, bias: bias.and(Some(given)), target };
            linear::forward(
                ctx,
                inputs,
                &options,
                chunking,
                Returns::default(),
                parents.map(Tensor::track_op),
            )
        })?;
    call.output(loss, parents, move |ctx, upstream| {
        linear::backward(ctx, &saved, [Some(upstream), None], None)
    })
}

/// A copy of a small tensor in the type that [`XentOptions`](Options) takes for its `weight` and `divisor`.
pub fn option_tensor(tensor: &Tensor) -> Result<backfuse_tensor::Tensor> {
    let copied = Call::forward("option_tensor", [Constant("tensor", tensor)], 0, |ctx, [tensor]| {
        realize(&Context::new(ctx.backend().clone()), tensor)
    });
    copied.map(|(_, copy)| copy)
}
