use std::sync::Arc;

use backfuse_cuda::{Arg, Grid, Program, Source, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor, Walk};

use super::{Formula, Map, When, transposes};

static SOURCE: Source = Source(&[("map.cu", include_str!("map.cu"))]);

const THREADS: usize = 256;

/// A write that is usually skipped gets few blocks, so that skipping is quick.
const SKIPPABLE_BLOCKS_PER_PROCESSOR: usize = 8;

/// The side of a tile, in a copy that transposes.
const TILE: usize = 64;

/// The elements of a run that one thread takes. Integers do not pass through floats.
fn pack(out: DType) -> usize {
    if out.is_float() { pack_len(out, 0) } else { 1 }
}

/// One for any strides, since those change with the number of tokens.
fn program(formula: Formula, [out, a, b]: [DType; 3]) -> Program {
    let types = Program::new(&SOURCE).dtype("Out", out).dtype("A", a).dtype("B", b);
    types
        .number("FORMULA", formula as usize)
        .number("PACK", pack(out))
        .number("TILE", TILE)
        .number("THREADS", THREADS)
}

pub fn programs(dtype: DType) -> Vec<Program> {
    use Formula::*;
    let formulas = [Constant, Copy, Scale, Log, LogSigmoid, Add, Minimum, TanhBackward];
    let mixed = formulas.map(|formula| program(formula, [dtype, DType::F32, dtype]));
    [&mixed[..], &[dtype, DType::I16, DType::I32, DType::I64].map(|dtype| program(Copy, [dtype; 3]))].concat()
}

/// Loads what `fill` runs, for an op that needs it only at some token counts.
pub fn prepare_fill(stream: &Stream, dtype: DType) -> Result<()> {
    stream.gpu().prepare(&program(Formula::Constant, [dtype; 3]), Vec::new)
}

/// Likewise for copies among `dtype` and f32, and for `mul_as` from f32 by an f32 factor.
pub fn prepare_rounding(stream: &Stream, dtype: DType) -> Result<()> {
    let copy = |out, input| program(Formula::Copy, [out, input, out]);
    let scaled = || program(Formula::Mul, [dtype, DType::F32, DType::F32]);
    stream.gpu().prepare(&copy(dtype, DType::F32), || {
        vec![scaled(), copy(dtype, dtype), copy(DType::F32, dtype), copy(DType::F32, DType::F32)]
    })
}

pub(super) fn run(stream: &Arc<Stream>, map: &Map<'_>, out: &Tensor, walk: &Walk<3>) -> Result<()> {
    let tensors = [out, map.operands[0].unwrap_or(out), map.operands[1].unwrap_or(out)];
    let addresses =
        [tensors[0].address_mut(stream)?, tensors[1].address(stream)?, tensors[2].address(stream)?];
    let program = program(map.formula, tensors.map(Tensor::dtype));
    let axes: [_; 8] = std::array::from_fn(|axis| walk.axes().get(axis).copied().unwrap_or_default());
    let ((run, steps), axes) = (axes[0], (axes, walk.axes().len()));
    if map.copies_bits(out) && transposes(walk) {
        let rows = walk.axes()[1].0;
        let tiles = walk.count() / (run * rows) * run.div_ceil(TILE) * rows.div_ceil(TILE);
        let args: &[&dyn Arg] = &[&addresses[0], &addresses[1], &axes];
        // SAFETY: the walk was made from these tensors' layouts.
        return unsafe { stream.launch(&program, c"transpose", Grid::early(tiles, THREADS), args) };
    }

    // Dense runs of `out` are cut where its packs are aligned, which may take one pack more.
    let pack = pack(out.dtype());
    let is_aligned = (addresses[0] as usize / out.dtype().size()).is_multiple_of(pack)
        && walk.axes()[1..].iter().all(|(_, strides)| strides[0].is_multiple_of(pack));
    let packs_per_run =
        if steps[0] == 1 && !is_aligned { (run + pack - 1).div_ceil(pack) } else { run.div_ceil(pack) };
    let packs = walk.count() / run * packs_per_run;
    let most_blocks = match map.when {
        When::IfFaulted => stream.gpu().specs().processors,
        When::UnlessOne => stream.gpu().specs().processors * SKIPPABLE_BLOCKS_PER_PROCESSOR,
        _ => usize::MAX,
    };
    let blocks = packs.div_ceil(THREADS).min(most_blocks);
    let ([out, a, b], fault) = (addresses, stream.fault_site("elementwise"));
    // SAFETY: the walk was made from these tensors' layouts.
    unsafe {
        stream.launch(
            &program,
            c"map",
            Grid::early(blocks, THREADS),
            &[
                &out,
                &a,
                &b,
                &axes,
                &[packs, packs_per_run],
                &map.constants[0],
                &map.constants[1],
                &(map.when as usize),
                &fault,
            ],
        )
    }
}
