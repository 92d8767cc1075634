//! Scores are computed transposed, one row for each key and one lane for each query. Softmax then needs no
//! sums across lanes, and only the small block of queries is ever transposed.

mod backward;
mod forward;
mod scores;

pub use backward::backward;
pub use forward::forward;

use std::ops::Range;

use backfuse_cpu::{
    Matrix, MatrixMut, parallel,
    product::{Left, OUTER_MULTIPLE, Packing, Product, transpose},
};
use backfuse_tensor::{Reader, Result, Tensor};

use crate::{Problem, Sequence};
use scores::Tile;

// One tile of scores, which stays in the first-level cache.
const QUERIES: usize = 64;
const KEYS: usize = 96;

/// A head that is split among threads is cut every so many tokens: a multiple of both sides of a tile, and enough
/// to hide the packing of the other side.
const PIECE: usize = 192;

/// `[batch, heads, tokens, size]` with a dense last axis.
struct Heads<'a>(&'a Tensor, Reader<'a>);

impl<'a> Heads<'a> {
    fn new(tensor: &'a Tensor) -> Result<Self> {
        Ok(Heads(tensor, tensor.read()?))
    }

    /// `tokens` counts from `first`.
    fn tokens(&self, batch: usize, head: usize, first: usize, tokens: &Range<usize>) -> Matrix<'_> {
        let strides = self.0.strides();
        let start = batch * strides[0] + head * strides[1] + (first + tokens.start) * strides[2];
        let data = self.1.floats().skip(if tokens.is_empty() { 0 } else { start });
        Matrix { data, rows: tokens.len(), cols: self.0.shape()[3], pitch: strides[2] }
    }
}

/// A result as `[batch * tokens, heads * size]`.
fn merge_heads(result: &Tensor) -> Result<Tensor> {
    let shape = result.shape();
    result.transpose(1, 2)?.view(&[shape[0] * shape[2], shape[1] * shape[3]])
}

/// Cuts merged heads into a matrix for each sequence, in the order of `sequences`.
fn by_sequence<'a>(
    mut rest: MatrixMut<'a>,
    sequences: &[Sequence],
    tokens: fn(&Sequence) -> &Range<usize>,
) -> Vec<MatrixMut<'a>> {
    let mut order = Vec::from_iter(0..sequences.len());
    order.sort_by_key(|&at| (sequences[at].batch, tokens(&sequences[at]).start));
    let mut parts = Vec::new();
    for at in order {
        let part;
        (part, rest) = rest.split_rows(tokens(&sequences[at]).len());
        parts.push((at, part));
    }
    parts.sort_by_key(|&(at, _)| at);
    parts.into_iter().map(|(_, part)| part).collect()
}

/// The inputs, the sizes of packed operands, and the products that both passes make of them.
struct Tiles<'a> {
    problem: &'a Problem<'a>,
    q: Heads<'a>,
    k: Heads<'a>,
    v: Heads<'a>,
    mask: Option<Reader<'a>>,
    sequences: Vec<Sequence>,
    packing: Packing,
    /// Of the rows form of heads.
    row_pitch: usize,
    /// Of the steps form of heads, and of f32 sums of heads.
    step_pitch: usize,
    /// Of the longest sequence.
    most_keys: usize,
    /// The sum of [`cost`] over all sequences and heads.
    cost: usize,
    workers: usize,
}

/// Roughly how many scores a head has.
fn cost(sequence: &Sequence) -> usize {
    sequence.queries.len() * sequence.keys.len().min((sequence.high - sequence.low) as usize + KEYS)
}

impl<'a> Tiles<'a> {
    fn new(problem: &'a Problem<'a>) -> Result<Self> {
        let ([q, k, v], sequences) = (&problem.inputs, problem.sequences());
        let (packing, size) = (Packing::for_dtype(q.dtype()), problem.size.max(problem.value_size));
        let cost = sequences.iter().map(cost).sum::<usize>().saturating_mul(problem.heads);
        Ok(Tiles {
            problem,
            q: Heads::new(q)?,
            k: Heads::new(k)?,
            v: Heads::new(v)?,
            mask: problem.mask.as_ref().map(Tensor::read).transpose()?,
            packing,
            row_pitch: packing.words(size).next_multiple_of(16),
            step_pitch: size.next_multiple_of(OUTER_MULTIPLE),
            most_keys: sequences.iter().map(|sequence| sequence.keys.len()).max().unwrap_or(0),
            sequences,
            cost,
            workers: parallel::workers((cost / 8).saturating_mul(size).saturating_add(q.numel())),
        })
    }

    /// The tokens in a piece of work that costs `cost` in all, so that each thread gets several pieces.
    fn piece(&self, tokens: usize, cost: usize) -> usize {
        let pieces =
            if self.workers == 1 { 1 } else { cost.div_ceil(self.cost.div_ceil(4 * self.workers).max(1)) };
        tokens.div_ceil(pieces.max(1)).max(1).next_multiple_of(PIECE)
    }

    /// The length of the steps form of `tokens` heads.
    fn steps_len(&self, tokens: usize) -> usize {
        self.packing.words(tokens + 1) * self.step_pitch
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

    /// `tile = key_rows[keys] · across`, which was packed from `queries`.
    fn score(
        &self,
        key_rows: &[f32],
        keys: &Range<usize>,
        across: &[f32],
        queries: Matrix<'_>,
        tile: &mut [f32],
    ) {
        self.packing.multiply(Product {
            left: Left::rows(&key_rows[keys.start * self.row_pitch..], self.row_pitch),
            right: (across, QUERIES),
            out: (tile, QUERIES),
            rows: keys.len(),
            cols: queries.rows,
            depth: self.packing.words(queries.cols),
            accumulate: false,
        });
    }

    /// `sums[..rows, ..cols] += weights · steps[tokens]`.
    fn add_weighted(
        &self,
        weights: Left<'_>,
        [rows, cols]: [usize; 2],
        steps: &[f32],
        tokens: &Range<usize>,
        sums: &mut [f32],
    ) {
        self.packing.multiply(Product {
            left: weights,
            right: (&steps[self.packing.words(tokens.start) * self.step_pitch..], self.step_pitch),
            out: (sums, self.step_pitch),
            rows,
            cols,
            depth: self.packing.words(tokens.len()),
            accumulate: true,
        });
    }

    /// The tiles in which `queries` see any of `keys`. Each comes with its place among `keys`.
    fn row_of_tiles<'t>(
        &'t self,
        (sequence, head): (&'t Sequence, usize),
        queries: Range<usize>,
        keys: &Range<usize>,
    ) -> impl Iterator<Item = (Tile<'t>, Range<usize>)> + use<'t, 'a> {
        let (seen, first) = (from_whole(sequence.keys_for(&queries), KEYS), keys.start);
        blocks(seen.start.max(first)..seen.end.min(keys.end), KEYS).map(move |keys| {
            let (place, mask, queries) =
                (keys.start - first..keys.end - first, self.mask.as_ref(), queries.clone());
            (Tile { problem: self.problem, mask, sequence, head, queries, keys }, place)
        })
    }
}

/// `range` from a multiple of `len` on. Tiles then fall alike however a head is split, and so do their sums.
fn from_whole(range: Range<usize>, len: usize) -> Range<usize> {
    if range.is_empty() { 0..0 } else { range.start / len * len..range.end }
}

fn blocks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
