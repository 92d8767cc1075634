//! SwiGLU: `silu(gate) * up`. Backward recomputes the activation from the saved inputs.

mod cpu;
mod cuda;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;

use backfuse_elementwise::as_matrix;
use backfuse_tensor::{Backend, Context, Result, SavedTensor, Tensor};

const OP: &str = "swiglu";

/// What [`backward`] needs.
pub struct Saved {
    gate: SavedTensor,
    up: SavedTensor,
    needs: [bool; 2],
}

/// What [`backward_packed`] needs.
pub struct SavedPacked(SavedTensor);

/// `silu(gate) * up`, where the activation is rounded before the product, as in transformers.
/// `needs` says which gradients are wanted.
pub fn forward(ctx: &Context, gate: &Tensor, up: &Tensor, needs: [bool; 2]) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(OP, gate);
    check.float("gate", gate)?;
    check.like("up", up, gate)?;
    Ok((activate(ctx, [gate, up], true)?, Saved { gate: gate.save(), up: up.save(), needs }))
}

/// As [`forward`] for `[.., 2 * width]` with the gate first, rounded only once, as in Megatron.
pub fn forward_packed(ctx: &Context, packed: &Tensor) -> Result<(Tensor, SavedPacked)> {
    let check = ctx.begin(OP, packed);
    check.float("packed", packed)?;
    check.require(
        check.last_axis("packed", packed)?.1.is_multiple_of(2),
        "packed",
        packed,
        "an even width",
    )?;
    Ok((activate(ctx, halves(packed)?.each_ref(), false)?, SavedPacked(packed.save())))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.gate.check(OP).and(self.up.check(OP))
    }
}

impl SavedPacked {
    /// Fails if [`backward_packed`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.0.check(OP)
    }
}

/// The gradients of `gate` and `up` that [`forward`] was told are wanted.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<[Option<Tensor>; 2]> {
    let (gate, up) = (saved.gate.get(ctx, OP)?, saved.up.get(ctx, OP)?);
    let grads = [ctx.empty_like_if(saved.needs[0], &gate)?, ctx.empty_like_if(saved.needs[1], &up)?];
    differentiate(ctx, [&gate, &up], upstream, Grads::Separate(grads.clone()))?;
    Ok(grads)
}

/// The gradient of the packed input.
pub fn backward_packed(ctx: &Context, saved: &SavedPacked, upstream: &Tensor) -> Result<Tensor> {
    let packed = saved.0.get(ctx, OP)?;
    let grad = ctx.empty_like(&packed)?;
    differentiate(ctx, halves(&packed)?.each_ref(), upstream, Grads::Packed(grad.clone()))?;
    Ok(grad)
}

/// Where the gradients go.
enum Grads {
    Separate([Option<Tensor>; 2]),
    Packed(Tensor),
}

fn halves(packed: &Tensor) -> Result<[Tensor; 2]> {
    let axis = packed.rank() - 1;
    let width = packed.shape()[axis] / 2;
    Ok([packed.narrow(axis, 0, width)?, packed.narrow(axis, width, width)?])
}

fn activate(ctx: &Context, [gate, up]: [&Tensor; 2], rounds_activation: bool) -> Result<Tensor> {
    let (out, pack) = (ctx.empty_like(gate)?, ctx.pack_len(gate));
    let [gate, up, rows] =
        [as_matrix(ctx, gate, pack)?, as_matrix(ctx, up, pack)?, as_matrix(ctx, &out, pack)?];
    match ctx.backend() {
        _ if out.numel() == 0 => {}
        Backend::Cpu => cpu::forward(&gate, &up, &rows, rounds_activation)?,
        Backend::Cuda(stream) => cuda::forward(stream, &gate, &up, &rows, rounds_activation)?,
    }
    Ok(out)
}

fn differentiate(ctx: &Context, [gate, up]: [&Tensor; 2], upstream: &Tensor, grads: Grads) -> Result<()> {
    let check = ctx.begin("swiglu_backward", upstream);
    check.like("upstream", upstream, gate)?;
    let matrix = |tensor: &Tensor| as_matrix(ctx, tensor, ctx.pack_len(gate));
    let inputs = [matrix(gate)?, matrix(up)?, matrix(upstream)?];
    let grads = match grads {
        Grads::Separate([gate, up]) => {
            Grads::Separate([gate.as_ref().map(matrix).transpose()?, up.as_ref().map(matrix).transpose()?])
        }
        Grads::Packed(both) => Grads::Packed(matrix(&both)?),
    };
    match ctx.backend() {
        _ if gate.numel() == 0 => Ok(()),
        Backend::Cpu => cpu::backward(&inputs, &grads),
        Backend::Cuda(stream) => cuda::backward(stream, &inputs, grads),
    }
}
