//! A gated activation, then a linear layer. What passes between them is not saved: backward writes it again in the
//! pass that gives the input's gradients.

use backfuse_matmul::{
    grouped::Groups,
    linear::{self, ForParameters, Layer},
};
use backfuse_tensor::{Context, Result, Tensor};

use crate::{Input, Options, backward_with_output};

/// What [`backward`] needs.
pub struct Saved {
    glu: crate::Saved,
    linear: linear::Saved,
}

/// `activation(gate) * up`, times the transpose of `weight [out, width]`. `needs` says which of the input's tensors,
/// and whether the weight, want a gradient.
pub fn forward(
    ctx: &Context,
    input: Input<&Tensor>,
    weight: &Tensor,
    options: Options,
    needs: [bool; 3],
) -> Result<(Tensor, Saved)> {
    let needs = [needs[0], needs[1], needs[2], false, false, false];
    forward_with(ctx, input, &weight.clone().into(), None, options, needs)
}

/// As [`forward`], with any linear layer. `needs` goes on with the rest of [`Layer::parameters`].
pub fn forward_with(
    ctx: &Context,
    input: Input<&Tensor>,
    layer: &Layer<Tensor>,
    groups: Option<Groups<'_>>,
    options: Options,
    [first, second, weight, bias, a, b]: [bool; 6],
) -> Result<(Tensor, Saved)> {
    let activated = crate::forward(ctx, input, options, [first, second])?;
    after(ctx, activated, layer, groups, [first || second, weight, bias, a, b])
}

/// The layer, for what the activation gave.
pub(crate) fn after(
    ctx: &Context,
    (hidden, glu): (Tensor, crate::Saved),
    layer: &Layer<Tensor>,
    groups: Option<Groups<'_>>,
    needs: [bool; 5],
) -> Result<(Tensor, Saved)> {
    let (out, linear) = linear::forward(ctx, &hidden, layer, groups, needs)?;
    Ok((out, Saved { glu, linear: linear.without_input() }))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.glu.check().and(self.linear.check())
    }
}

/// The gradients that [`forward`] was told are wanted.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 3]> {
    let ([first, second], [weight, ..]) = backward_with(ctx, saved, upstream, [None; 4])?;
    Ok([first, second, weight])
}

/// The wanted gradients of the input's tensors and of the layer's parameters. One that has a main gradient is added
/// into that, and not returned.
pub fn backward_with(
    ctx: &Context,
    Saved { glu, linear }: &Saved,
    upstream: &Tensor,
    main_grads: ForParameters<&Tensor>,
) -> Result<([Option<Tensor>; 2], ForParameters<Tensor>)> {
    linear::backward_through(ctx, linear, upstream, main_grads, |grad, wants_hidden| match grad {
        None => Ok(([None, None], wants_hidden.then(|| glu.output(ctx)).transpose()?)),
        Some(grad) if wants_hidden => {
            backward_with_output(ctx, glu, &grad).map(|(grads, hidden)| (grads, Some(hidden)))
        }
        Some(grad) => Ok((crate::backward(ctx, glu, &grad)?, None)),
    })
}
