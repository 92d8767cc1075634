use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, knob, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{GRAD_ADD, LOOKUP};

static SOURCE: Source = Source(&[("embed.cu", include_str!("embed.cu"))]);

#[allow(non_snake_case)]
fn THREADS() -> usize {
    knob("NT", 128)
}

/// Of a row, for each thread that adds into the main gradient.
#[allow(non_snake_case)]
fn PACKS() -> usize {
    knob("EPACKS", 8)
}

fn program([table, rows, index]: [DType; 3], pack: usize) -> Program {
    let types = Program::new(&SOURCE).dtype("T", table).dtype("G", rows).dtype("Index", index);
    types
        .number("PACK", pack)
        .number("PACKS", PACKS())
        .number("THREADS", THREADS())
        .number("ROWS_AT_ONCE", knob("ONCE", 2))
        .number("MIN_BLOCKS", knob("MINB", 4))
        .number("LONG_RUN", knob("LONG", 64))
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    vec![program([dtype, dtype, DType::I16], 1), program([DType::F32, dtype, DType::I64], 4)]
}

/// The program, and device code's `Extent`.
fn plan(table: &Tensor, ids: &Tensor, rows: &Tensor) -> (Program, [usize; 4]) {
    let (pack, tokens) = (pack_len(table.dtype(), table.shape()[1]), ids.numel());
    // However the ids fall, no thread then adds more than a few times the root of the tokens' number.
    let chunk = (tokens.isqrt() / knob("CHUNK", 4)).next_power_of_two().max(64);
    (
        program([table.dtype(), rows.dtype(), ids.dtype()], pack),
        [tokens, table.shape()[1] / pack, table.shape()[0], chunk],
    )
}

fn grid(threads: usize) -> Grid {
    Grid::early(threads.div_ceil(THREADS()), THREADS())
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
    let (program, extent @ [tokens, packs, _, chunk]) = plan(main_grad, keys, out_grad);
    let partial = ctx.empty(&[tokens / chunk, main_grad.shape()[1]], DType::F32)?;
    let (keys, rows, fault) =
        ((keys.address(stream)?, tokens), out_grad.rows_arg(stream)?, stream.fault_site(GRAD_ADD));
    let (sums, table) = (partial.rows_arg_mut(stream)?, main_grad.rows_arg_mut(stream)?);
    let [long_blocks, short_blocks] =
        [tokens.div_ceil(knob("LONG", 64)) * packs, tokens * packs.div_ceil(PACKS())]
            .map(|threads| grid(threads).blocks);
    let addition = ((extent, keys), ([rows, sums, table], fault));
    // SAFETY: rows are dense and aligned to a pack. A key's token is one of these, and its id is a row or is skipped.
    unsafe {
        stream.launch(
            &program,
            c"sum_chunks",
            grid(tokens / chunk * packs),
            &[&extent, &keys, &rows, &sums],
        )?;
        stream.launch(
            &program,
            c"add_rows",
            Grid::early(long_blocks + short_blocks, THREADS()),
            &[&addition, &long_blocks],
        )
    }
}
