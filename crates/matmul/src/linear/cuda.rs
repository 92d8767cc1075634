use std::sync::Arc;

use backfuse_cuda::{Arg, Grid, MATRIX_UNITS, Program, Source, Specs, Stream};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{
    OP,
    products::{Products, Projection, Reduction},
};
use crate::{
    flip,
    grouped::{
        Form,
        cuda::{GROUPS, SLAB, index_groups},
        with_dense_rows,
    },
};

static THIN: Source = Source(&[MATRIX_UNITS, GROUPS, SLAB, ("thin.cu", include_str!("thin.cu"))]);
static SHELTER: Source = Source(&[("shelter.cu", include_str!("shelter.cu"))]);

const THREADS: usize = 256;

/// More would not fit in the registers, nor in the shared memory of every card.
const LARGEST_RANK: usize = 96;

/// The shared memory that every card has, and that two blocks can each have on Hopper.
const SHARED_WITH_ANOTHER: usize = Specs::PORTABLE.shared_memory;

/// As q, k and v are.
const MOST_PARTS: usize = 3;

/// The columns of a block that reduces.
const TILE_COLS: usize = 256;

/// One pass over a wide matrix, for a projection, a reduction or both.
pub(super) struct Thin {
    rank: usize,
    projects: bool,
    reduces: bool,
    /// Whether the factor and the sums lie in memory as `[rank, width]`.
    rank_first: bool,
    parts: usize,
    /// The tile of columns with which each part starts. Past the last part, the number of tiles.
    starts: [usize; MOST_PARTS + 1],
}

/// A program for each regime of this module's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [(24, true, false, true), (8, true, true, false), (LARGEST_RANK, false, true, true)];
    let thin =
        regimes.into_iter().filter(|_| dtype != DType::F32).map(|(rank, projects, reduces, rank_first)| {
            Thin { rank, projects, reduces, rank_first, parts: 1, starts: [0; _] }
                .program(specs.shared_memory, [dtype, DType::I32])
        });
    thin.chain([Program::new(&SHELTER)]).collect()
}

impl Thin {
    /// `None` for what the kernel does not do.
    pub fn new(
        wide: &Tensor,
        parts: &[usize],
        projection: Option<&Projection>,
        reduction: Option<&Reduction>,
    ) -> Option<Thin> {
        let (factor, sums) = (projection.map(|it| &it.factor), reduction.map(|it| &it.sums));
        let model = sums.or(factor)?;
        let (rank, rank_first) = (model.shape()[model.rank() - 1], !model.is_contiguous());
        let starts = std::array::from_fn(|part| parts.iter().take(part).sum::<usize>().div_ceil(TILE_COLS));
        let plan = Thin {
            rank,
            projects: factor.is_some(),
            reduces: sums.is_some(),
            rank_first,
            parts: parts.len(),
            starts,
        };
        let are_whole_tiles = parts.iter().rev().skip(1).all(|len| len.is_multiple_of(TILE_COLS));
        let takes_parts = parts.len() == 1
            || parts.len() <= MOST_PARTS && plan.reduces && rank.is_multiple_of(8) && are_whole_tiles;
        let is_possible = wide.dtype() != DType::F32 && wide.numel() > 0 && model.numel() > 0;
        let fits =
            rank.is_multiple_of(4) && rank <= LARGEST_RANK && wide.shape().iter().all(|&len| len < 1 << 30);
        (is_possible && takes_parts && fits && plan.ring(SHARED_WITH_ANOTHER).0 >= 2).then_some(plan)
    }

    /// The rows and columns of one step.
    fn step(&self) -> [usize; 2] {
        if self.reduces { [32, TILE_COLS] } else { [64, 128] }
    }

    /// The warps that fetch, that reduce and that project.
    fn warps(&self, room: usize) -> [usize; 3] {
        // More warps leave too few registers for the sums of a high rank.
        let fetching = if room > SHARED_WITH_ANOTHER && self.rank <= 32 { 8 } else { 4 };
        match (self.reduces, self.projects) {
            (true, true) => [fetching, 4, 2],
            (true, false) => [fetching, 8, 0],
            _ => [fetching, 0, 4],
        }
    }

    /// The stages that fit in `room`, and the shared memory that they take.
    fn ring(&self, room: usize) -> (usize, usize) {
        let ([rows, cols], rank) = (self.step(), self.rank.next_multiple_of(16));
        let bytes = |height: usize, width: usize| 2 * height * (width + 8);
        let factor = if self.rank_first { bytes(rank, cols) } else { bytes(cols, rank) };
        let (fixed, stage) = match self.reduces {
            true => (usize::from(self.projects) * factor, bytes(rows, cols) + bytes(rows, rank)),
            false => (0, bytes(rows, cols) + factor),
        };
        let stages = ((room - fixed) / stage).min(8);
        (stages, fixed + stages * stage)
    }

    fn program(&self, room: usize, [dtype, index]: [DType; 2]) -> Program {
        let ([rows, cols], (stages, shared_memory)) = (self.step(), self.ring(room));
        let [fetching, reducing, projecting] = self.warps(room);
        (Program::new(&THIN).dtype("T", dtype).dtype("Index", index))
            .number("FORM", if self.reduces { Form::Depth } else { Form::Rows } as usize)
            .number("TILE_ROWS", if self.reduces { cols } else { rows })
            .number("TILE_COLS", self.rank.next_multiple_of(16))
            .number("STEP_ROWS", rows)
            .number("STEP_COLS", cols)
            .number("PROJECTS", self.projects)
            .number("FETCHING", fetching)
            .number("REDUCING", reducing)
            .number("PROJECTING", projecting)
            .number("RANK_FIRST", self.rank_first)
            .number("THREADS", THREADS)
            .number("SHARED_BYTES", shared_memory)
            .number("STAGES", stages)
    }

    pub fn run(
        &self,
        &Products { ctx, groups }: &Products<'_>,
        stream: &Arc<Stream>,
        wide: &Tensor,
        projection: Option<&Projection>,
        reduction: Option<&Reduction>,
    ) -> Result<()> {
        let ([rows, width], [step_rows, step_cols]) = ([0, 1].map(|axis| wide.shape()[axis]), self.step());
        // A reduction without groups has one block on each multiprocessor.
        let specs = stream.gpu().specs();
        let room = if self.reduces && groups.is_none() { specs.shared_memory } else { SHARED_WITH_ANOTHER };
        let program =
            self.program(room, [wide.dtype(), groups.map_or(DType::I32, |groups| groups.tensor().dtype())]);
        let across = width.div_ceil(step_cols);
        // Without groups, a reduction cuts the rows into enough even ones to fill the card.
        let count = match groups {
            Some(groups) => groups.tensor().numel(),
            None if self.reduces => (specs.processors / across).clamp(1, rows.div_ceil(step_rows)),
            None => 1,
        };
        let sizes = [count, rows, width, self.rank];
        let index =
            groups.map(|groups| index_groups(ctx, stream, &program, groups, sizes, None)).transpose()?;
        let problem = ([Tensor::optional_address_mut(index.as_ref(), stream)?, 0], sizes);

        let as_it_lies = |factor: &Tensor| if self.rank_first { flip(factor) } else { Ok(factor.clone()) };
        let factor = projection.map(|it| with_dense_rows(ctx, &as_it_lies(&it.factor)?)).transpose()?;
        let factor_arg = factor.as_ref().map_or(Ok(((0, 0), 0)), |factor| {
            Ok(((factor.address(stream)?, factor.strides()[factor.rank() - 2]), factor.strides()[0]))
        })?;
        let (wide, thin) =
            (with_dense_rows(ctx, wide)?, reduction.map(|it| with_dense_rows(ctx, &it.thin)).transpose()?);
        let terms =
            |wanted: bool, shape: [usize; 3]| wanted.then(|| ctx.empty(&shape, DType::F32)).transpose();
        let projected = terms(self.projects && self.reduces, [across, rows, self.rank])?;
        let reduced = terms(self.reduces, [count, width, self.rank])?;
        let results = (
            (
                Tensor::optional_rows_arg_mut(projection.map(|it| &it.out), stream)?,
                projection.map_or(0.0, |it| it.scale),
            ),
            [
                Tensor::optional_address_mut(projected.as_ref(), stream)?,
                Tensor::optional_address_mut(reduced.as_ref(), stream)?,
            ],
        );
        let results = (results, (self.parts, self.starts));
        let args: &[&dyn Arg] = &[
            &problem,
            &wide.rows_arg(stream)?,
            &factor_arg,
            &Tensor::optional_rows_arg(thin.as_ref(), stream)?,
            &results,
        ];
        let blocks = if self.reduces { count * across } else { (rows / step_rows + count + 1).min(rows) };
        let grid = Grid {
            shared_memory: self.ring(room).1,
            ..Grid::early(blocks, 32 * self.warps(room).iter().sum::<usize>())
        };
        // SAFETY: inputs have dense rows aligned to 16 bytes, results have room, and the groups have been checked.
        unsafe { stream.launch(&program, c"thin_products", grid, args) }?;

        let Some(Reduction { sums, .. }) = reduction else { return Ok(()) };
        let terms = if groups.is_some() { 1 } else { count };
        let lens = [usize::from(self.projects) * rows * self.parts * self.rank, sums.numel()];
        let args: &[&dyn Arg] = &[
            &results,
            &sums.address_mut(stream)?,
            &([rows, self.rank], (lens, terms)),
            &stream.fault_site(OP),
        ];
        let grid = Grid::early(((lens[0] + lens[1]) / 4).div_ceil(THREADS / 4), THREADS);
        // SAFETY: the sums have no gaps, and the first kernel has written every term.
        unsafe { stream.launch(&program, c"add_up", grid, args) }
    }
}

/// Runs `write`, which cannot see the device's record of a bad index, and undoes what it did to the contiguous f32
/// `sums` if there was one. Otherwise nothing is copied.
pub(super) fn unless_faulted(
    ctx: &Context,
    stream: &Arc<Stream>,
    sums: &Tensor,
    write: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (count, blocks) = (sums.numel(), 32);
    let shelter = ctx.empty(&[count + blocks], DType::F32)?;
    let launch = |entry| {
        let args: &[&dyn Arg] =
            &[&sums.address_mut(stream)?, &shelter.address_mut(stream)?, &count, &stream.fault_site(OP)];
        // SAFETY: the shelter has room for the sums, and for a word for each block.
        unsafe { stream.launch(&Program::new(&SHELTER), entry, Grid::early(blocks, THREADS), args) }
    };
    launch(c"put_away").and_then(|()| write()).and_then(|()| launch(c"put_back"))
}
