//! Each task owns a tile of the result and sums its whole depth in order, so threads never change the bits.

use std::ops::Range;

use backfuse_cpu::{
    Floats, Matrix, MatrixMut, parallel,
    product::{Left, OUTER_MULTIPLE, Packing, Product, panel_width, transpose},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Reader, Result};

use crate::{Destination, Epilogue, Operand};

// The largest tile, and the words of depth packed at a time. Larger tiles repack their operands less often.
const TILE_ROWS: usize = 528;
const TILE_COLS: usize = 384;
const SLAB_WORDS: usize = 288;

/// Multiply-adds that cost about as much as touching one element.
const PRODUCTS_PER_ELEMENT: usize = 16;

pub fn product(ctx: &Context, left: &Operand, right: &Operand, to: Destination<'_>) -> Result<()> {
    let out = to.out;
    let (batch, rows, depth, cols) =
        (left.tensor.shape()[0], left.tensor.shape()[1], left.tensor.shape()[2], out.shape()[1]);
    let work =
        out.numel().saturating_mul(depth) / PRODUCTS_PER_ELEMENT + left.tensor.numel() + right.tensor.numel();
    let workers = parallel::workers(work);
    let plan = Plan::new(Packing::for_dtype(left.tensor.dtype()), [batch, rows, depth, cols], workers);
    let share = parallel::scratch_len(&plan.scratch_lens());
    let workers = workers.min(to.workspace / (4 * share)).max(1);
    let scratch = ctx.empty(&[workers, share], DType::F32)?;
    let bias = if let Epilogue::Bias(bias) = to.epilogue { Some(bias.read()?) } else { None };
    let (bias, accumulate) = (bias.as_ref().map(Reader::floats), matches!(to.epilogue, Epilogue::Accumulate));
    let stores = if accumulate { Stores::Cached } else { Stores::for_output(out.bytes()) };
    let (left_data, right_data, mut out) = (left.tensor.read()?, right.tensor.read()?, out.write()?);
    let tiles = out.matrix().bands(rows).flat_map(|(first, matrix)| {
        matrix.tiles(plan.height, plan.width).map(move |tile| (first / rows, tile))
    });
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tiles,
        |scratch, (index, (row, col, tile))| {
            let left = Strip::new(left, left_data.floats(), index, !left.transposed, row..row + tile.rows());
            let right =
                Strip::new(right, right_data.floats(), index, right.transposed, col..col + tile.cols());
            let sums = plan.sum_tile(scratch, &left, &right, [tile.rows(), tile.cols()]);
            simd::run(stores, Finish { sums, bias: bias.map(|bias| bias.skip(col)), accumulate, tile });
        },
    );
    Ok(())
}

struct Plan {
    packing: Packing,
    height: usize,
    width: usize,
    depth: usize,
    /// Elements of depth packed at a time.
    slab: usize,
}

impl Plan {
    fn new(packing: Packing, [batch, rows, depth, cols]: [usize; 4], workers: usize) -> Plan {
        let (mut down, mut across) = (rows.div_ceil(TILE_ROWS), cols.div_ceil(TILE_COLS));
        // With few tiles, cut the longer side until every thread gets as many.
        while batch * down * across < 8 * workers && !(batch * down * across).is_multiple_of(workers) {
            if rows / down >= cols / across { down += 1 } else { across += 1 }
        }
        let slabs = packing.words(depth).div_ceil(SLAB_WORDS);
        Plan {
            packing,
            height: rows.div_ceil(down).next_multiple_of(6),
            width: cols.div_ceil(across).next_multiple_of(OUTER_MULTIPLE),
            depth,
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
        left: &Strip<'_>,
        right: &Strip<'_>,
        [rows, cols]: [usize; 2],
    ) -> Matrix<'a> {
        let [sums, left_words, panel, panel_rows] = parallel::carve(scratch, self.scratch_lens());
        let (packing, panel_pitch) = (self.packing, panel_width());
        for start in (0..self.depth).step_by(self.slab) {
            let slab = start..self.depth.min(start + self.slab);
            let depth = packing.words(slab.len());
            let left = if left.runs_along_depth {
                packing.pack_rows(left.block(0..rows, &slab), left_words, self.row_pitch());
                Left::rows(left_words, self.row_pitch())
            } else {
                packing.pack_steps(left.block(0..rows, &slab), left_words, self.step_pitch());
                Left::steps(left_words, self.step_pitch())
            };
            for col in (0..cols).step_by(panel_pitch) {
                let panel_cols = panel_pitch.min(cols - col);
                let source = right.block(col..col + panel_cols, &slab);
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
                    accumulate: start > 0,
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

/// The rows of the left operand, or the columns of the right, that one tile needs.
struct Strip<'a> {
    data: Floats<'a>,
    pitch: usize,
    runs_along_depth: bool,
    first: usize,
}

impl<'a> Strip<'a> {
    fn new(
        operand: &Operand,
        data: Floats<'a>,
        index: usize,
        runs_along_depth: bool,
        outer: Range<usize>,
    ) -> Self {
        Strip {
            data: data.skip(index * operand.tensor.strides()[0]),
            pitch: operand.pitch,
            runs_along_depth,
            first: outer.start,
        }
    }

    fn block(&self, outer: Range<usize>, depth: &Range<usize>) -> Matrix<'a> {
        let outer = self.first + outer.start..self.first + outer.end;
        let whole = Matrix { data: self.data, rows: 0, cols: 0, pitch: self.pitch };
        if self.runs_along_depth {
            whole.block(outer, depth.clone())
        } else {
            whole.block(depth.clone(), outer)
        }
    }
}
