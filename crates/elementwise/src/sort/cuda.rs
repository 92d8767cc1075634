use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream};
use backfuse_tensor::{Context, DType, Result, Tensor};

static SOURCE: Source = Source(&[("sort.cu", include_str!("sort.cu"))]);

const THREADS: usize = 128;

/// The keys that one block sorts: a power of four.
const FIRST_RUN: usize = 1024;

pub fn program(index: DType) -> Program {
    (Program::new(&SOURCE).dtype("Index", index)).number("THREADS", THREADS).number("FIRST_RUN", FIRST_RUN)
}

pub(super) fn sort(
    ctx: &Context,
    stream: &Arc<Stream>,
    op: &'static str,
    ids: &Tensor,
    limit: usize,
    skipped: i64,
) -> Result<Tensor> {
    let (program, count) = (program(ids.dtype()), ids.numel());
    let (mut sorted, mut spare) = (ctx.empty(&[count], DType::I64)?, ctx.empty(&[count], DType::I64)?);
    let (ids, keys, fault) = (ids.address(stream)?, sorted.address_mut(stream)?, stream.fault_site(op));
    let grid = Grid::early(count.div_ceil(FIRST_RUN), FIRST_RUN);
    // SAFETY: the ids are contiguous, and there is room for a key for each.
    unsafe {
        stream.launch(&program, c"sort_first_runs", grid, &[&ids, &count, &limit, &skipped, &keys, &fault])
    }?;
    for run in std::iter::successors(Some(FIRST_RUN), |run| Some(run * 4)).take_while(|&run| run < count) {
        let (from, to) = (sorted.address(stream)?, spare.address_mut(stream)?);
        let grid = Grid::early(count.div_ceil(THREADS), THREADS);
        // SAFETY: both buffers hold `count` keys, which are distinct, so their places are too.
        unsafe { stream.launch(&program, c"merge_runs", grid, &[&from, &to, &count, &run]) }?;
        std::mem::swap(&mut sorted, &mut spare);
    }
    Ok(sorted)
}
