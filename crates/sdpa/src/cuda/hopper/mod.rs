//! 16-bit types on Hopper, after FlashAttention-3 (Shah et al., 2024): the bulk copy engine feeds warpgroups that
//! take turns on the matrix units.

use std::sync::Arc;

use backfuse_cuda::{Arg, Grid, MATRIX_UNITS, Program, Source, Specs, Stream, TensorMap};
use backfuse_elementwise::full;
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{FRAGMENTS, PLACES, Side, grads_arg};
use crate::{BackwardPass, Problem};

const PIPELINE: (&str, &str) = ("pipeline.cuh", include_str!("pipeline.cuh"));
static FORWARD: Source =
    Source(&[MATRIX_UNITS, FRAGMENTS, PLACES, PIPELINE, ("forward.cu", include_str!("forward.cu"))]);
static BACKWARD: Source =
    Source(&[MATRIX_UNITS, FRAGMENTS, PLACES, PIPELINE, ("backward.cu", include_str!("backward.cu"))]);

const SHARED_BYTES: usize = Specs::H100.shared_memory;

/// A sequence with fewer, on average, would leave most of each tile empty.
const FEWEST_QUERIES: usize = 64;

/// A job over fewer queries gains less from a split than joining the parts costs.
const SHORTEST_SPLIT: usize = 384;

/// From this many queries a sequence on, tiles of 192 waste little.
const LONG: usize = 2048;

pub fn takes(stream: &Stream, problem: &Problem<'_>) -> bool {
    takes_if_long(stream, problem) && mean_queries(problem) >= FEWEST_QUERIES
}

pub fn takes_if_long(stream: &Stream, problem: &Problem<'_>) -> bool {
    let is_plain = problem.mask.is_none() && problem.softcap.is_none() && problem.dropout.is_none();
    stream.gpu().specs().wgmma
        && is_plain
        && (1e-30..=1e30).contains(&problem.scale)
        && problem.inputs.iter().all(can_map)
}

pub fn forward_program(problem: &Problem<'_>, is_long: bool) -> Program {
    Plan::forward(problem.inputs[0].dtype(), problem.size.max(problem.value_size), is_long).program
}

pub fn backward_program(problem: &Problem<'_>, with_queries: bool, is_split: bool) -> Program {
    let plan = Plan::backward(problem.inputs[0].dtype(), problem.size.max(problem.value_size));
    plan.making(with_queries, is_split).program
}

fn mean_queries(problem: &Problem<'_>) -> usize {
    problem.batch * problem.queries / problem.sequence_count()
}

/// Whether the bulk copy engine can fetch these heads into a tile.
pub fn can_map(heads: &Tensor) -> bool {
    let (size, repeats) =
        (heads.shape()[3], heads.layout().axes().any(|(len, stride)| len > 1 && stride == 0));
    heads.dtype() != DType::F32 && size.is_multiple_of(8) && size <= 128 && !repeats
}

struct Plan {
    program: Program,
    /// What heads are padded to.
    size: usize,
    /// A job's tokens, 64 for each warpgroup that multiplies.
    rows: usize,
    /// A step's.
    cols: usize,
}

impl Plan {
    fn new(
        source: &'static Source,
        dtype: DType,
        size: usize,
        [consumers, cols, stages]: [usize; 3],
    ) -> Plan {
        let program = Program::new(source)
            .dtype("T", dtype)
            .number("SIZE", size)
            .number("CONSUMERS", consumers)
            .number("COLS", cols)
            .number("STAGES", stages)
            .number("SHARED_BYTES", SHARED_BYTES);
        Plan { program, size, rows: 64 * consumers, cols }
    }

    /// With small heads the softmax takes as long as the products, and a third warpgroup hides more of it.
    fn forward(dtype: DType, size: usize, is_long: bool) -> Plan {
        match size {
            ..=64 => Plan::new(&FORWARD, dtype, 64, [if is_long { 3 } else { 2 }, 128, 3]),
            _ => Plan::new(&FORWARD, dtype, 128, [2, 128, 2]),
        }
    }

    /// The program is whole only after [`Plan::making`], whose choices depend on the tiles.
    fn backward(dtype: DType, size: usize) -> Plan {
        match size {
            ..=64 => Plan::new(&BACKWARD, dtype, 64, [2, 128, 2]),
            _ => Plan::new(&BACKWARD, dtype, 128, [2, 64, 3]),
        }
    }

    fn making(self, with_queries: bool, is_split: bool) -> Plan {
        Plan { program: self.program.number("SHARES", with_queries).number("SPLIT", is_split), ..self }
    }

    fn grid(&self, stream: &Stream, jobs: usize) -> Grid {
        let blocks = jobs.min(stream.gpu().specs().processors);
        Grid { shared_memory: SHARED_BYTES, ..Grid::early(blocks, 2 * self.rows + 128) }
    }
}

pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes =
        [(64, false), (64, true), (128, true)].into_iter().filter(|_| specs.wgmma && dtype != DType::F32);
    let plans = regimes.flat_map(|(size, flag)| {
        [Plan::forward(dtype, size, flag), Plan::backward(dtype, size).making(flag, size == 64)]
    });
    plans.map(|plan| plan.program).collect()
}

fn map(stream: &Arc<Stream>, heads: &Tensor, box_rows: usize) -> Result<TensorMap> {
    TensorMap::new(stream.gpu(), heads.address(stream)?, heads.shape(), heads.strides(), box_rows as u32)
}

pub fn forward(
    ctx: &Context,
    stream: &Arc<Stream>,
    problem: &Problem<'_>,
    out: &Tensor,
    log_sums: &Tensor,
) -> Result<()> {
    let [q, k, v] = &problem.inputs;
    let is_long = mean_queries(problem) >= LONG;
    let plan = Plan::forward(q.dtype(), problem.size.max(problem.value_size), is_long);
    let jobs = problem.tiles(Side::Queries, plan.rows);
    let grid = plan.grid(stream, jobs);
    let drawn = (jobs > grid.blocks).then(|| full(ctx, &[1], DType::F32, 0.0)).transpose()?;
    let args: &[&dyn Arg] = &[
        &[map(stream, q, plan.rows)?, map(stream, k, plan.cols)?, map(stream, v, plan.cols)?],
        &problem.arg(stream, [4 << 20, 8 << 20].map(|bytes| problem.section(Side::Queries, bytes)))?,
        &(Tensor::optional_address_mut(drawn.as_ref(), stream)?, jobs),
        &(out.heads_arg_mut(stream)?, log_sums.address_mut(stream)?),
    ];
    // SAFETY: the maps keep reads within the inputs, and the results have a row for each query.
    unsafe { stream.launch(&plan.program, c"attend", grid, args) }
}

/// Into how many parts each group of heads is split, so that no job takes much longer than a block's share of all.
fn parts(problem: &Problem<'_>, plan: &Plan, blocks: usize) -> usize {
    let (mut longest, mut scores) = (problem.queries, problem.batch * problem.queries * problem.keys);
    if let Some(packed) = problem.packed {
        longest = packed.ranges.iter().map(|[queries, _]| queries.len()).max().unwrap_or(0);
        scores = packed.ranges.iter().map(|[queries, keys]| queries.len() * keys.len()).sum();
    }
    let (seen, group) =
        (longest.min(problem.window.before + problem.window.after + plan.rows), problem.group());
    let halves = if problem.window.after == 0 && seen == longest { 2 } else { 1 };
    // How many of the longest jobs all the work would make.
    let jobs = problem.key_heads * scores / (halves * longest * problem.keys.min(plan.rows));
    let is_enough = |parts: usize| 8 * jobs * parts >= 7 * blocks || seen * group / parts < SHORTEST_SPLIT;
    (1..group).find(|&parts| group.is_multiple_of(parts) && is_enough(parts)).unwrap_or(group)
}

/// Makes k's and v's gradients if they are wanted, and q's only `with_queries`. `expected` is upstream · out for
/// each query, if that is known already.
pub fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    problem: &Problem<'_>,
    pass: &BackwardPass<'_>,
    with_queries: bool,
    expected: Option<&Tensor>,
) -> Result<()> {
    let plan = Plan::backward(pass.out.dtype(), problem.size.max(problem.value_size));
    let parts = parts(problem, &plan, stream.gpu().specs().processors);
    let problem = &Problem { key_heads: problem.key_heads * parts, ..problem.clone() };
    let [q, k, v] = &problem.inputs;
    let plan = plan.making(with_queries, parts > 1);
    let partials_half = problem.batch * problem.key_heads * problem.keys * plan.size;
    let partials = (parts > 1).then(|| ctx.empty(&[2, partials_half], DType::F32)).transpose()?;
    let (jobs, tiles) = (problem.tiles(Side::Keys, plan.rows), problem.tiles(Side::Queries, plan.cols));
    let (drawn, statistics) = (ctx.empty(&[1], DType::I32)?, ctx.empty(&[tiles, 2, plan.cols], DType::F32)?);
    let sums = with_queries.then(|| ctx.empty(&[tiles, plan.cols, plan.size], DType::F32)).transpose()?;
    let maps = [(q, plan.cols), (k, plan.rows), (v, plan.rows), (&pass.upstream, plan.cols)];
    let [q, k, v, upstream] = maps.map(|(heads, rows)| map(stream, heads, rows));
    let tensors = (
        ([pass.upstream.heads_arg(stream)?, pass.out.heads_arg(stream)?], grads_arg(stream, pass)?),
        [
            pass.statistics.address(stream)?,
            Tensor::optional_address(expected, stream)?,
            statistics.address_mut(stream)?,
            Tensor::optional_address_mut(sums.as_ref(), stream)?,
            parts as u64,
            Tensor::optional_address_mut(partials.as_ref(), stream)?,
            partials_half as u64,
        ],
    );
    let tickets = (drawn.address_mut(stream)?, jobs);
    // The sums of q's gradient need as much of the cache again. The last section has a job for every block.
    let [section, last] = [4 << 20, 16 << 20].map(|bytes| problem.section(Side::Keys, bytes));
    let (two_heads, wave) = (2 * mean_queries(problem), stream.gpu().specs().processors * plan.rows);
    let by_keys = problem.arg(stream, [section.max(two_heads), last.max(two_heads).max(wave)])?;
    let (in_order, by_tiles) = (problem.arg(stream, [0; 2])?, Grid::early(tiles, 256));
    let args: &[&dyn Arg] = &[&[q?, k?, v?, upstream?], &by_keys, &tickets, &tensors];
    // SAFETY: the maps keep reads within the inputs, and the scratch has an element for each tile of queries. The
    // first kernel sets it up, and the counter too.
    unsafe {
        stream.launch(&plan.program, c"prepare_grads", by_tiles, &[&in_order, &tickets, &tensors])?;
        stream.launch(&plan.program, c"attend_grads", plan.grid(stream, jobs), args)?;
        if parts > 1 {
            let grid = Grid::early((partials_half / parts).div_ceil(4 * 256), 256);
            stream.launch(&plan.program, c"join_parts", grid, &[&in_order, &tensors])?;
        }
        if with_queries {
            stream.launch(&plan.program, c"finish_grads", by_tiles, &[&in_order, &tensors])?;
        }
    }
    Ok(())
}
