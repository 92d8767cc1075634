use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{DType, Result, Tensor};

static SOURCE: Source = Source(&[("random.cu", include_str!("random.cu"))]);

const THREADS: usize = 256;

pub fn program(dtype: DType) -> Program {
    Program::new(&SOURCE).dtype("T", dtype).number("THREADS", THREADS)
}

pub(super) fn run(stream: &Arc<Stream>, out: &Tensor, std: f32, key: u64) -> Result<()> {
    let grid = Grid::new(out.numel().div_ceil(2 * THREADS), THREADS);
    // SAFETY: `out` is contiguous.
    unsafe {
        stream.launch(
            &program(out.dtype()),
            c"randn",
            grid,
            &[&out.address_mut(stream)?, &out.numel(), &std, &key],
        )
    }
}
