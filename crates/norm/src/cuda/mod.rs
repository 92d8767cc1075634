use std::{ffi::CStr, sync::Arc};

use backfuse_cuda::{Arg, Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{
    Casting, Options, Pass, both,
    options::{Formula, Kind},
};

/// The device code that every norm shares.
pub const BODY: (&str, &str) = ("body.cuh", include_str!("body.cuh"));

static SOURCE: Source = Source(&[BODY, ("norm.cu", include_str!("norm.cu"))]);

/// So many threads on a processor have 128 registers each.
const LARGEST_TEAM: usize = 512;

/// The most that every card with clusters allows.
const LARGEST_CLUSTER: usize = 8;

/// How a row is spread over threads.
#[derive(Clone, Copy)]
pub struct Spread {
    /// The elements that a thread moves at once.
    pub pack: usize,
    /// The packs that a thread holds.
    pub packs: usize,
    /// The threads of a row. To sum over it, they are a power of two up to a warp, or whole warps.
    pub team: usize,
    /// The threads of a block.
    pub threads: usize,
    /// The blocks that share a row.
    pub cluster: usize,
    /// The blocks that must fit on a processor, which bounds their registers.
    pub min_blocks: usize,
}

impl Spread {
    fn new(specs: Specs, formula: &Formula, width: usize) -> Spread {
        let pack = pack_len(formula.dtype, width);
        // With more than 32 bytes a thread, backward runs short of registers. A warp is worth a little more.
        let (row_packs, roomy) = (width / pack, 2 * pack_len(formula.dtype, 0) / pack);
        let per_thread = match row_packs {
            65..=96 => 3,
            ..=LARGEST_TEAM => 2,
            _ => roomy,
        };
        let threads_wanted = row_packs.div_ceil(per_thread);
        let most_blocks = if specs.clusters { LARGEST_CLUSTER } else { 1 };
        let cluster = threads_wanted.div_ceil(LARGEST_TEAM).next_power_of_two().min(most_blocks);
        let team = match threads_wanted.div_ceil(cluster) {
            few @ ..=32 => few.next_power_of_two(),
            many => many.next_multiple_of(32).min(LARGEST_TEAM),
        };
        let packs = row_packs.div_ceil(team * cluster).min((2 * roomy).min(16));
        let threads = if cluster > 1 { team } else { team * (256 / team).max(1) };
        Spread { pack, packs, team, threads, cluster, min_blocks: LARGEST_TEAM / threads }
    }

    /// `program` with the constants that [`BODY`] reads.
    pub fn declare(self, program: Program, formula: &Formula, parameters: DType, width: usize) -> Program {
        (program.dtype("T", formula.dtype).dtype("W", parameters))
            .number("KIND", formula.kind as usize)
            .number("CASTING", formula.casting as usize)
            .number("ROUNDS_UNGATED", formula.rounds_ungated)
            .number("PACK", self.pack)
            .number("PACKS", self.packs)
            .number("TEAM", self.team)
            .number("THREADS", self.threads)
            .number("CLUSTER", self.cluster)
            .number("MIN_BLOCKS", self.min_blocks)
            .number("WIDTH", width)
    }

    /// The blocks, or clusters, that take each row once.
    pub fn groups(self, rows: usize) -> usize {
        rows.div_ceil(self.threads / self.team)
    }

    /// The launch of so many groups.
    pub fn grid(self, groups: usize) -> Grid {
        Grid { cluster: self.cluster, ..Grid::early(groups * self.cluster, self.threads) }
    }

    /// Each group of a backward leaves a row of partial sums, so there are only as many as run at once.
    pub fn summing_groups(
        self,
        stream: &Stream,
        kernel: (&Program, &'static CStr),
        rows: usize,
    ) -> Result<usize> {
        let resident = stream.gpu().resident_groups(kernel.0, kernel.1, self.threads, self.cluster)?;
        Ok(self.groups(rows).div_ceil(2).min(resident))
    }
}

type ScalingArg = (([u64; 2], usize), [f32; 2]);

/// Device code's `Scaling`.
pub fn scaling_arg(
    stream: &Arc<Stream>,
    formula: &Formula,
    [weight, bias]: [Option<&Tensor>; 2],
    rows: usize,
) -> Result<ScalingArg> {
    let parameters = [Tensor::optional_address(weight, stream)?, Tensor::optional_address(bias, stream)?];
    Ok(((parameters, rows), [formula.eps, formula.offset]))
}

fn plan(specs: Specs, formula: &Formula, parameters: DType, width: usize) -> (Program, Spread) {
    let spread = Spread::new(specs, formula, width);
    (spread.declare(Program::new(&SOURCE), formula, parameters, width), spread)
}

/// A program for each regime of this crate's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [
        (Kind::Rms, Casting::Llama, dtype, 128),
        (Kind::Rms, Casting::None, DType::F32, 123),
        (Kind::AddRms, Casting::Gemma, dtype, 4096),
        (Kind::GatedRms, Casting::Llama, dtype, 128),
        (Kind::Layer, Casting::Gemma, dtype, 4096),
        (Kind::Layer, Casting::Gemma, dtype, 262_144),
        (Kind::Rms, Casting::Llama, dtype, 32_768),
    ];
    let program = |(kind, casting, weight, width)| {
        plan(
            specs,
            &Formula::new(kind, Options { casting, ..Options::default() }, dtype, Some(weight)),
            weight,
            width,
        )
        .0
    };
    regimes.map(program).into()
}

/// The program, its spread, and device code's `Matrices`.
fn prepare(stream: &Arc<Stream>, pass: &Pass) -> Result<(Program, Spread, impl Arg)> {
    let (parameters, shape) = (pass.parameters.each_ref().map(Option::as_ref), pass.x.shape());
    let dtype = parameters[0].or(parameters[1]).unwrap_or(&pass.x).dtype();
    let (program, spread) = plan(stream.gpu().specs(), &pass.formula, dtype, shape[1]);
    let matrices = [
        pass.x.rows_arg(stream)?,
        Tensor::optional_rows_arg(pass.side.as_ref(), stream)?,
        Tensor::optional_rows_arg(pass.upstream.as_ref(), stream)?,
        Tensor::optional_rows_arg_mut(pass.outputs[0].as_ref(), stream)?,
        Tensor::optional_rows_arg_mut(pass.outputs[1].as_ref(), stream)?,
    ];
    Ok((program, spread, (scaling_arg(stream, &pass.formula, parameters, shape[0])?, matrices)))
}

pub(crate) fn forward(stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let (program, spread, matrices) = prepare(stream, pass)?;
    let grid = spread.grid(spread.groups(pass.x.shape()[0]));
    // SAFETY: all rows are dense and aligned to a pack, with the sizes given.
    unsafe { stream.launch(&program, c"norm_forward", grid, &[&matrices]) }
}

/// Returns the partial `sums` that are wanted, with a row for each group of rows.
pub(crate) fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    pass: &Pass,
    sums: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let ((program, spread, matrices), entry) = (prepare(stream, pass)?, c"norm_backward");
    let (rows, width) = (pass.x.shape()[0], pass.x.shape()[1]);
    let groups = match sums {
        [false, false] => spread.groups(rows),
        _ => spread.summing_groups(stream, (&program, entry), rows)?,
    };
    let partials = both(sums, |wanted| wanted.then(|| ctx.empty(&[groups, width], DType::F32)))?;
    let [of_weight, of_bias] =
        partials.each_ref().map(|sums| Tensor::optional_address_mut(sums.as_ref(), stream));
    let grid = spread.grid(groups);
    // SAFETY: all rows are dense and aligned to a pack, with the sizes given.
    unsafe { stream.launch(&program, entry, grid, &[&matrices, &of_weight?, &of_bias?]) }?;
    Ok(partials)
}
