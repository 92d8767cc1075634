use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{DType, Result, Tensor};

use super::{PART, Pass};

static SOURCE: Source = Source(&[("l1.cu", include_str!("l1.cu"))]);

const THREADS: usize = 512;

pub fn program(dtype: DType) -> Program {
    Program::new(&SOURCE).dtype("T", dtype).number("THREADS", THREADS).number("PART", PART)
}

pub(super) fn run(stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let (Pass { inputs: [input, target], upstream, outputs, sums, divisor }, count) =
        (pass, pass.inputs[0].numel());
    let addresses = [
        input.address(stream)?,
        target.address(stream)?,
        Tensor::optional_address(upstream.as_ref(), stream)?,
        Tensor::optional_address_mut(outputs[0].as_ref(), stream)?,
        Tensor::optional_address_mut(outputs[1].as_ref(), stream)?,
        Tensor::optional_address_mut(sums.as_ref(), stream)?,
    ];
    let has_one_upstream = upstream.as_ref().is_some_and(|upstream| upstream.numel() == 1);
    let (arg, grid) =
        ((addresses, ((count, has_one_upstream), *divisor)), Grid::early(count.div_ceil(PART), THREADS));
    // SAFETY: every tensor is dense and aligned to 16 bytes, with the length that `Pass` gives it.
    unsafe { stream.launch(&program(input.dtype()), c"l1_loss", grid, &[&arg]) }
}
