use std::{ffi::CStr, sync::Arc};

use backfuse_cuda::{Grid, Program, Source, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor};

use super::{Dispatch, Pass};

static SOURCE: Source = Source(&[("dispatch.cu", include_str!("dispatch.cu"))]);

const THREADS: usize = 256;

pub fn program([rows, weights]: [DType; 2], pack: usize) -> Program {
    Program::new(&SOURCE).dtype("T", rows).dtype("W", weights).number("PACK", pack).number("THREADS", THREADS)
}

fn grid(threads: usize) -> Grid {
    Grid::early(threads.div_ceil(THREADS), THREADS)
}

pub(super) fn index(stream: &Arc<Stream>, dispatch: &Dispatch) -> Result<()> {
    let (keys, count, experts) =
        (dispatch.keys.address(stream)?, dispatch.keys.numel(), dispatch.offsets.numel());
    let [offsets, row_experts, rows] =
        [&dispatch.offsets, &dispatch.experts, &dispatch.rows].map(|out| out.address_mut(stream));
    let args: &[&dyn backfuse_cuda::Arg] = &[&keys, &count, &experts, &offsets?, &row_experts?, &rows?];
    // SAFETY: the keys hold each slot once, with ids up to `experts`.
    unsafe { stream.launch(&program([DType::F32; 2], 1), c"index_rows", grid(count + 1), args) }
}

pub(super) fn spread(stream: &Arc<Stream>, pass: &Pass<'_>) -> Result<()> {
    launch(stream, pass, c"spread", |slots, _| 32 * slots)
}

pub(super) fn combine(stream: &Arc<Stream>, pass: &Pass<'_>) -> Result<()> {
    launch(stream, pass, c"combine", |slots, packs| slots / pass.dispatch.top_k() * packs)
}

/// `threads` gives the grid's size from the slots and the packs of a row.
fn launch(
    stream: &Arc<Stream>,
    pass: &Pass<'_>,
    entry: &'static CStr,
    threads: impl Fn(usize, usize) -> usize,
) -> Result<()> {
    let Pass { dispatch, weights, from, to, dots } = pass;
    let (pack, slots) = (pack_len(from.dtype(), from.shape()[1]), dispatch.rows.numel());
    let (others, dots) = dots.as_ref().map(|[others, dots]| (others, dots)).unzip();
    let vectors = [
        dispatch.rows.address(stream)?,
        Tensor::optional_address(weights.as_ref(), stream)?,
        Tensor::optional_address_mut(dots, stream)?,
    ];
    let matrices = [
        from.rows_arg(stream)?,
        Tensor::optional_rows_arg_mut(to.as_ref(), stream)?,
        Tensor::optional_rows_arg(others, stream)?,
    ];
    let (packs, dtypes) = (from.shape()[1] / pack, [from.dtype(), weights.as_ref().unwrap_or(from).dtype()]);
    let arg = ((vectors, matrices), [slots, dispatch.top_k(), packs]);
    // SAFETY: rows are dense and aligned to a pack, and `dispatch.rows` holds each sorted row once.
    unsafe { stream.launch(&program(dtypes, pack), entry, grid(threads(slots, packs)), &[&arg]) }
}
