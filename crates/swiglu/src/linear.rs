//! A gated activation, then a linear layer. What passes between them is not saved: backward writes it again in the
//! pass that gives the input's gradients.

use backfuse_elementwise::as_matrix;
use backfuse_matmul as matmul;
use backfuse_tensor::{Context, Result, Tensor};

use crate::{Input, Options, backward_with_output};

/// What [`backward`] needs.
pub struct Saved {
    glu: crate::Saved,
    linear: matmul::Saved,
    needs: [bool; 3],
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
    let (hidden, glu) = crate::forward(ctx, input, options, [needs[0], needs[1]])?;
    matmul::check_linear("glu_linear", hidden.shape(), weight.shape())?;
    ctx.begin("glu_linear", weight).dtype("weight", weight, hidden.dtype())?;
    let (out, linear) =
        matmul::forward(ctx, &hidden, &weight.transpose(0, 1)?, Default::default(), [true, false])?;
    Ok((out, Saved { glu, linear, needs }))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.glu.check().and(self.linear.check())
    }
}

/// The gradients that [`forward`] was told are wanted.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 3]> {
    let Saved { glu, linear, needs } = saved;
    let grad_hidden = || Ok(matmul::backward(ctx, linear, upstream)?[0].take().expect("it was asked for"));
    let ([first, second], hidden) = match needs {
        [_, _, false] => (crate::backward(ctx, glu, &grad_hidden()?)?, None),
        [false, false, _] => ([None, None], Some(glu.output(ctx)?)),
        _ => backward_with_output(ctx, glu, &grad_hidden()?).map(|(grads, hidden)| (grads, Some(hidden)))?,
    };
    let grad_weight = |hidden| {
        let (upstream, hidden) = (as_matrix(ctx, upstream, 1)?.transpose(0, 1)?, as_matrix(ctx, &hidden, 1)?);
        matmul::forward(ctx, &upstream, &hidden, Default::default(), [false; 2]).map(|(grad, _)| grad)
    };
    Ok([first, second, hidden.map(grad_weight).transpose()?])
}
