//! Gated activations: SwiGLU, GeGLU and their scaled and clamped forms. Backward recomputes the activation from
//! the saved inputs.
//!
//! ```
//! use backfuse_swiglu::{Input, Options, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let gate = Tensor::from_slice(&[1.0f32], &[1], Cpu)?;
//! let up = Tensor::from_slice(&[2.0f32], &[1], Cpu)?;
//! let (out, saved) = forward(&ctx, Input::Separate(&gate, &up), Options::SWIGLU, [false, true])?;
//! // silu(1) is 0.73106.
//! assert!((out.item()? - 0.73106 * 2.0).abs() < 1e-4);
//!
//! let upstream = Tensor::from_slice(&[3.0f32], &[1], Cpu)?;
//! let [_, grad_up] = backward(&ctx, &saved, &upstream)?;
//! assert!((grad_up.unwrap().item()? - 0.73106 * 3.0).abs() < 1e-4);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod cpu;
mod cuda;
pub mod linear;
pub mod mlp;
mod options;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;
pub use options::{Activation, Options};

use backfuse_aclnn::Queue;
use backfuse_elementwise::as_matrix;
use backfuse_tensor::{Backend, Context, Dims, Result, SavedTensor, Tensor, dims};

const OP: &str = "swiglu";

/// Where the gate and `up` are.
#[derive(Clone, Copy, Debug)]
pub enum Input<T> {
    /// In two tensors of one shape. Each step is rounded, as in transformers.
    Separate(T, T),
    /// In the halves of the last axis, gate first. Only the result is rounded, as in Megatron.
    Packed(T),
    /// At the even and the odd places of the last axis. Only the result is rounded.
    Interleaved(T),
}

impl<T> Input<T> {
    /// The same arrangement of other things.
    pub fn with<U>(&self, [first, second]: [U; 2]) -> Input<U> {
        match self {
            Input::Separate(..) => Input::Separate(first, second),
            Input::Packed(_) => Input::Packed(first),
            Input::Interleaved(_) => Input::Interleaved(first),
        }
    }

    /// The first tensor, and the second if there is one.
    pub fn parts(&self) -> (&T, Option<&T>) {
        match self {
            Input::Separate(gate, up) => (gate, Some(up)),
            Input::Packed(both) | Input::Interleaved(both) => (both, None),
        }
    }

    fn as_ref(&self) -> Input<&T> {
        let (first, second) = self.parts();
        self.with([first, second.unwrap_or(first)])
    }

    fn try_map<U>(&self, convert: impl Fn(&T) -> Result<U>) -> Result<Input<U>> {
        Ok(match self {
            Input::Separate(gate, up) => Input::Separate(convert(gate)?, convert(up)?),
            Input::Packed(both) => Input::Packed(convert(both)?),
            Input::Interleaved(both) => Input::Interleaved(convert(both)?),
        })
    }
}

/// What [`backward`] needs.
pub struct Saved {
    input: Input<SavedTensor>,
    options: Options,
    needs: [bool; 2],
}

/// `activation(gate) * up`. `needs` says which of the input's tensors want a gradient.
pub fn forward(
    ctx: &Context,
    input: Input<&Tensor>,
    options: Options,
    needs: [bool; 2],
) -> Result<(Tensor, Saved)> {
    let (&first, second) = input.parts();
    let check = ctx.begin(OP, first);
    if let Some(up) = second {
        check.float("gate", first)?;
        check.like("up", up, first)?;
    } else {
        check.float("packed", first)?;
        check.require(
            check.last_axis("packed", first)?.1.is_multiple_of(2),
            "packed",
            first,
            "an even width",
        )?;
    }
    options.check(&check)?;
    let (_, out) = run(ctx, input, options, None, [false, false, true])?;
    Ok((out.expect("it was asked for"), Saved::new(input, options, needs)?))
}

impl Saved {
    fn new(input: Input<&Tensor>, options: Options, needs: [bool; 2]) -> Result<Saved> {
        let needs = [needs[0], needs[1] && input.parts().1.is_some()];
        Ok(Saved { input: input.try_map(|part| Ok(part.save()))?, options, needs })
    }

    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.input.try_map(|part| part.check(OP)).map(drop)
    }

    /// Forward's result again.
    fn output(&self, ctx: &Context) -> Result<Tensor> {
        let input = self.input.try_map(|part| part.get(ctx, OP))?;
        forward(ctx, input.as_ref(), self.options, [false; 2]).map(|(out, _)| out)
    }
}

/// The gradients of the input's tensors that [`forward`] was told are wanted.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    differentiate(ctx, saved, upstream, false).map(|(grads, _)| grads)
}

/// As [`backward`], and in the same pass forward's result again, bit for bit. The next layer then need not save it.
pub fn backward_with_output(
    ctx: &Context,
    saved: &Saved,
    upstream: &Tensor,
) -> Result<([Option<Tensor>; 2], Tensor)> {
    differentiate(ctx, saved, upstream, true).map(|(grads, out)| (grads, out.expect("it was asked for")))
}

/// The gradients, and forward's result.
type Results = ([Option<Tensor>; 2], Option<Tensor>);

fn differentiate(ctx: &Context, saved: &Saved, upstream: &Tensor, with_output: bool) -> Result<Results> {
    let (check, input) =
        (ctx.begin("swiglu_backward", upstream), saved.input.try_map(|part| part.get(ctx, OP))?);
    let (input, first) = (input.as_ref(), input.parts().0);
    check.shape("upstream", upstream, &output_shape(input))?;
    check.dtype("upstream", upstream, first.dtype())?;
    run(ctx, input, saved.options, Some(upstream), [saved.needs[0], saved.needs[1], with_output])
}

fn output_shape(input: Input<&Tensor>) -> Dims {
    let (first, second) = input.parts();
    let mut shape = dims(first.shape());
    if second.is_none() {
        shape[first.rank() - 1] /= 2;
    }
    shape
}

/// One launch, forward or backward. Every tensor is a matrix with dense rows, aligned to `pack`.
struct Pass {
    input: Input<Tensor>,
    upstream: Option<Tensor>,
    /// The gradients of the input's tensors, and the result.
    outputs: [Option<Tensor>; 3],
    /// Of the result.
    shape: [usize; 2],
    options: Options,
}

fn run(
    ctx: &Context,
    input: Input<&Tensor>,
    options: Options,
    upstream: Option<&Tensor>,
    wanted: [bool; 3],
) -> Result<Results> {
    let (first, shape) = (*input.parts().0, output_shape(input));
    let grads = [ctx.empty_like_if(wanted[0], first)?, ctx.empty_like_if(wanted[1], first)?];
    let out = wanted[2].then(|| ctx.empty(&shape, first.dtype())).transpose()?;
    if first.numel() == 0 {
        return Ok((grads, out));
    }
    let subject = upstream.or(out.as_ref()).expect("forward has a result");
    let matrix = |tensor: &Tensor, like: &Tensor| as_matrix(ctx, tensor, ctx.pack_len(like));
    let optional = |tensor: Option<&Tensor>| tensor.map(|tensor| matrix(tensor, subject)).transpose();
    let (width, pack_like) = (
        shape.last().map_or(1, |&width| width),
        if matches!(input, Input::Interleaved(_)) { first } else { subject },
    );
    let pass = Pass {
        input: input.try_map(|part| matrix(part, pack_like))?,
        upstream: optional(upstream)?,
        outputs: [optional(grads[0].as_ref())?, optional(grads[1].as_ref())?, optional(out.as_ref())?],
        shape: [subject.numel() / width, width],
        options,
    };
    match ctx.backend() {
        Backend::Cpu => cpu::run(&pass)?,
        Backend::Cuda(stream) => cuda::run(stream, &pass)?,
        Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), &pass)?,
    }
    Ok((grads, out))
}
