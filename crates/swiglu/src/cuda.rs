use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor};

use crate::{Grads, halves};

static SOURCE: Source = Source(&[("swiglu.cu", include_str!("swiglu.cu"))]);

const THREADS: usize = 256;

fn program(dtype: DType, pack: usize) -> Program {
    Program::new(&SOURCE).dtype("T", dtype).number("PACK", pack).number("THREADS", THREADS)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    [1, 2, 8].map(|width| program(dtype, pack_len(dtype, width))).into()
}

/// The program, a thread for each pack, and device code's `Extent`.
fn plan(gate: &Tensor) -> (Program, Grid, [usize; 2]) {
    let pack = pack_len(gate.dtype(), gate.shape()[1]);
    let packs = gate.numel() / pack;
    (
        program(gate.dtype(), pack),
        Grid::new(packs.div_ceil(THREADS), THREADS),
        [packs, gate.shape()[1] / pack],
    )
}

pub fn forward(
    stream: &Arc<Stream>,
    gate: &Tensor,
    up: &Tensor,
    out: &Tensor,
    rounds_activation: bool,
) -> Result<()> {
    let (program, grid, extent) = plan(gate);
    let (gate, up, out) = (gate.rows_arg(stream)?, up.rows_arg(stream)?, out.rows_arg_mut(stream)?);
    // SAFETY: all matrices have one shape, with dense rows aligned to a pack.
    unsafe { stream.launch(&program, c"swiglu", grid, &[&extent, &gate, &up, &out, &rounds_activation]) }
}

pub fn backward(stream: &Arc<Stream>, inputs: &[Tensor; 3], grads: Grads) -> Result<()> {
    let (program, grid, extent) = plan(&inputs[0]);
    let grads = match grads {
        Grads::Separate(grads) => grads,
        Grads::Packed(both) => halves(&both)?.map(Some),
    };
    let [gate, up, upstream] = inputs.each_ref().map(|input| input.rows_arg(stream));
    let [grad_gate, grad_up] =
        grads.each_ref().map(|grad| Tensor::optional_rows_arg_mut(grad.as_ref(), stream));
    // SAFETY: all matrices have one shape, with dense rows aligned to a pack.
    unsafe {
        stream.launch(
            &program,
            c"swiglu_backward",
            grid,
            &[&extent, &gate?, &up?, &upstream?, &grad_gate?, &grad_up?],
        )
    }
}
