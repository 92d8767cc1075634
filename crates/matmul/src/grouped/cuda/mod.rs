use std::sync::Arc;

use backfuse_cuda::{Arg, Grid, MATRIX_UNITS, Program, Source, Specs, Stream, TensorMap};
use backfuse_elementwise::fill;
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{Form, OP, Pass, bad_group};

const GROUPS: (&str, &str) = ("groups.cuh", include_str!("groups.cuh"));
static PORTABLE: Source = Source(&[MATRIX_UNITS, GROUPS, ("portable.cu", include_str!("portable.cu"))]);
static HOPPER: Source = Source(&[MATRIX_UNITS, GROUPS, ("hopper.cu", include_str!("hopper.cu"))]);

struct Plan {
    program: Program,
    tile: [usize; 2],
    threads: usize,
    shared_memory: usize,
    /// The blocks of a tile, in the Hopper kernel.
    cluster: Option<usize>,
}

impl Plan {
    fn new(specs: Specs, form: Form, [dtype, index]: [DType; 2]) -> Plan {
        let (plan, stages) = if specs.wgmma && dtype != DType::F32 {
            // A pair of blocks that split the columns wastes less on a group's last rows.
            let [down, across] = if form == Form::Depth { [2usize, 1] } else { [1, 2] };
            let program = Program::new(&HOPPER).number("CLUSTER_ROWS", down).number("CLUSTER_COLS", across);
            let (tile, cluster) = ([128 * down, 256 * across], Some(down * across));
            (Plan { program, tile, threads: 320, shared_memory: 225 << 10, cluster }, 4)
        } else {
            let program = Program::new(&PORTABLE);
            (Plan { program, tile: [128; 2], threads: 256, shared_memory: 60 << 10, cluster: None }, 3usize)
        };
        let program = (plan.program.dtype("T", dtype).dtype("Index", index))
            .number("FORM", form as usize)
            .number("TILE_ROWS", plan.tile[0])
            .number("TILE_COLS", plan.tile[1])
            .number("THREADS", plan.threads)
            .number("SHARED_BYTES", plan.shared_memory)
            .number("STAGES", stages);
        Plan { program, ..plan }
    }
}

/// A program for each regime of this crate's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [(Form::Rows, DType::I32), (Form::RowsTransposed, DType::I64), (Form::Depth, DType::I32)];
    regimes.map(|(form, index)| Plan::new(specs, form, [dtype, index]).program).into()
}

pub(super) fn run(ctx: &Context, stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let (Pass { form, left, right, out, groups, are_offsets }, specs) = (pass, stream.gpu().specs());
    let (plan, count) = (Plan::new(specs, *form, [left.dtype(), groups.dtype()]), groups.numel());
    let ([rows, width], cols) = ([0, 1].map(|axis| left.shape()[axis]), out.shape()[out.rank() - 1]);
    let is_trivial = left.numel() == 0 || right.numel() == 0 || out.numel() == 0;
    if is_trivial {
        fill(ctx, out, 0.0)?;
    }
    let index = ctx.empty(&[2 * count + 5], DType::I32)?;
    let problem = ([index.address_mut(stream)?, out.address_mut(stream)?], [count, rows, width, cols]);
    let (given, fault) = (groups.address(stream)?, stream.explained_fault_site(OP, bad_group));
    let args: &[&dyn Arg] = &[&problem, &given, are_offsets, &out.numel(), &fault];
    // SAFETY: the groups are contiguous, and the index has room for them and for the rows left over.
    unsafe { stream.launch(&plan.program, c"index_groups", Grid::early(1, 256), args) }?;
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
    let launch = |blocks, operands: [&dyn Arg; 3]| {
        let grid = Grid {
            shared_memory: plan.shared_memory,
            cluster: plan.cluster.unwrap_or(1),
            ..Grid::early(blocks, plan.threads)
        };
        // SAFETY: rows are dense and aligned to 16 bytes, and the kernel takes only groups that have been checked.
        unsafe {
            stream.launch(
                &plan.program,
                c"grouped_matmul",
                grid,
                &[&problem, operands[0], operands[1], operands[2]],
            )
        }
    };
    let Some(cluster) = plan.cluster else {
        let right_rows = (right.address(stream)?, right.strides()[right.rank() - 2]);
        return launch(most_tiles, [&left.rows_arg(stream)?, &right_rows, &right.strides()[0]]);
    };
    // The kernel stores by itself if the result's rows are not aligned, and then any map will do.
    let results = if cols.is_multiple_of(8) { out } else { left };
    let maps = [
        windows(stream, left)?,
        if *form == Form::Depth { windows(stream, right)? } else { matrices(stream, right, 64)? },
        matrices(stream, results, 16)?,
    ];
    launch(most_tiles.min(specs.processors / cluster) * cluster, [&maps[0], &maps[1], &maps[2]])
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
