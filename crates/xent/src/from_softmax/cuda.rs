use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{DType, Result, Tensor};

static SOURCE: Source = Source(&[("correct.cu", include_str!("correct.cu"))]);

pub fn program([softmax, gradient, index]: [DType; 3]) -> Program {
    Program::new(&SOURCE).dtype("P", softmax).dtype("T", gradient).dtype("Index", index)
}

pub fn correct(
    stream: &Arc<Stream>,
    [softmax, target, upstream]: [&Tensor; 3],
    ignore_index: i64,
    gradient: &Tensor,
) -> Result<()> {
    let (program, grid) =
        (program([softmax, gradient, target].map(Tensor::dtype)), Grid::new(target.numel(), 256));
    let (rows, classes, out) =
        (softmax.rows_arg(stream)?, softmax.shape()[1], gradient.rows_arg_mut(stream)?);
    let (target, upstream, fault) =
        (target.address(stream)?, upstream.address(stream)?, stream.fault_site(super::OP));
    // SAFETY: the sizes are the tensors' own, and the kernel checks each target before using it.
    unsafe {
        stream.launch(
            &program,
            c"correct",
            grid,
            &[&rows, &target, &upstream, &classes, &ignore_index, &out, &fault],
        )
    }
}
