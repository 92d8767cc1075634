//! Scores are computed transposed, one row for each key and one lane for each query. Softmax then needs no
//! sums across lanes, and only the small block of queries is ever transposed.

mod backward;
mod forward;

pub use backward::backward;
pub use forward::forward;

use std::{f32::consts::LOG2_E, ops::Range};

use backfuse_cpu::{
    Matrix, parallel,
    product::{Left, OUTER_MULTIPLE, Packing, Product, transpose},
    simd::{Simd, Vectors, Wide},
};
use backfuse_tensor::{Reader, Result, Tensor};

use crate::Problem;

// One tile of scores, which stays in the first-level cache.
const QUERIES: usize = 64;
const KEYS: usize = 96;

/// `[batch, heads, tokens, size]` with a dense last axis.
struct Heads<'a>(&'a Tensor, Reader<'a>);

impl<'a> Heads<'a> {
    fn new(tensor: &'a Tensor) -> Result<Self> {
        Ok(Heads(tensor, tensor.read()?))
    }

    fn tokens(&self, batch: usize, head: usize, tokens: Range<usize>) -> Matrix<'_> {
        let strides = self.0.strides();
        let data = self.1.floats().skip(batch * strides[0] + head * strides[1] + tokens.start * strides[2]);
        Matrix { data, rows: tokens.len(), cols: self.0.shape()[3], pitch: strides[2] }
    }
}

/// A result as `[batch * tokens, heads * size]`.
fn merge_heads(result: &Tensor) -> Result<Tensor> {
    let shape = result.shape();
    result.transpose(1, 2)?.view(&[shape[0] * shape[2], shape[1] * shape[3]])
}

/// The sizes of packed operands, and the products that both passes make of them.
#[derive(Clone, Copy)]
struct Tiles<'a> {
    problem: &'a Problem,
    packing: Packing,
    /// Of the rows form of heads.
    row_pitch: usize,
    /// Of the steps form of heads, and of f32 sums of heads.
    step_pitch: usize,
}

impl<'a> Tiles<'a> {
    fn new(problem: &'a Problem) -> Self {
        let (packing, size) = (Packing::for_dtype(problem.inputs[0].dtype()), problem.size);
        Tiles {
            problem,
            packing,
            row_pitch: packing.words(size).next_multiple_of(16),
            step_pitch: size.next_multiple_of(OUTER_MULTIPLE),
        }
    }

    fn workers(&self, tasks: usize) -> usize {
        parallel::workers(self.problem.inputs[0].numel().saturating_mul(1 + self.problem.keys / 8)).min(tasks)
    }

    /// The length of the steps form of `tokens` heads.
    fn steps_len(&self, tokens: usize) -> usize {
        self.packing.words(tokens + 1) * self.step_pitch
    }

    fn query_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        blocks(self.problem.queries, QUERIES)
    }

    /// The keys that any of `queries` sees.
    fn key_blocks(&self, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        blocks(queries.end.saturating_add_signed(self.problem.reach).min(self.problem.keys), KEYS)
    }

    /// Packs a block of queries as the right operand of [`Tiles::score`].
    fn pack_across(&self, queries: Matrix<'_>, staging: &mut [f32], across: &mut [f32]) {
        self.packing.pack_rows(queries, staging, self.row_pitch);
        transpose(
            (staging, self.row_pitch),
            (across, QUERIES),
            queries.rows,
            self.packing.words(queries.cols),
        );
    }

    /// `tile = key_rows[keys] · across`.
    fn score(&self, key_rows: &[f32], keys: &Range<usize>, across: &[f32], queries: usize, tile: &mut [f32]) {
        self.packing.multiply(Product {
            left: Left::rows(&key_rows[keys.start * self.row_pitch..], self.row_pitch),
            right: (across, QUERIES),
            out: (tile, QUERIES),
            rows: keys.len(),
            cols: queries,
            depth: self.packing.words(self.problem.size),
            accumulate: false,
        });
    }

    /// `sums[..rows] += weights · steps[tokens]`.
    fn add_weighted(
        &self,
        weights: Left<'_>,
        rows: usize,
        steps: &[f32],
        tokens: &Range<usize>,
        sums: &mut [f32],
    ) {
        self.packing.multiply(Product {
            left: weights,
            right: (&steps[self.packing.words(tokens.start) * self.step_pitch..], self.step_pitch),
            out: (sums, self.step_pitch),
            rows,
            cols: self.problem.size,
            depth: self.packing.words(tokens.len()),
            accumulate: true,
        });
    }

    fn exponents<'t>(&self, tile: &'t [f32], queries: &Range<usize>, keys: &Range<usize>) -> Exponents<'t> {
        let first_hidden = queries.start as isize + self.problem.reach + 1 - keys.start as isize;
        Exponents {
            tile,
            keys: keys.len(),
            queries: queries.len(),
            first_hidden,
            scale: self.problem.scale * LOG2_E,
        }
    }
}

fn blocks(count: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(len).map(move |start| start..count.min(start + len))
}

/// A tile of scores, read as powers of two.
#[derive(Clone, Copy)]
struct Exponents<'a> {
    tile: &'a [f32],
    keys: usize,
    queries: usize,
    /// The first of the tile's keys that its first query does not see.
    first_hidden: isize,
    scale: f32,
}

impl Exponents<'_> {
    /// For `key` and the queries from `query` on; -∞ where the key is hidden or past the tile's end.
    #[inline(always)]
    fn get<S: Simd>(&self, vectors: Vectors<S>, key: usize, query: usize) -> Wide<S> {
        let hidden = vectors.splat(f32::NEG_INFINITY);
        if key >= self.keys {
            return hidden;
        }
        let exponents = vectors.block(key * QUERIES + query).load(self.tile) * self.scale;
        let blind_lanes = key as isize - self.first_hidden + 1 - query as isize;
        if blind_lanes > 0 {
            vectors.lane_numbers().if_below(blind_lanes as f32, hidden, exponents)
        } else {
            exponents
        }
    }
}
