use std::sync::Arc;

use backfuse_cuda::{Divisor, Program, Source, Specs, Stream, pack_len};
use backfuse_norm::parts::{BODY, Formula, Kind, Spread, scaling_arg};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{
    Pairing,
    plan::{Plan, Turn},
};

static SOURCE: Source = Source(&[BODY, ("rope.cu", include_str!("rope.cu"))]);

/// The most in a block.
const THREADS: usize = 256;

/// Device code knows a stage by its discriminant.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Rotate,
    NormForward,
    NormBackward,
}

/// What a kernel is compiled for.
#[derive(Clone, Copy)]
struct Variant {
    stage: Stage,
    formula: Formula,
    weight: DType,
    table: DType,
    pack: usize,
    size: usize,
    rotary: usize,
    pairing: Pairing,
}

impl Variant {
    fn program(&self) -> (Program, Spread) {
        let pack = self.pack;
        let units = (self.size / pack).div_ceil(2);
        let team =
            if self.stage == Stage::Rotate { units.min(THREADS) } else { units.next_power_of_two().min(32) };
        let packs = 2 * (self.size / pack).div_ceil(2 * team);
        // As many as fit without spilling registers.
        let min_blocks = match self.stage {
            _ if packs > 2 => 1,
            Stage::NormBackward => 2,
            Stage::NormForward => 6,
            Stage::Rotate => 1,
        };
        let spread = Spread { pack, packs, team, threads: THREADS / team * team, cluster: 1, min_blocks };
        let program = (spread.declare(Program::new(&SOURCE), &self.formula, self.weight, self.size))
            .dtype("Table", self.table)
            .number("STAGE", self.stage as usize)
            .number("ROTARY", self.rotary)
            .number("INTERLEAVED", self.pairing == Pairing::Interleaved);
        (program, spread)
    }
}

/// A rotation by itself reads nothing of a formula but its dtype.
fn any_formula(dtype: DType) -> Formula {
    Formula::new(Kind::Rms, Default::default(), dtype, None)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [
        (Stage::Rotate, dtype, 128, 128, Pairing::Half),
        (Stage::Rotate, DType::F32, 7, 6, Pairing::Interleaved),
        (Stage::NormForward, dtype, 128, 128, Pairing::Half),
        (Stage::NormBackward, dtype, 128, 128, Pairing::Half),
        (Stage::NormBackward, DType::F32, 1024, 64, Pairing::Interleaved),
    ];
    let program = |(stage, table, size, rotary, pairing): (_, _, usize, usize, _)| {
        Variant {
            stage,
            formula: any_formula(dtype),
            weight: dtype,
            table,
            pack: pack_len(dtype, (rotary / 2) | size),
            size,
            rotary,
            pairing,
        }
        .program()
        .0
    };
    regimes.map(program).into()
}

pub fn run(
    ctx: &Context,
    stream: &Arc<Stream>,
    plan: &Plan,
    turns: &[Turn],
    direction: f32,
) -> Result<Vec<Option<Tensor>>> {
    let (first, formula) = (&turns[0], plan.norm.unwrap_or(any_formula(plan.dtype)));
    let stage = match (&first.weight, &first.upstream) {
        (None, _) => Stage::Rotate,
        (_, None) => Stage::NormForward,
        _ => Stage::NormBackward,
    };
    let (weight, table) = (first.weight.as_ref().unwrap_or(&first.input).dtype(), first.angles[0].dtype());
    let Plan { size, rotary, pairing, .. } = *plan;
    // Nothing is read or written past the pairs of a head that stays where it is.
    let width = if turns.iter().all(|turn| turn.in_place) { rotary } else { size };
    let (program, spread) =
        Variant { stage, formula, weight, table, pack: plan.pack, size: width, rotary, pairing }.program();

    let heads: usize = turns.iter().map(Turn::heads).sum();
    // A norm's backward is quicker on few blocks, which fetch their next heads ahead, even with no sums to keep.
    let is_backward = stage == Stage::NormBackward;
    let summing =
        is_backward.then(|| spread.summing_groups(stream, (&program, c"rope"), heads)).transpose()?;
    let (mut described, mut partials, mut counts) = ([Default::default(); 2], Vec::new(), [0; 2]);
    for (turn, described) in turns.iter().zip(&mut described) {
        // q and k share the blocks that run at once by their numbers of heads.
        let share = summing.map_or(usize::MAX, |blocks| (blocks * turn.heads() / heads).max(1));
        let (blocks, shape) = (spread.groups(turn.heads()).min(share), turn.input.shape());
        let partial = turn.partial(ctx, blocks)?;
        let tensors = [
            turn.input.heads_arg(stream)?,
            turn.upstream.as_ref().map_or(Ok(Default::default()), |upstream| upstream.heads_arg(stream))?,
            turn.angles[0].heads_arg(stream)?,
            turn.angles[1].heads_arg(stream)?,
        ];
        let scaling = scaling_arg(stream, &formula, [turn.weight.as_ref(), None], turn.heads())?;
        let rest = (Tensor::optional_address_mut(partial.as_ref(), stream)?, direction);
        let out = turn.out.as_ref().map_or(Ok(Default::default()), |out| out.heads_arg_mut(stream))?;
        *described = ((scaling, tensors), ((out, [shape[1], shape[2]].map(Divisor)), (blocks, rest)));
        counts[partials.len()] = blocks;
        partials.push(partial);
    }
    let grid = spread.grid(counts[0] + counts[1]);
    let share = (counts[0] << 32).div_ceil(grid.blocks);
    // SAFETY: sizes and strides are the tensors' own, and every run of a head or a table is aligned to a pack.
    unsafe { stream.launch(&program, c"rope", grid, &[&described[0], &described[1], &share]) }?;
    Ok(partials)
}
