use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, knob, pack_len};
use backfuse_norm::parts::{BODY, Formula, Kind, Spread, scaling_arg};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{
    Pairing,
    plan::{Plan, Turn},
};

static SOURCE: Source = Source(&[BODY, ("rope.cu", include_str!("rope.cu"))]);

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
    size: usize,
    rotary: usize,
    pairing: Pairing,
}

impl Variant {
    fn program(&self) -> (Program, Spread) {
        let pack = pack_len(self.formula.dtype, (self.rotary / 2) | self.size);
        let units = (self.size / pack).div_ceil(2).div_ceil(knob("UNITS", 1));
        let most = knob("NT", 256);
        let team =
            if self.stage == Stage::Rotate { units.min(most) } else { units.next_power_of_two().min(32) };
        let packs = 2 * (self.size / pack).div_ceil(2 * team);
        let spread = Spread { pack, packs, team, threads: most / team * team };
        let program = (spread.declare(Program::new(&SOURCE), &self.formula, self.weight, self.size))
            .dtype("Table", self.table)
            .number("STAGE", self.stage as usize)
            .number("SIZE", self.size)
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
    let program = |(stage, table, size, rotary, pairing)| {
        Variant { stage, formula: any_formula(dtype), weight: dtype, table, size, rotary, pairing }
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
    let (program, spread) = Variant { stage, formula, weight, table, size, rotary, pairing }.program();

    let heads: usize = turns.iter().map(Turn::heads).sum();
    let sums = turns.iter().any(|turn| turn.sums_weight);
    let summing = sums.then(|| spread.summing_blocks(stream, (&program, c"rope"), heads)).transpose()?;
    let (mut described, mut partials, mut all_blocks) = ([Default::default(); 2], Vec::new(), 0);
    for (turn, described) in turns.iter().zip(&mut described) {
        // q and k share the blocks that run at once by their numbers of heads.
        let share = summing.map_or(usize::MAX, |blocks| (blocks * turn.heads() / heads).max(1));
        let (blocks, shape) = (spread.blocks(turn.heads()).min(share), turn.input.shape());
        let partial = turn.partial(ctx, blocks)?;
        let tensors = [
            turn.input.heads_arg(stream)?,
            turn.upstream.as_ref().map_or(Ok(Default::default()), |upstream| upstream.heads_arg(stream))?,
            turn.out.as_ref().map_or(Ok(Default::default()), |out| out.heads_arg_mut(stream))?,
            turn.angles[0].heads_arg(stream)?,
            turn.angles[1].heads_arg(stream)?,
        ];
        let scaling = scaling_arg(stream, &formula, [turn.weight.as_ref(), None], [turn.heads(), size])?;
        let rest = (Tensor::optional_address_mut(partial.as_ref(), stream)?, direction);
        *described = ((scaling, tensors), ([shape[1], shape[2], blocks], rest));
        all_blocks += blocks;
        partials.push(partial);
    }
    let grid = Grid::early(all_blocks, spread.threads);
    // SAFETY: sizes and strides are the tensors' own, and every run of a head or a table is aligned to a pack.
    unsafe { stream.launch(&program, c"rope", grid, &[&described[0], &described[1]]) }?;
    Ok(partials)
}
