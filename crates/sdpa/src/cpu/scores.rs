//! From a tile of scores to the exponents of its softmax: the scale, the cap, the mask and the window.

use std::{f32::consts::LOG2_E, ops::Range};

use backfuse_cpu::{
    FloatsMut,
    product::transpose,
    simd::{self, Kernel, Simd, Stores, Vectors, Wide},
};
use backfuse_tensor::{Reader, Tensor};

use super::{KEYS, QUERIES};
use crate::{Problem, Sequence};

/// Where a tile lies. Its queries and keys count from the sequence's start.
pub struct Tile<'a> {
    pub problem: &'a Problem<'a>,
    pub mask: Option<&'a Reader<'a>>,
    pub sequence: &'a Sequence,
    pub head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// A tile of scores, read as powers of two.
#[derive(Clone, Copy)]
pub struct Exponents<'a> {
    tile: &'a [f32],
    pub keys: usize,
    pub queries: usize,
    scale: f32,
    /// The softcap's derivative at each score.
    slopes: Option<&'a [f32]>,
    /// For each score, 1 if dropout keeps it and 0 if not.
    kept: Option<&'a [f32]>,
}

impl Exponents<'_> {
    /// For `key` and the queries from `query` on; -∞ where the key is hidden or past the tile's end.
    #[inline(always)]
    pub fn get<S: Simd>(&self, vectors: Vectors<S>, key: usize, query: usize) -> Wide<S> {
        match key < self.keys {
            true => vectors.block(key * QUERIES + query).load(self.tile) * self.scale,
            false => vectors.splat(f32::NEG_INFINITY),
        }
    }

    /// `value`, or zero where dropout drops the score.
    #[inline(always)]
    pub fn if_kept<S: Simd>(&self, vectors: Vectors<S>, key: usize, query: usize, value: Wide<S>) -> Wide<S> {
        match self.kept {
            Some(kept) if key < self.keys => value * vectors.block(key * QUERIES + query).load(kept),
            _ => value,
        }
    }

    /// A gradient by the capped scores as one by the scores.
    #[inline(always)]
    pub fn uncapped<S: Simd>(&self, vectors: Vectors<S>, key: usize, query: usize, grad: Wide<S>) -> Wide<S> {
        match self.slopes {
            Some(slopes) => grad * vectors.block(key * QUERIES + query).load(slopes),
            None => grad,
        }
    }
}

impl Tile<'_> {
    /// What [`Tile::exponents`] needs to spare.
    pub const SPARE: usize = 3 * KEYS * QUERIES;

    pub fn exponents<'t>(&self, scores: &'t mut [f32], spare: &'t mut [f32]) -> Exponents<'t> {
        let (Tile { problem, sequence, queries, keys, .. }, len) = (self, KEYS * QUERIES);
        let (biases, spare) = spare.split_at_mut(len);
        let (slopes, kept) = spare.split_at_mut(len);
        if let Some((mask, reader)) = problem.mask.as_ref().zip(self.mask) {
            simd::run(Stores::Cached, ReadMask { tile: self, mask, reader, rows: slopes });
            transpose((slopes, KEYS), (biases, QUERIES), queries.len(), keys.len());
        }
        let is_all_seen = keys.start as isize >= queries.end as isize - 1 + sequence.low
            && keys.end as isize - 1 <= queries.start as isize + sequence.high;
        let is_plain = is_all_seen && problem.mask.is_none() && problem.softcap.is_none();
        if !is_plain {
            simd::run(Stores::Cached, Adjust { tile: self, scores, biases, slopes });
        }
        if problem.dropout.is_some() {
            simd::run(Stores::Cached, Draw { tile: self, kept });
        }
        Exponents {
            tile: scores,
            keys: keys.len(),
            queries: queries.len(),
            scale: if is_plain { problem.scale * LOG2_E } else { 1.0 },
            slopes: problem.softcap.map(|_| &*slopes),
            kept: problem.dropout.map(|_| &*kept),
        }
    }

    /// Of its first query and key, among all packed sequences.
    fn corner(&self) -> [usize; 2] {
        [self.sequence.queries.start + self.queries.start, self.sequence.keys.start + self.keys.start]
    }
}

/// The tile's part of the mask as numbers to add, in a row for each query.
struct ReadMask<'a> {
    tile: &'a Tile<'a>,
    mask: &'a Tensor,
    reader: &'a Reader<'a>,
    rows: &'a mut [f32],
}

impl Kernel for ReadMask<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let ReadMask { tile, mask, reader, rows } = self;
        let (strides, [query, key]) = (mask.strides(), tile.corner());
        let place = [tile.sequence.batch, tile.head, query, key];
        let first = place.iter().zip(strides).map(|(index, stride)| index * stride).sum::<usize>();
        let (bias, keys) =
            (|attends: u8| if attends == 0 { f32::NEG_INFINITY } else { 0.0 }, tile.keys.len());
        let (bytes, floats) = (reader.bytes(), mask.dtype().is_float().then(|| reader.floats()));
        for (query, row) in rows.chunks_mut(KEYS).take(tile.queries.len()).enumerate() {
            let (row, first) = (&mut row[..keys], first + query * strides[2]);
            let places = (0..).map(|key| first + key * strides[3]);
            match (floats, strides[3]) {
                (None, 1) => row.iter_mut().zip(&bytes[first..]).for_each(|(to, &from)| *to = bias(from)),
                (None, _) => row.iter_mut().zip(places).for_each(|(to, at)| *to = bias(bytes[at])),
                (Some(floats), 1) => vectors.convert(floats.skip(first), 1.0, &mut FloatsMut::from(row)),
                (Some(floats), _) => row.iter_mut().zip(places).for_each(|(to, at)| *to = floats.get(at)),
            }
        }
    }
}

/// Turns scores into exponents where they lie.
struct Adjust<'a> {
    tile: &'a Tile<'a>,
    scores: &'a mut [f32],
    biases: &'a [f32],
    slopes: &'a mut [f32],
}

impl Kernel for Adjust<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let Tile { problem, sequence, queries, keys, .. } = self.tile;
        let (hidden, lowest) = (vectors.splat(f32::NEG_INFINITY), vectors.splat(f32::MIN));
        for (row, key) in keys.clone().enumerate() {
            for query in (0..queries.len()).step_by(Vectors::<S>::LANES) {
                let lanes = vectors.block(row * QUERIES + query);
                let scores = lanes.load(&*self.scores);
                let mut exponents = match problem.softcap {
                    None => scores * (problem.scale * LOG2_E),
                    Some(cap) => {
                        let tanh = (scores * (problem.scale / cap)).tanh();
                        lanes.keep(self.slopes, vectors.splat(1.0) - tanh * tanh);
                        tanh * (cap * LOG2_E)
                    }
                };
                if problem.mask.is_some() {
                    // A finite bias must stay finite in base 2: a row of them is not a hidden row.
                    let biases = lanes.load(self.biases);
                    let biased = exponents + biases * LOG2_E;
                    exponents = biases.if_equal(hidden, hidden, biased.if_less(lowest, lowest, biased));
                }
                let (ahead, numbers) =
                    (key as isize - (queries.start + query) as isize, vectors.lane_numbers());
                let exponents = numbers.if_below((ahead - sequence.high) as f32, hidden, exponents);
                lanes.keep(
                    self.scores,
                    numbers.if_below((ahead - sequence.low + 1) as f32, exponents, hidden),
                );
            }
        }
    }
}

/// A kernel only so that the compiler may use the widest vectors.
struct Draw<'a> {
    tile: &'a Tile<'a>,
    kept: &'a mut [f32],
}

impl Kernel for Draw<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Vectors<S>) {
        let (Tile { problem, sequence, head, keys, .. }, [query, key]) = (self.tile, self.tile.corner());
        let (draws, mut rows) = (problem.dropout.map(|it| it.draws()).unwrap_or_default(), [0; QUERIES]);
        for (lane, row) in rows[..self.tile.queries.len()].iter_mut().enumerate() {
            *row = draws.row(sequence.batch * problem.heads + head, query + lane);
        }
        for (key, kept) in (key..key + keys.len()).zip(self.kept.as_chunks_mut::<QUERIES>().0) {
            for (kept, row) in kept.iter_mut().zip(rows) {
                *kept = draws.keeps(row, key).into();
            }
        }
    }
}
