use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{DType, Result, Tensor};

use super::Pass;

static SOURCE: Source = Source(&[("route.cu", include_str!("route.cu"))]);

const THREADS: usize = 256;

pub fn program(dtype: DType, experts: usize) -> Program {
    Program::new(&SOURCE)
        .dtype("T", dtype)
        .number("THREADS", THREADS)
        .number("PER_LANE", experts.div_ceil(32))
}

pub(super) fn run(stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let (tokens, count) = (pass.logits.shape()[0], pass.logits.shape()[1]);
    let inputs = [pass.logits.rows_arg(stream)?, Tensor::optional_rows_arg(pass.upstream.as_ref(), stream)?];
    let experts =
        if pass.upstream.is_some() { pass.experts.address(stream) } else { pass.experts.address_mut(stream) };
    let outputs = [pass.out.address_mut(stream)?, experts?];
    let arg = ((inputs, outputs), ([tokens, count, pass.options.top_k], pass.options.renormalise));
    let grid = Grid::early(tokens.div_ceil(THREADS / 32), THREADS);
    // SAFETY: each tensor has a dense row for each token, and the outputs have no gaps.
    unsafe { stream.launch(&program(pass.logits.dtype(), count), c"route", grid, &[&arg]) }
}
