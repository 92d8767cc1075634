//! Each task owns a tile of the result and sums its whole depth in order, so threads never change the bits.

use std::ops::Range;

use backfuse_cpu::{
    Floats, Matrix, MatrixMut, parallel,
    product::{Left, OUTER_MULTIPLE, Packing, Product, panel_width, transpose},
    simd::{self, Kernel, Level, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Reader, Result, Tensor};

use crate::{Destination, Epilogue, Operand};

/// The largest tile's rows and columns, and the words of depth packed at a time. Larger tiles repack their operands
/// less often, but processors from before AVX512-BF16 lose more to their smaller or slower caches.
fn largest_tile() -> [usize; 3] {
    if Level::current().native_bf16() { [528, 384, 288] } else { [264, 576, 192] }
}

/// Multiply-adds that cost about as much as touching one element.
const PRODUCTS_PER_ELEMENT: usize = 16;

pub fn product(ctx: &Context, left: &Operand, right: &Operand, to: Destination<'_>) -> Result<()> {
    let out = to.out;
    let (batch, rows, depth, cols) =
        (left.tensor.shape()[0], left.tensor.shape()[1], left.tensor.shape()[2], out.shape()[1]);
    let (left_data, right_data, mut out) = (left.tensor.read()?, right.tensor.read()?, out.write()?);
    let strip = |operand: &Operand, data, index: usize, runs_along_depth| Strip {
        data: Floats::skip(data, index * operand.tensor.strides()[0]),
        pitch: operand.pitch,
        runs_along_depth,
    };
    let problems = out.matrix().bands(rows).enumerate().map(|(index, (_, out))| {
        let left = strip(left, left_data.floats(), index, !left.transposed);
        let right = strip(right, right_data.floats(), index, right.transposed);
        Problem { terms: [Some(Term { left, right, depth }), None], out }
    });
    let work = Work {
        inputs: [&left.tensor, &right.tensor],
        largest: [rows, depth, cols],
        count: batch,
        mean_depth: depth,
    };
    solve(ctx, work, problems, to)
}

/// A sum of products. With no depth, it gives zeros.
pub struct Problem<'a> {
    pub terms: [Option<Term<'a>>; 2],
    pub out: MatrixMut<'a>,
}

#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub left: Strip<'a>,
    pub right: Strip<'a>,
    pub depth: usize,
}

/// What a list of problems amounts to.
pub struct Work<'a> {
    pub inputs: [&'a Tensor; 2],
    /// Rows, depth and columns, each at least 1.
    pub largest: [usize; 3],
    /// How many of the largest would be as much work.
    pub count: usize,
    pub mean_depth: usize,
}

/// `problems` hold the parts of `to.out`.
pub fn solve<'a>(
    ctx: &Context,
    Work { inputs, largest: [rows, depth, cols], count, mean_depth }: Work<'_>,
    problems: impl Iterator<Item = Problem<'a>> + Send,
    to: Destination<'_>,
) -> Result<()> {
    let products = to.out.numel().saturating_mul(mean_depth.max(PRODUCTS_PER_ELEMENT));
    let workers = parallel::workers(products / PRODUCTS_PER_ELEMENT + inputs[0].numel() + inputs[1].numel());
    let plan = Plan::new(Packing::for_dtype(inputs[0].dtype()), [count, rows, depth, cols], workers);
    let share = parallel::scratch_len(&plan.scratch_lens());
    let workers = workers.min(to.workspace / (4 * share)).max(1);
    let scratch = ctx.empty(&[workers, share], DType::F32)?;
    let bias = if let Epilogue::Bias(bias) = to.epilogue { Some(bias.read()?) } else { None };
    let (bias, accumulate) = (bias.as_ref().map(Reader::floats), matches!(to.epilogue, Epilogue::Accumulate));
    let stores = if accumulate { Stores::Cached } else { Stores::for_output(to.out.bytes()) };
    let tiles = problems.flat_map(|Problem { terms, out }| {
        let height = out.rows().div_ceil(out.rows().div_ceil(plan.height).max(1)).next_multiple_of(6);
        out.tiles(height, plan.width).map(move |(row, col, tile)| (terms, [row, col], tile))
    });
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tiles,
        |scratch, (terms, [row, col], tile)| {
            let sums = plan.sum_tile(scratch, terms, [row..row + tile.rows(), col..col + tile.cols()]);
            simd::run(stores, Finish { sums, bias: bias.map(|bias| bias.skip(col)), accumulate, tile });
        },
    );
    Ok(())
}

struct Plan {
    packing: Packing,
    height: usize,
    width: usize,
    /// Elements of depth packed at a time.
    slab: usize,
}

impl Plan {
    fn new(packing: Packing, [batch, rows, depth, cols]: [usize; 4], workers: usize) -> Plan {
        let [tile_rows, tile_cols, slab_words] = largest_tile();
        let (mut down, mut across) = (rows.div_ceil(tile_rows), cols.div_ceil(tile_cols));
        // With few tiles, cut the longer side until every thread gets as many.
        while batch * down * across < 8 * workers && !(batch * down * across).is_multiple_of(workers) {
            if rows / down >= cols / across { down += 1 } else { across += 1 }
        }
        let slabs = packing.words(depth).div_ceil(slab_words);
        Plan {
            packing,
            height: rows.div_ceil(down).next_multiple_of(6),
            width: cols.div_ceil(across).next_multiple_of(OUTER_MULTIPLE),
            slab: depth.div_ceil(slabs).next_multiple_of(32),
        }
    }

    /// An odd number of cache lines, so that packed rows spread over the cache's sets.
    fn row_pitch(&self) -> usize {
        self.packing.words(self.slab) | 16
    }

    fn step_pitch(&self) -> usize {
        self.height.next_multiple_of(OUTER_MULTIPLE) | 16
    }

    fn sums_pitch(&self) -> usize {
        self.width | 16
    }

    /// The sums, the left operand, one panel of the right, and that panel before it is transposed.
    fn scratch_lens(&self) -> [usize; 4] {
        let panel = panel_width() * self.row_pitch();
        [self.height * self.sums_pitch(), self.step_pitch() * self.row_pitch(), panel, panel]
    }

    fn sum_tile<'a>(
        &self,
        scratch: &'a mut [f32],
        terms: [Option<Term<'_>>; 2],
        [tile_rows, tile_cols]: [Range<usize>; 2],
    ) -> Matrix<'a> {
        let [sums, left_words, panel, panel_rows] = parallel::carve(scratch, self.scratch_lens());
        let (packing, panel_pitch) = (self.packing, panel_width());
        let (rows, cols) = (tile_rows.len(), tile_cols.len());
        let slabs = terms.into_iter().flatten().flat_map(|term @ Term { depth, .. }| {
            (0..depth).step_by(self.slab).map(move |start| (term, start..depth.min(start + self.slab)))
        });
        if slabs.clone().next().is_none() {
            sums.fill(0.0);
        }
        for (index, (Term { left, right, .. }, slab)) in slabs.enumerate() {
            let depth = packing.words(slab.len());
            let left = if left.runs_along_depth {
                packing.pack_rows(left.block(tile_rows.clone(), &slab), left_words, self.row_pitch());
                Left::rows(left_words, self.row_pitch())
            } else {
                packing.pack_steps(left.block(tile_rows.clone(), &slab), left_words, self.step_pitch());
                Left::steps(left_words, self.step_pitch())
            };
            for col in (0..cols).step_by(panel_pitch) {
                let panel_cols = panel_pitch.min(cols - col);
                let source = right.block(tile_cols.start + col..tile_cols.start + col + panel_cols, &slab);
                if right.runs_along_depth {
                    packing.pack_rows(source, panel_rows, self.row_pitch());
                    transpose((panel_rows, self.row_pitch()), (panel, panel_pitch), panel_cols, depth);
                } else {
                    packing.pack_steps(source, panel, panel_pitch);
                }
                let (right, out) = ((&*panel, panel_pitch), (&mut sums[col..], self.sums_pitch()));
                packing.multiply(Product {
                    left,
                    right,
                    out,
                    rows,
                    cols: panel_cols,
                    depth,
                    accumulate: index > 0,
                });
            }
        }
        Matrix { data: Floats::from(&*sums), rows, cols, pitch: self.sums_pitch() }
    }
}

/// The epilogue, and the rounding.
struct Finish<'a> {
    sums: Matrix<'a>,
    bias: Option<Floats<'a>>,
    accumulate: bool,
    tile: MatrixMut<'a>,
}

impl Kernel for Finish<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        for row in 0..self.tile.rows() {
            let sums = self.sums.row(row);
            vectors.output_blocks(
                &mut self.tile.row(row),
                #[inline(always)]
                |block, out| {
                    let mut value = block.load(sums);
                    if let Some(addend) = if self.accumulate { Some(out.read()) } else { self.bias } {
                        value += block.load(addend);
                    }
                    block.emit(out, value);
                },
            );
        }
    }
}

/// An operand, seen as the rows of a left one or the columns of a right one.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub data: Floats<'a>,
    pub pitch: usize,
    pub runs_along_depth: bool,
}

impl<'a> Strip<'a> {
    fn block(&self, outer: Range<usize>, depth: &Range<usize>) -> Matrix<'a> {
        let whole = Matrix { data: self.data, rows: 0, cols: 0, pitch: self.pitch };
        if self.runs_along_depth {
            whole.block(outer, depth.clone())
        } else {
            whole.block(depth.clone(), outer)
        }
    }
}
