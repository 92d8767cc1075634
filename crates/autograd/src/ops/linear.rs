use backfuse_matmul::{
    grouped::Groups,
    linear::{self, ForParameters, Layer},
};
use backfuse_swiglu::{Input, Options, linear as gated, mlp};
use backfuse_tensor::{Context, Result, Tensor};

use super::{leaves::Leaves, or_zero};
use crate::{SavedState, Var, apply};

super::saved_state!(linear::Saved);
super::saved_state!(gated::Saved);
super::saved_state!(mlp::Saved);

/// A weight, with a bias and a LoRA adapter if wanted. Parameters that have a main gradient get theirs added
/// there by the matrix products themselves.
pub type Linear = Layer<Var>;

/// A LoRA adapter of a [`Linear`].
pub type LowRank = linear::LowRank<Var>;

impl Var {
    /// `self [.., in] · weight [out, in]ᵀ`: a linear layer without a bias.
    pub fn linear(&self, weight: &Var) -> Result<Var> {
        self.linear_with(&weight.clone().into(), None)
    }

    /// `layer` of `self [.., in]`. Given `groups`, `self` is `[rows, in]` and each group has a layer of its own.
    pub fn linear_with(&self, layer: &Linear, groups: Option<Groups<'_>>) -> Result<Var> {
        apply_layers(
            "linear",
            [self],
            [layer],
            |ctx, [layer], needs| linear::forward(ctx, self.value(), layer, groups, needs),
            |ctx, saved, upstream, [main_grads]| {
                linear::backward(ctx, saved, upstream, main_grads).map(|(x, layer)| ([x], [layer]))
            },
        )
    }
}

/// [`glu`](crate::glu), then a linear layer with a `weight [out, width]`. What passes between them is not saved:
/// backward writes it again in the pass that gives the input's gradients.
pub fn glu_linear(input: Input<&Var>, weight: &Var, options: Options) -> Result<Var> {
    glu_linear_with(input, &weight.clone().into(), None, options)
}

/// [`glu_linear`], with any layer that [`Var::linear_with`] takes.
pub fn glu_linear_with(
    input: Input<&Var>,
    layer: &Linear,
    groups: Option<Groups<'_>>,
    options: Options,
) -> Result<Var> {
    let (&first, second) = input.parts();
    let second = second.map_or_else(|| first.detach(), |&second| second.clone());
    let input = input.with([first.value(), second.value()]);
    apply_layers(
        "glu_linear",
        [first, &second],
        [layer],
        |ctx, [layer], needs| gated::forward_with(ctx, input, layer, groups, options, needs),
        |ctx, saved, upstream, [main_grads]| {
            gated::backward_with(ctx, saved, upstream, main_grads).map(|(input, layer)| (input, [layer]))
        },
    )
}

/// A whole SwiGLU layer: [`glu_linear_with`] of `down`, after a `gate_up` layer whose outputs are the gate and then
/// `up`. On Hopper, that layer's product applies the activation itself.
pub fn swiglu_mlp(x: &Var, [gate_up, down]: [&Linear; 2], groups: Option<Groups<'_>>) -> Result<Var> {
    apply_layers(
        "swiglu_mlp",
        [x],
        [gate_up, down],
        |ctx, layers, needs| mlp::forward(ctx, x.value(), layers, groups, needs),
        |ctx, saved, upstream, main_grads| {
            mlp::backward(ctx, saved, upstream, main_grads).map(|(x, layers)| ([x], layers))
        },
    )
}

/// Of an op's own inputs, and of each layer's parameters.
type Gradients<const X: usize, const L: usize> = ([Option<Tensor>; X], [ForParameters<Tensor>; L]);

/// [`apply`] for an op whose `I` inputs are its `own`, and then the parameters of its `layers`. `backward` is given
/// their main gradients.
fn apply_layers<S: SavedState, const X: usize, const L: usize, const I: usize>(
    op: &'static str,
    own: [&Var; X],
    layers: [&Linear; L],
    forward: impl FnOnce(&Context, [&Layer<Tensor>; L], [bool; I]) -> Result<(Tensor, S)>,
    backward: impl Fn(&Context, &S, &Tensor, [ForParameters<&Tensor>; L]) -> Result<Gradients<X, L>>
    + Send
    + Sync
    + 'static,
) -> Result<Var> {
    const { assert!(I == X + 4 * L, "a layer has four parameters") };
    let (absent, parameters) = (own[0].detach(), layers.map(Layer::parameters));
    let leaves = parameters.map(Leaves::of);
    let mut inputs = own.map(Some).into_iter().chain(parameters.into_iter().flatten());
    let values = layers.map(|layer| layer.map(|parameter| parameter.value().clone()));
    apply(
        op,
        std::array::from_fn(|_| inputs.next().flatten().unwrap_or(&absent)),
        |ctx, _, needs| forward(ctx, values.each_ref(), needs),
        move |ctx, saved, upstream, _| {
            let main_grads = leaves.each_ref().map(Leaves::main_grads);
            let main_grads = main_grads.each_ref().map(|layer| layer.each_ref().map(Option::as_ref));
            let (own, parameters) = backward(ctx, saved, upstream, main_grads)?;
            let mut grads = own.into_iter().chain(parameters.into_iter().flatten());
            Ok(or_zero(std::array::from_fn(|_| grads.next().flatten())))
        },
    )
}
