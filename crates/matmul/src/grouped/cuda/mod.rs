use std::sync::Arc;

use backfuse_cuda::{Arg, Grid, MATRIX_UNITS, Program, Source, Specs, Stream, TensorMap};
use backfuse_elementwise::{contiguous, fill};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{Form, Groups, OP, Pass, bad_group, has_dense_columns};

pub(crate) const GROUPS: (&str, &str) = ("groups.cuh", include_str!("groups.cuh"));
pub(crate) const SLAB: (&str, &str) = ("slab.cuh", include_str!("slab.cuh"));
static PORTABLE: Source = Source(&[MATRIX_UNITS, GROUPS, SLAB, ("portable.cu", include_str!("portable.cu"))]);
static HOPPER: Source = Source(&with_gate(("no_gate.cuh", include_str!("no_gate.cuh"))));

/// Hopper's kernel, with a file that defines `float gated(float, float)`.
pub const fn with_gate(gate: (&'static str, &'static str)) -> [(&'static str, &'static str); 4] {
    [MATRIX_UNITS, GROUPS, gate, ("hopper.cu", include_str!("hopper.cu"))]
}

/// A block takes as many columns from each half of a gated result, and cannot take fewer.
pub(crate) const GATED_MULTIPLE: usize = 256;

/// A second product's steps are unrolled.
const DEEPEST_SECOND: usize = 512;

struct Plan {
    program: Program,
    tile: [usize; 2],
    threads: usize,
    shared_memory: usize,
    /// The blocks of a tile, in the Hopper kernel.
    cluster: Option<usize>,
}

impl Plan {
    /// `index` is the dtype of the groups, if there are any, and `second` the depth of a second product.
    fn new(
        specs: Specs,
        form: Form,
        dtype: DType,
        index: Option<DType>,
        second: usize,
        gate: Option<&'static Source>,
    ) -> Plan {
        let (plan, stages) = if specs.wgmma && dtype != DType::F32 {
            // A pair of blocks that split the columns wastes less on a group's last rows.
            let [down, across] = if form == Form::Depth || index.is_none() { [2usize, 1] } else { [1, 2] };
            let program = (Program::new(gate.unwrap_or(&HOPPER))
                .number("GATED", gate.is_some())
                .number("CLUSTER_ROWS", down)
                .number("CLUSTER_COLS", across))
            .number("SECOND", second.next_multiple_of(16));
            let (tile, cluster) =
                ([128 * down, if gate.is_some() { 128 } else { 256 } * across], Some(down * across));
            (Plan { program, tile, threads: 320, shared_memory: 225 << 10, cluster }, 4)
        } else {
            let program = Program::new(&PORTABLE);
            (Plan { program, tile: [128; 2], threads: 256, shared_memory: 60 << 10, cluster: None }, 3usize)
        };
        let program = (plan.program.dtype("T", dtype).dtype("Index", index.unwrap_or(DType::I32)))
            .number("FORM", form as usize)
            .number("TILE_ROWS", plan.tile[0])
            .number("TILE_COLS", plan.tile[1])
            .number("THREADS", plan.threads)
            .number("SHARED_BYTES", plan.shared_memory)
            .number("STAGES", stages);
        Plan { program, ..plan }
    }
}

/// A program for each regime of this module's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [
        (Form::Rows, Some(DType::I32), 0),
        (Form::RowsTransposed, Some(DType::I64), 0),
        (Form::Depth, Some(DType::I32), 0),
        (Form::RowsTransposed, None, 80),
    ];
    regimes.map(|(form, index, second)| Plan::new(specs, form, dtype, index, second, None).program).into()
}

/// The program for a source made by [`with_gate`], if the card has one.
pub fn gated_program(specs: Specs, dtype: DType, gate: &'static Source) -> Option<Program> {
    let plan = Plan::new(specs, Form::RowsTransposed, dtype, None, 16, Some(gate));
    plan.cluster.map(|_| plan.program)
}

/// Whether our kernel takes a second product of this depth, and with no groups keeps up with the vendor's.
/// It is not where its large tiles would leave much of the card idle.
pub(crate) fn suits_fusing(
    stream: &Stream,
    dtype: DType,
    second: usize,
    ungrouped: Option<[usize; 2]>,
) -> bool {
    let specs = stream.gpu().specs();
    let Plan { tile, cluster: Some(cluster), .. } = Plan::new(specs, Form::Rows, dtype, None, 0, None) else {
        return false;
    };
    let fills_the_card = |[rows, cols]: [usize; 2]| {
        let slots =
            (rows.div_ceil(tile[0]) * cols.div_ceil(tile[1])).next_multiple_of(specs.processors / cluster);
        rows.max(cols) < 1 << 30 && 4 * rows * cols >= 3 * slots * tile[0] * tile[1]
    };
    second <= DEEPEST_SECOND && ungrouped.is_none_or(fills_the_card)
}

/// Loads what an ungrouped product with a second one takes, once it has the rows to fill the card.
pub(crate) fn prepare_fusing(
    stream: &Stream,
    right: &Tensor,
    second: usize,
    gate: Option<&'static Source>,
) -> Result<()> {
    let form = if has_dense_columns(right) { Form::RowsTransposed } else { Form::Rows };
    let plan = Plan::new(stream.gpu().specs(), form, right.dtype(), None, second, gate);
    match suits_fusing(stream, right.dtype(), second, None) {
        true => stream.gpu().prepare(&plan.program, Vec::new),
        false => Ok(()),
    }
}

/// Checks the groups and numbers the tiles of `program`'s `Problem`, which has these sizes. After a bad group,
/// `out` is NaN.
pub(crate) fn index_groups(
    ctx: &Context,
    stream: &Arc<Stream>,
    program: &Program,
    groups: Groups<'_>,
    sizes: [usize; 4],
    out: Option<&Tensor>,
) -> Result<Tensor> {
    let (index, given) = (ctx.empty(&[2 * sizes[0] + 5], DType::I32)?, contiguous(ctx, groups.tensor())?);
    let args: &[&dyn Arg] = &[
        &([index.address_mut(stream)?, Tensor::optional_address_mut(out, stream)?], sizes),
        &given.address(stream)?,
        &groups.are_offsets(),
        &out.map_or(0, Tensor::numel),
        &stream.explained_fault_site(OP, bad_group),
    ];
    // SAFETY: the groups are contiguous, and the index has room for them and for the rows left over.
    unsafe { stream.launch(program, c"index_groups", Grid::early(1, 256), args) }.map(|()| index)
}

pub(super) fn run(ctx: &Context, stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let (Pass { form, left, right, out, second, bias, gate, .. }, specs) = (pass, stream.gpu().specs());
    let (groups, count) = (pass.groups(), pass.count());
    let second_depth = second.as_ref().map_or(0, |[left, _]| left.shape()[1]);
    let plan = Plan::new(
        specs,
        *form,
        left.dtype(),
        groups.map(|groups| groups.tensor().dtype()),
        second_depth,
        gate.as_ref().map(|&(source, _)| source),
    );
    let gated = gate.as_ref().map(|(_, gated)| gated);
    let ([rows, width], cols) =
        ([0, 1].map(|axis| left.shape()[axis]), gated.unwrap_or(out).shape()[out.rank() - 1]);
    let is_trivial = left.numel() == 0 || right.numel() == 0 || out.numel() == 0;
    if is_trivial {
        fill(ctx, out, 0.0)?;
    }
    let sizes = [count, rows, width, cols];
    let index = groups
        .map(|groups| index_groups(ctx, stream, &plan.program, groups, sizes, Some(out)))
        .transpose()?;
    if is_trivial {
        return Ok(());
    }

    // Each group, and the rows left over, may end in a short tile.
    let down = if *form == Form::Depth {
        count * width.div_ceil(plan.tile[0])
    } else {
        (rows / plan.tile[0] + count + 1).min(rows)
    };
    let most_tiles = down * cols.div_ceil(plan.tile[1]);
    let problem = ([Tensor::optional_address_mut(index.as_ref(), stream)?, out.address_mut(stream)?], sizes);
    let launch = |blocks, args: &[&dyn Arg]| {
        let grid = Grid {
            shared_memory: plan.shared_memory,
            cluster: plan.cluster.unwrap_or(1),
            ..Grid::early(blocks, plan.threads)
        };
        // SAFETY: rows are dense and aligned to 16 bytes, and the kernel takes only groups that have been checked.
        unsafe { stream.launch(&plan.program, c"grouped_matmul", grid, args) }
    };
    let Some(cluster) = plan.cluster else {
        let right_rows = (right.address(stream)?, right.strides()[right.rank() - 2]);
        return launch(most_tiles, &[&problem, &left.rows_arg(stream)?, &right_rows, &right.strides()[0]]);
    };
    let maps = |[left, right]: [&Tensor; 2]| {
        let right = if *form == Form::Depth { windows(stream, right) } else { matrices(stream, right, 64) };
        Ok([windows(stream, left)?, right?])
    };
    let (first, second) =
        (maps([left, right])?, second.as_ref().map(|second| maps(second.each_ref())).transpose()?);
    // The kernel stores by itself if the result's rows are not aligned, and then any map will do.
    let results = matrices(stream, if cols.is_multiple_of(8) { out } else { left }, 16)?;
    let gated_results = gated.map(|gated| matrices(stream, gated, 16)).transpose()?;
    let extras =
        [Tensor::optional_address(bias.as_ref(), stream)?, Tensor::optional_address_mut(gated, stream)?];
    let blocks = most_tiles.min(specs.processors / cluster) * cluster;
    launch(
        blocks,
        &[
            &problem,
            &first,
            second.as_ref().unwrap_or(&first),
            &results,
            gated_results.as_ref().unwrap_or(&results),
            &extras,
        ],
    )
}

/// A matrix as the 64 rows from each of its rows on. The kernel asks only for rows that exist.
fn windows(stream: &Arc<Stream>, matrix: &Tensor) -> Result<TensorMap> {
    let (shape, pitch) = ([matrix.shape()[0], 64, matrix.shape()[1]], matrix.strides()[0]);
    // A single row may have any pitch.
    let pitch = if shape[0] == 1 { shape[2].next_multiple_of(8) } else { pitch };
    TensorMap::new(stream.gpu(), matrix.address(stream)?, &shape, &[pitch, pitch, 1], 64)
}

/// One matrix, or a stack of them.
fn matrices(stream: &Arc<Stream>, tensor: &Tensor, box_rows: u32) -> Result<TensorMap> {
    let stack =
        if let &[rows, cols] = tensor.shape() { &tensor.broadcast_to(&[1, rows, cols])? } else { tensor };
    TensorMap::new(stream.gpu(), stack.address(stream)?, stack.shape(), stack.strides(), box_rows)
}
