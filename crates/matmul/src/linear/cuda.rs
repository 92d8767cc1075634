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

/// One pass over a wide matrix, for a projection, a reduction or both.
pub(super) struct Thin {
    rank: usize,
    projects: bool,
    reduces: bool,
    /// Whether the factor and the sums lie in memory as `[rank, width]`.
    rank_first: bool,
}

/// A program for each regime of this module's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [(24, true, false, true), (8, true, true, false), (LARGEST_RANK, false, true, true)];
    let thin =
        regimes.into_iter().filter(|_| dtype != DType::F32).map(|(rank, projects, reduces, rank_first)| {
            Thin { rank, projects, reduces, rank_first }.program([dtype, DType::I32])
        });
    thin.chain([Program::new(&SHELTER)]).collect()
}

impl Thin {
    /// `None` for what the kernel does not do.
    pub fn new(
        wide: &Tensor,
        projection: Option<&Projection>,
        reduction: Option<&Reduction>,
    ) -> Option<Thin> {
        let (factor, sums) = (projection.map(|it| &it.factor), reduction.map(|it| &it.sums));
        let model = sums.or(factor)?;
        let (rank, rank_first) = (model.shape()[model.rank() - 1], !model.is_contiguous());
        let plan = Thin { rank, projects: factor.is_some(), reduces: sums.is_some(), rank_first };
        let is_possible = wide.dtype() != DType::F32 && wide.numel() > 0 && model.numel() > 0;
        let fits =
            rank.is_multiple_of(4) && rank <= LARGEST_RANK && wide.shape().iter().all(|&len| len < 1 << 30);
        (is_possible && fits && plan.ring().0 >= 2).then_some(plan)
    }

    /// The rows and columns of one step.
    fn step(&self) -> [usize; 2] {
        if self.reduces { [32, 256] } else { [64, 128] }
    }

    /// The stages that fit on every card, and the shared memory that they take.
    fn ring(&self) -> (usize, usize) {
        let ([rows, cols], rank) = (self.step(), self.rank.next_multiple_of(16));
        let bytes = |height: usize, width: usize| 2 * height * (width + 8);
        let factor = if self.rank_first { bytes(rank, cols) } else { bytes(cols, rank) };
        let (fixed, stage) = match self.reduces {
            true => (usize::from(self.projects) * factor, bytes(rows, cols) + bytes(rows, rank)),
            false => (0, bytes(rows, cols) + factor),
        };
        let stages = (((99 << 10) - fixed) / stage).min(4);
        (stages, fixed + stages * stage)
    }

    fn program(&self, [dtype, index]: [DType; 2]) -> Program {
        let ([rows, cols], (stages, shared_memory)) = (self.step(), self.ring());
        (Program::new(&THIN).dtype("T", dtype).dtype("Index", index))
            .number("FORM", if self.reduces { Form::Depth } else { Form::Rows } as usize)
            .number("TILE_ROWS", if self.reduces { cols } else { rows })
            .number("TILE_COLS", self.rank.next_multiple_of(16))
            .number("STEP_ROWS", rows)
            .number("STEP_COLS", cols)
            .number("PROJECTS", self.projects)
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
        let program =
            self.program([wide.dtype(), groups.map_or(DType::I32, |groups| groups.tensor().dtype())]);
        let across = width.div_ceil(step_cols);
        // Without groups, a reduction cuts the rows into enough even ones to fill the card.
        let count = match groups {
            Some(groups) => groups.tensor().numel(),
            None if self.reduces => {
                (stream.gpu().specs().processors / across).clamp(1, rows.div_ceil(step_rows))
            }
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
        let room =
            |wanted: bool, shape: [usize; 3]| wanted.then(|| ctx.empty(&shape, DType::F32)).transpose();
        let projected = room(self.projects && self.reduces, [across, rows, self.rank])?;
        let reduced = room(self.reduces, [count, width, self.rank])?;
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
        let args: &[&dyn Arg] = &[
            &problem,
            &wide.rows_arg(stream)?,
            &factor_arg,
            &Tensor::optional_rows_arg(thin.as_ref(), stream)?,
            &results,
        ];
        let blocks = if self.reduces { count * across } else { (rows / step_rows + count + 1).min(rows) };
        let grid = Grid { shared_memory: self.ring().1, ..Grid::early(blocks, THREADS) };
        // SAFETY: inputs have dense rows aligned to 16 bytes, results have room, and the groups have been checked.
        unsafe { stream.launch(&program, c"thin_products", grid, args) }?;

        let Some(Reduction { sums, .. }) = reduction else { return Ok(()) };
        let terms = [across, if groups.is_some() { 1 } else { count }];
        let lens = [usize::from(self.projects) * rows * self.rank, sums.numel()];
        let args: &[&dyn Arg] =
            &[&results, &sums.address_mut(stream)?, &self.rank, &(lens, terms), &stream.fault_site(OP)];
        let grid = Grid::early(((lens[0] + lens[1]) / 4).div_ceil(THREADS / 4), THREADS);
        // SAFETY: the sums have no gaps, and the partial results hold `terms` runs of these lengths.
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
