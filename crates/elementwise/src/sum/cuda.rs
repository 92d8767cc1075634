use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{DType, Result, Tensor};

use super::Pass;

static SOURCE: Source = Source(&[("sum.cu", include_str!("sum.cu"))]);

const THREADS: usize = 1024;

/// Runs up to this long are summed by one warp.
const LONGEST_FOR_A_WARP: usize = 2048;

fn program(input: DType, out: DType) -> Program {
    Program::new(&SOURCE).dtype("T", input).dtype("Out", out).number("THREADS", THREADS)
}

pub fn programs(dtype: DType) -> Vec<Program> {
    vec![program(dtype, DType::F32), program(DType::F32, dtype)]
}

/// A longer input takes more passes, with f32 sums between them.
pub(super) fn prepare(stream: &Stream, input: DType, out: DType) -> Result<()> {
    let passes = [[input, DType::F32], [DType::F32; 2], [DType::F32, out]];
    stream.gpu().prepare(&program(input, out), || passes.map(|[from, to]| program(from, to)).into())
}

pub(super) fn run(stream: &Arc<Stream>, pass: Pass, input: &Tensor, sums: &Tensor) -> Result<()> {
    let parts = pass.outer * pass.parts();
    let (entry, blocks) = match pass.inner {
        1 if pass.len <= LONGEST_FOR_A_WARP => (c"sum_short_runs", parts.div_ceil(THREADS / 32)),
        1 => (c"sum_long_runs", parts),
        _ => (c"sum_columns", parts * pass.inner.div_ceil(32)),
    };
    let (from, to) = (input.address(stream)?, sums.address_mut(stream)?);
    let pass = ([pass.outer, pass.len, pass.inner, pass.chunk, pass.parts()], (pass.square, pass.factor));
    // SAFETY: both tensors are contiguous, with the sizes that `pass` gives.
    unsafe {
        stream.launch(
            &program(input.dtype(), sums.dtype()),
            entry,
            Grid::early(blocks, THREADS),
            &[&from, &to, &pass],
        )
    }
}
