use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor, Walk};

use super::{Formula, Map, When};

static SOURCE: Source = Source(&[("map.cu", include_str!("map.cu"))]);

const THREADS: usize = 256;

/// A write that is usually skipped gets few blocks, so that skipping is quick.
const SKIPPABLE_BLOCKS_PER_PROCESSOR: usize = 8;

fn program(formula: Formula, [out, a, b]: [DType; 3], pack: usize, rank: usize) -> Program {
    let types = Program::new(&SOURCE).dtype("Out", out).dtype("A", a).dtype("B", b);
    types
        .number("FORMULA", formula as usize)
        .number("PACK", pack)
        .number("RANK", rank)
        .number("THREADS", THREADS)
}

pub fn programs(dtype: DType) -> Vec<Program> {
    use Formula::*;
    let formulas = [Constant, Copy, Scale, Log, LogSigmoid, Add, Minimum, TanhBackward];
    let mixed = formulas.map(|formula| program(formula, [dtype, DType::F32, dtype], pack_len(dtype, 0), 2));
    [&mixed[..], &[dtype, DType::I16, DType::I32, DType::I64].map(|dtype| program(Copy, [dtype; 3], 1, 8))]
        .concat()
}

pub(super) fn run(stream: &Arc<Stream>, map: &Map<'_>, out: &Tensor, walk: &Walk<3>) -> Result<()> {
    let tensors = [out, map.operands[0].unwrap_or(out), map.operands[1].unwrap_or(out)];
    let addresses =
        [tensors[0].address_mut(stream)?, tensors[1].address(stream)?, tensors[2].address(stream)?];
    let (dtypes, (run, steps), outer) = (tensors.map(Tensor::dtype), walk.axes()[0], &walk.axes()[1..]);

    // Packs serve when every run is dense and aligned, or one repeated number. They may end a run short.
    let widest = pack_len(dtypes[0], 0);
    let allows_packs = |i: usize| {
        let aligned = (addresses[i] as usize / dtypes[i].size()).is_multiple_of(widest);
        steps[i] == 0
            || steps[i] == 1 && aligned && outer.iter().all(|(_, strides)| strides[i].is_multiple_of(widest))
    };
    let pack = if dtypes[0].is_float() && (0..3).all(allows_packs) { widest } else { 1 };
    let packs = walk.count() / run * run.div_ceil(pack);

    let most_blocks = match map.when {
        When::IfFaulted => stream.gpu().specs().processors,
        When::UnlessOne => stream.gpu().specs().processors * SKIPPABLE_BLOCKS_PER_PROCESSOR,
        _ => usize::MAX,
    };
    let blocks = packs.div_ceil(THREADS).min(most_blocks);
    let axes: [_; 8] = std::array::from_fn(|axis| walk.axes().get(axis).copied().unwrap_or_default());
    let program = program(map.formula, dtypes, pack, walk.axes().len());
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
                &packs,
                &map.constants[0],
                &map.constants[1],
                &(map.when as usize),
                &fault,
            ],
        )
    }
}
