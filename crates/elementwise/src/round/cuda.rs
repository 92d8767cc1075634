use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor};

static SOURCE: Source = Source(&[("round.cu", include_str!("round.cu"))]);

const THREADS: usize = 256;

/// For each thread.
const PACKS: usize = 4;

pub fn program(input: DType, out: DType) -> Program {
    Program::new(&SOURCE)
        .dtype("T", input)
        .dtype("Out", out)
        .number("THREADS", THREADS)
        .number("PACKS", PACKS)
}

pub(super) fn run(stream: &Arc<Stream>, input: &Tensor, out: &Tensor) -> Result<()> {
    let (program, count) = (program(input.dtype(), out.dtype()), input.numel());
    let grid = Grid::new(count.div_ceil(THREADS * PACKS * pack_len(out.dtype(), 0)), THREADS);
    let (from, to) = (input.address(stream)?, out.address_mut(stream)?);
    let fault = stream.explained_fault_site(super::OP, super::refusal);
    // SAFETY: both tensors are dense and aligned to 16 bytes, with `count` elements.
    unsafe { stream.launch(&program, c"round_to_integers", grid, &[&from, &to, &count, &fault]) }
}
