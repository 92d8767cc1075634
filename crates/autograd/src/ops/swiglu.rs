use backfuse_elementwise::as_matrix;
use backfuse_matmul as matmul;
use backfuse_swiglu::{Input, Options, Saved, backward, backward_with_output, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// `silu(gate) * up`.
pub fn swiglu(gate: &Var, up: &Var) -> Result<Var> {
    glu(Input::Separate(gate, up), Options::SWIGLU)
}

/// [`swiglu`] of the two halves of the last axis, gate first.
pub fn swiglu_packed(packed: &Var) -> Result<Var> {
    glu(Input::Packed(packed), Options::SWIGLU)
}

/// `gelu(gate) * up`, with GELU in its tanh form.
pub fn geglu(gate: &Var, up: &Var) -> Result<Var> {
    glu(Input::Separate(gate, up), Options::GEGLU)
}

/// Any gated activation.
pub fn glu(input: Input<&Var>, options: Options) -> Result<Var> {
    let (&first, second) = input.parts();
    apply(
        "swiglu",
        [first, second.unwrap_or(&&first.detach())],
        |ctx, parts, needs| forward(ctx, input.with(parts), options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}

/// [`glu`], then a linear layer with a `weight [out, width]`. What passes between them is not saved: backward
/// writes it again in the pass that gives the input's gradients.
pub fn glu_linear(input: Input<&Var>, weight: &Var, options: Options) -> Result<Var> {
    let ((&first, second), plain) = (input.parts(), matmul::Options::default());
    apply(
        "glu_linear",
        [first, second.unwrap_or(&&first.detach()), weight],
        |ctx, [first, second, weight], needs| {
            let (hidden, of_glu) = forward(ctx, input.with([first, second]), options, [needs[0], needs[1]])?;
            super::matmul::check_linear("glu_linear", hidden.shape(), weight.shape())?;
            let (out, of_linear) =
                matmul::forward(ctx, &hidden, &weight.transpose(0, 1)?, plain, [true, false])?;
            Ok((out, (of_glu, of_linear)))
        },
        move |ctx, (of_glu, of_linear), upstream, needs| {
            let grad_hidden =
                || Ok(matmul::backward(ctx, of_linear, upstream)?[0].take().expect("it was asked for"));
            let ([first, second], hidden) = match needs {
                [_, _, false] => (backward(ctx, of_glu, &grad_hidden()?)?, None),
                [false, false, _] => ([None, None], Some(of_glu.output(ctx)?)),
                _ => backward_with_output(ctx, of_glu, &grad_hidden()?)
                    .map(|(grads, hidden)| (grads, Some(hidden)))?,
            };
            let grad_weight = |hidden| {
                let (upstream, hidden) =
                    (as_matrix(ctx, upstream, 1)?.transpose(0, 1)?, as_matrix(ctx, &hidden, 1)?);
                matmul::forward(ctx, &upstream, &hidden, plain, [false; 2]).map(|(grad, _)| grad)
            };
            Ok([first, second, hidden.map(grad_weight).transpose()?])
        },
    )
}
