use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{GRAD_ADD, LOOKUP};

static SOURCE: Source = Source(&[("embed.cu", include_str!("embed.cu"))]);

const THREADS: usize = 128;

/// Of a row, for each thread that adds a short run of tokens: as many as leave it 32 sums.
fn packs_a_thread(pack: usize) -> usize {
    (32 / pack).min(8)
}

fn program([table, rows, index]: [DType; 3], pack: usize) -> Program {
    let types = Program::new(&SOURCE).dtype("T", table).dtype("G", rows).dtype("Index", index);
    types.number("PACK", pack).number("PACKS", packs_a_thread(pack)).number("THREADS", THREADS)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    vec![program([dtype, dtype, DType::I16], 1), program([DType::F32, dtype, DType::I64], 4)]
}

/// The program, and device code's `Extent`.
fn plan(table: &Tensor, ids: &Tensor, rows: &Tensor) -> (Program, [usize; 5]) {
    let (pack, tokens) = (pack_len(table.dtype(), table.shape()[1]), ids.numel());
    let packs = table.shape()[1] / pack;
    // Balances looking for long runs against waiting for the longest short one.
    let long_run = ((tokens * packs).isqrt() / 128).next_power_of_two().max(8);
    // However the ids fall, no thread then adds more than a few times the root of the tokens' number.
    let chunk = (tokens.isqrt() / 4).next_power_of_two().max(long_run);
    (
        program([table.dtype(), rows.dtype(), ids.dtype()], pack),
        [tokens, packs, table.shape()[0], chunk, long_run],
    )
}

fn grid(threads: usize) -> Grid {
    Grid::early(threads.div_ceil(THREADS), THREADS)
}

pub fn lookup(stream: &Arc<Stream>, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let ((program, extent), fault) = (plan(table, ids, out), stream.fault_site(LOOKUP));
    let (table, ids, out) = (table.rows_arg(stream)?, ids.address(stream)?, out.rows_arg_mut(stream)?);
    // SAFETY: rows are dense and aligned to a pack, and the kernel checks each id before using it.
    unsafe {
        stream.launch(
            &program,
            c"lookup",
            grid(extent[0] * extent[1]),
            &[&extent, &table, &ids, &out, &fault],
        )
    }
}

pub fn grad_add(
    ctx: &Context,
    stream: &Arc<Stream>,
    main_grad: &Tensor,
    keys: &Tensor,
    out_grad: &Tensor,
) -> Result<()> {
    let (program, extent @ [tokens, packs, _, chunk, long_run]) = plan(main_grad, keys, out_grad);
    let partial = ctx.empty(&[tokens / chunk, main_grad.shape()[1]], DType::F32)?;
    let matrices =
        [out_grad.rows_arg(stream)?, partial.rows_arg_mut(stream)?, main_grad.rows_arg_mut(stream)?];
    let addition = ((extent, (keys.address(stream)?, tokens)), (matrices, stream.fault_site(GRAD_ADD)));
    let short_threads = packs.div_ceil(packs_a_thread(pack_len(main_grad.dtype(), main_grad.shape()[1])));
    let [long, short] =
        [tokens.div_ceil(long_run) * packs, tokens * short_threads].map(|threads| grid(threads).blocks);
    // SAFETY: rows are dense and aligned to a pack. A key's token is one of these, and its id is a row or is skipped.
    unsafe {
        stream.launch(&program, c"sum_chunks", grid(tokens / chunk * packs), &[&addition])?;
        stream.launch(&program, c"add_rows", Grid::early(long + short, THREADS), &[&addition, &long])
    }
}
