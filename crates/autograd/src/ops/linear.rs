use backfuse_matmul::{
    grouped::Groups,
    linear::{self, ForParameters, Layer},
};
use backfuse_swiglu::{Input, Options, linear as gated, mlp};
use backfuse_tensor::{Result, Tensor};

use super::or_zero;
use crate::{Var, apply};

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
        let (absent, leaves) = (self.detach(), Leaves::of(layer));
        let [weight, bias, a, b] = layer.parameters().map(|parameter| parameter.unwrap_or(&absent));
        apply(
            "linear",
            [self, weight, bias, a, b],
            |ctx, [x, ..], needs| linear::forward(ctx, x, &values(layer)?, groups, needs),
            move |ctx, saved, upstream, _| {
                let main_grads = leaves.main_grads();
                let (x, [weight, bias, a, b]) =
                    linear::backward(ctx, saved, upstream, main_grads.each_ref().map(Option::as_ref))?;
                Ok(or_zero([x, weight, bias, a, b]))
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
    let (absent, leaves) = (first.detach(), Leaves::of(layer));
    let [weight, bias, a, b] = layer.parameters().map(|parameter| parameter.unwrap_or(&absent));
    apply(
        "glu_linear",
        [first, second.unwrap_or(&&absent), weight, bias, a, b],
        |ctx, [first, second, ..], needs| {
            gated::forward_with(ctx, input.with([first, second]), &values(layer)?, groups, options, needs)
        },
        move |ctx, saved, upstream, _| {
            let main_grads = leaves.main_grads();
            let ([first, second], [weight, bias, a, b]) =
                gated::backward_with(ctx, saved, upstream, main_grads.each_ref().map(Option::as_ref))?;
            Ok(or_zero([first, second, weight, bias, a, b]))
        },
    )
}

/// A whole SwiGLU layer: [`glu_linear_with`] of `down`, after a `gate_up` layer whose outputs are the gate and then
/// `up`. On Hopper, that layer's product applies the activation itself.
pub fn swiglu_mlp(x: &Var, [gate_up, down]: [&Linear; 2], groups: Option<Groups<'_>>) -> Result<Var> {
    let (absent, leaves) = (x.detach(), [gate_up, down].map(Leaves::of));
    let parameters = [gate_up.parameters(), down.parameters()];
    apply::<_, _, 9>(
        "swiglu_mlp",
        std::array::from_fn(
            |at| if at == 0 { x } else { parameters.as_flattened()[at - 1].unwrap_or(&absent) },
        ),
        |ctx, [x, ..], needs| mlp::forward(ctx, x, [&values(gate_up)?, &values(down)?], groups, needs),
        move |ctx, saved, upstream, _| {
            let main_grads = leaves.each_ref().map(Leaves::main_grads);
            let main_grads = main_grads.each_ref().map(|layer| layer.each_ref().map(Option::as_ref));
            let (x, parameters) = mlp::backward(ctx, saved, upstream, main_grads)?;
            let mut grads = [x].into_iter().chain(parameters.into_iter().flatten());
            Ok(or_zero(std::array::from_fn(|_| grads.next().flatten())))
        },
    )
}

fn values(layer: &Linear) -> Result<Layer<Tensor>> {
    layer.try_map(|parameter| Ok(parameter.value().clone()))
}

/// Those of a layer's parameters that may have a main gradient by the time of backward.
struct Leaves(ForParameters<Var>);

impl Leaves {
    fn of(layer: &Linear) -> Leaves {
        Leaves(layer.parameters().map(|parameter| parameter.filter(|parameter| parameter.is_leaf()).cloned()))
    }

    fn main_grads(&self) -> ForParameters<Tensor> {
        self.0.each_ref().map(|leaf| leaf.as_ref()?.main_grad())
    }
}
