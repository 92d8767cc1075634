use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{GRAD_ADD, LOOKUP};

static SOURCE: Source = Source(&[("embed.cu", include_str!("embed.cu"))]);

const THREADS: usize = 128;

/// The keys that one block sorts.
const FIRST_RUN: usize = 1024;

fn program([table, rows, index]: [DType; 3], pack: usize) -> Program {
    let types = Program::new(&SOURCE).dtype("T", table).dtype("G", rows).dtype("Index", index);
    types.number("PACK", pack).number("THREADS", THREADS).number("FIRST_RUN", FIRST_RUN)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    vec![program([dtype, dtype, DType::I32], 1), program([DType::F32, dtype, DType::I64], 4)]
}

/// The program, a thread for each pack of `rows`, and device code's `Extent`.
fn plan(table: &Tensor, ids: &Tensor, rows: &Tensor) -> (Program, Grid, [usize; 3]) {
    let pack = pack_len(table.dtype(), table.shape()[1]);
    let grid = Grid::new((rows.numel() / pack).div_ceil(THREADS), THREADS);
    (
        program([table.dtype(), rows.dtype(), ids.dtype()], pack),
        grid,
        [ids.numel(), table.shape()[1] / pack, table.shape()[0]],
    )
}

pub fn lookup(stream: &Arc<Stream>, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let (program, grid, extent) = plan(table, ids, out);
    let (table, ids, out) = (table.rows_arg(stream)?, ids.address(stream)?, out.rows_arg_mut(stream)?);
    // SAFETY: rows are dense and aligned to a pack, and the kernel checks each id before using it.
    unsafe {
        stream.launch(&program, c"lookup", grid, &[&extent, &table, &ids, &out, &stream.fault_site(LOOKUP)])
    }
}

pub fn grad_add(
    ctx: &Context,
    stream: &Arc<Stream>,
    main_grad: &Tensor,
    ids: &Tensor,
    out_grad: &Tensor,
) -> Result<()> {
    let ((program, grid, extent), tokens) = (plan(main_grad, ids, out_grad), ids.numel());
    let buffers = ctx.empty(&[2, tokens], DType::I64)?;
    let mut keys = buffers.address_mut(stream)?;
    let (mut spare, fault) = (keys + 8 * tokens as u64, stream.fault_site(GRAD_ADD));
    let (table, ids, rows) =
        (main_grad.rows_arg_mut(stream)?, ids.address(stream)?, out_grad.rows_arg(stream)?);
    // SAFETY: both key buffers hold a key for each token. The first kernel checks the ids, and the last
    // does nothing if one was bad.
    unsafe {
        stream.launch(
            &program,
            c"sort_first_runs",
            Grid::new(tokens.div_ceil(FIRST_RUN), FIRST_RUN),
            &[&extent, &ids, &keys, &fault],
        )?;
        for run in std::iter::successors(Some(FIRST_RUN), |run| Some(run * 2)).take_while(|&run| run < tokens)
        {
            stream.launch(
                &program,
                c"merge_runs",
                Grid::new(tokens.div_ceil(THREADS), THREADS),
                &[&keys, &spare, &tokens, &run],
            )?;
            (keys, spare) = (spare, keys);
        }
        stream.launch(&program, c"add_rows", grid, &[&extent, &keys, &rows, &table, &fault])
    }
}
