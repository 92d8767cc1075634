use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{DType, Result, Tensor};

static SOURCE: Source = Source(&[("tokens.cu", include_str!("tokens.cu"))]);

const THREADS: usize = 1024;

pub fn program(index: DType) -> Program {
    Program::new(&SOURCE).dtype("Index", index).number("THREADS", THREADS)
}

pub fn tally(
    stream: &Arc<Stream>,
    targets: &Tensor,
    classes: usize,
    ignore_index: i64,
    weight: Option<&Tensor>,
    sums: &Tensor,
) -> Result<()> {
    let (from, weights) =
        ((targets.address(stream)?, targets.numel()), Tensor::optional_address(weight, stream)?);
    let (program, sums) = (program(targets.dtype()), sums.address_mut(stream)?);
    // SAFETY: the tensors are contiguous, and the kernel checks each target before it looks up a weight.
    unsafe {
        stream.launch(
            &program,
            c"tally",
            Grid::new(1, THREADS),
            &[&from, &ignore_index, &classes, &weights, &sums],
        )
    }
}

pub fn kept_first(
    stream: &Arc<Stream>,
    targets: &Tensor,
    ignore_index: i64,
    most_kept: usize,
    order: &Tensor,
) -> Result<()> {
    let (from, to) = ((targets.address(stream)?, targets.numel()), order.address_mut(stream)?);
    let (program, fault) = (program(targets.dtype()), stream.fault_site(super::TOO_MANY_KEPT));
    // SAFETY: both tensors are contiguous, with an element for each token.
    unsafe {
        stream.launch(
            &program,
            c"kept_first",
            Grid::new(1, THREADS),
            &[&from, &ignore_index, &most_kept, &to, &fault],
        )
    }
}
