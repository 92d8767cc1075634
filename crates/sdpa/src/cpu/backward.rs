use std::ops::Range;

use backfuse_cpu::{
    Matrix, MatrixMut, convert, parallel,
    product::{Left, Packing},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{
    Heads, KEYS, QUERIES, Tiles, blocks, by_sequence, cost, from_whole, merge_heads,
    scores::{Exponents, Tile},
};
use crate::{BackwardPass, Problem, Sequence};

pub fn backward(ctx: &Context, problem: &Problem<'_>, pass: &BackwardPass<'_>) -> Result<()> {
    let (tiles, statistics) = (Tiles::new(problem)?, pass.statistics.read()?);
    let (upstream, out) = (Heads::new(&pass.upstream)?, Heads::new(&pass.out)?);
    let job = Job { tiles: &tiles, upstream, out, statistics: statistics.elements() };

    let [grad_q, grad_k, grad_v] =
        pass.grads.each_ref().map(|grad| grad.as_ref().map(merge_heads).transpose());
    let grads = [grad_q?, grad_k?, grad_v?];
    let [grad_q, grad_k, grad_v] = grads.each_ref().map(|grad| grad.as_ref().map(Tensor::write).transpose());
    let mut writers = [(grad_q?, true), (grad_k?, false), (grad_v?, false)];
    let mut parts = writers.each_mut().map(|(grad, is_by_query)| {
        let tokens: fn(&Sequence) -> &Range<usize> =
            if *is_by_query { |it| &it.queries } else { |it| &it.keys };
        grad.as_mut().map(|grad| by_sequence(grad.matrix(), &tiles.sequences, tokens).into_iter())
    });
    let mut tasks = Vec::new();
    for sequence in &tiles.sequences {
        add_tasks(&tiles, sequence, parts.each_mut().map(|parts| parts.as_mut()?.next()), &mut tasks);
    }

    let most_keys = tasks.iter().map(|task| task.keys.len()).max().unwrap_or(0);
    let (workers, lens) = (tiles.workers.min(tasks.len()), job.scratch_lens(most_keys));
    let scratch = ctx.empty(&[workers, parallel::scratch_len(&lens)], DType::F32)?;
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks.into_iter(),
        |scratch, task| {
            job.differentiate(parallel::carve(scratch, lens), task);
        },
    );
    Ok(())
}

/// Some of the scores of a key head's group, and the gradients that depend on no others.
struct Task<'a> {
    sequence: &'a Sequence,
    key_head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    grads: [Option<MatrixMut<'a>>; 3],
}

/// A task takes a whole key head, unless that would keep the other threads waiting. Then some tasks take its
/// queries and others its keys, which makes seven products in place of five, but the same sums in the same order.
fn add_tasks<'a>(
    tiles: &Tiles<'_>,
    sequence: &'a Sequence,
    grads: [Option<MatrixMut<'a>>; 3],
    tasks: &mut Vec<Task<'a>>,
) {
    let (problem, [queries, keys]) = (tiles.problem, [sequence.queries.len(), sequence.keys.len()]);
    let cost = cost(sequence) * problem.group();
    let is_split = 5 * cost > 7 * (tiles.cost / tiles.workers);
    let [query_piece, key_piece] =
        [queries, keys].map(|all| if is_split { tiles.piece(all, cost) } else { all });
    let ([grad_q, grad_k, grad_v], group_size) = (grads, problem.group() * problem.size);
    let cut = |grad: Option<MatrixMut<'a>>, rows, cols| {
        parallel::if_wanted(grad.map(|grad| grad.tiles(rows, cols).map(|(_, _, tile)| tile)))
    };
    let mut by_queries = cut(grad_q, query_piece, group_size);
    let mut by_keys = cut(grad_k, key_piece, problem.size).zip(cut(grad_v, key_piece, problem.value_size));
    let mut add = |[queries, keys]: [Range<usize>; 2], has_queries: bool, has_keys: bool| {
        for key_head in 0..problem.key_heads {
            let grad_q = has_queries.then(|| by_queries.next()).flatten().flatten();
            let (grad_k, grad_v) = has_keys.then(|| by_keys.next()).flatten().unwrap_or_default();
            let (grads, queries, keys) = ([grad_q, grad_k, grad_v], queries.clone(), keys.clone());
            if grads.iter().any(Option::is_some) {
                tasks.push(Task { sequence, key_head, queries, keys, grads });
            }
        }
    };
    if !is_split {
        return add([0..queries, 0..keys], true, true);
    }
    for keys in blocks(0..keys, key_piece) {
        add([from_whole(sequence.queries_for(&keys), QUERIES), keys], false, true);
    }
    for queries in blocks(0..queries, query_piece) {
        add([queries.clone(), from_whole(sequence.keys_for(&queries), KEYS)], true, false);
    }
}

struct Job<'a> {
    tiles: &'a Tiles<'a>,
    upstream: Heads<'a>,
    out: Heads<'a>,
    statistics: &'a [f32],
}

impl Job<'_> {
    /// In the order in which `differentiate` names them.
    fn scratch_lens(&self, keys: usize) -> [usize; 17] {
        let tiles = self.tiles;
        let (rows, steps, sums) = (keys * tiles.row_pitch, tiles.steps_len(keys), keys * tiles.step_pitch);
        let (block, block_steps, tile) =
            (QUERIES * tiles.row_pitch, tiles.steps_len(QUERIES), KEYS * QUERIES);
        #[rustfmt::skip]
        let lens = [
            rows, rows, steps, sums, sums,
            block, block, block, block_steps, block_steps, QUERIES * tiles.step_pitch,
            tile, tile, tile, tile, tile, Tile::SPARE,
        ];
        lens
    }

    fn differentiate(
        &self,
        scratch: [&mut [f32]; 17],
        Task { sequence, key_head, queries, keys, grads }: Task<'_>,
    ) {
        let (tiles, [grad_q, grad_k, grad_v]) = (self.tiles, grads);
        let &Tiles { problem, packing, row_pitch, step_pitch, .. } = tiles;
        #[rustfmt::skip]
        let [
            key_rows, value_rows, key_steps, key_sums, value_sums,
            staging, query_across, upstream_across, query_steps, upstream_steps, query_sums,
            scores, products, probabilities, grad_rows, grad_steps, spare,
        ] = scratch;
        let [k, v] = [&tiles.k, &tiles.v]
            .map(|heads| heads.tokens(sequence.batch, key_head, sequence.keys.start, &keys));
        packing.pack_rows(k, key_rows, row_pitch);
        packing.pack_rows(v, value_rows, row_pitch);
        if grad_q.is_some() {
            packing.pack_steps(k, key_steps, step_pitch);
        }
        for (sums, grad) in [(&mut *key_sums, &grad_k), (value_sums, &grad_v)] {
            sums[..grad.as_ref().map_or(0, MatrixMut::rows) * step_pitch].fill(0.0);
        }
        let finish = |sums: &[f32], factor, grad: Option<MatrixMut<'_>>| {
            if let Some(grad) = grad {
                convert(
                    Matrix { data: sums.into(), rows: grad.rows(), cols: grad.cols(), pitch: step_pitch },
                    factor,
                    grad,
                );
            }
        };

        let heads = key_head * problem.group()..(key_head + 1) * problem.group();
        // Whole blocks even past the last query that sees these keys, so that each sum has the same terms.
        let queries = queries.start..queries.end.next_multiple_of(QUERIES).min(sequence.queries.len());
        let blocks =
            blocks(queries, QUERIES).flat_map(|block| heads.clone().map(move |head| (block.clone(), head)));
        let query_tiles = parallel::if_wanted(
            grad_q.map(|grad| grad.tiles(QUERIES, problem.size).map(|(_, _, tile)| tile)),
        );
        for ((block, head), grad_q) in blocks.zip(query_tiles) {
            let [q, upstream, out] = [&tiles.q, &self.upstream, &self.out]
                .map(|heads| heads.tokens(sequence.batch, head, sequence.queries.start, &block));
            tiles.pack_across(q, staging, query_across);
            tiles.pack_across(upstream, staging, upstream_across);
            packing.pack_steps(q, query_steps, step_pitch);
            packing.pack_steps(upstream, upstream_steps, step_pitch);
            query_sums[..block.len() * step_pitch].fill(0.0);
            let mut statistics = self.statistics(sequence, head, &block);
            simd::run(Stores::Cached, RowDots { a: upstream, b: out, dots: &mut statistics.expected });

            for (tile, keys) in tiles.row_of_tiles((sequence, head), block, &keys) {
                tiles.score(key_rows, &keys, query_across, q, scores);
                tiles.score(value_rows, &keys, upstream_across, upstream, products);
                let (exponents, statistics, boost) =
                    (tile.exponents(scores, spare), &statistics, problem.boost());
                simd::run(
                    Stores::Cached,
                    ScoreGrads {
                        packing,
                        exponents,
                        products,
                        statistics,
                        boost,
                        probabilities,
                        grad_rows,
                        grad_steps,
                    },
                );
                let (first, pitch, queries) = (keys.start * step_pitch, packing.words(QUERIES), 0..q.rows);
                if grad_v.is_some() {
                    let (weights, sums) = (Left::rows(probabilities, pitch), &mut value_sums[first..]);
                    tiles.add_weighted(weights, [keys.len(), v.cols], upstream_steps, &queries, sums);
                }
                if grad_k.is_some() {
                    let (weights, sums) = (Left::rows(grad_rows, pitch), &mut key_sums[first..]);
                    tiles.add_weighted(weights, [keys.len(), k.cols], query_steps, &queries, sums);
                }
                if grad_q.is_some() {
                    let weights = Left::steps(grad_steps, QUERIES);
                    tiles.add_weighted(weights, [q.rows, q.cols], key_steps, &keys, query_sums);
                }
            }
            finish(query_sums, problem.scale, grad_q);
        }
        finish(key_sums, problem.scale, grad_k);
        finish(value_sums, problem.boost(), grad_v);
    }

    /// Forward's. Lanes past the last query get probability 0.
    fn statistics(&self, sequence: &Sequence, head: usize, block: &Range<usize>) -> Statistics {
        let Problem { queries, heads, .. } = self.tiles.problem;
        let mut statistics = Statistics {
            maxima: [0.0; QUERIES],
            log_sums: [f32::INFINITY; QUERIES],
            expected: [0.0; QUERIES],
        };
        for (lane, query) in block.clone().enumerate() {
            let at = ((sequence.batch * queries + sequence.queries.start + query) * heads + head) * 2;
            (statistics.maxima[lane], statistics.log_sums[lane]) =
                (self.statistics[at], self.statistics[at + 1]);
        }
        statistics
    }
}

/// Of a block of queries.
struct Statistics {
    maxima: [f32; QUERIES],
    log_sums: [f32; QUERIES],
    /// Each query's mean of upstream · value under its probabilities.
    expected: [f32; QUERIES],
}

struct RowDots<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    dots: &'a mut [f32],
}

impl Kernel for RowDots<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        for row in 0..self.a.rows {
            let (a, b, mut dot) = (self.a.row(row), self.b.row(row), vectors.splat(0.0));
            vectors.blocks(
                self.a.cols,
                #[inline(always)]
                |block| dot = block.load(a).mul_add(block.load(b), dot),
            );
            self.dots[row] = dot.sum();
        }
    }
}

/// Recomputes a tile's probabilities, and packs them and the scores' gradient for the three products.
struct ScoreGrads<'a> {
    packing: Packing,
    exponents: Exponents<'a>,
    /// Each value times each query's upstream gradient.
    products: &'a [f32],
    statistics: &'a Statistics,
    boost: f32,
    probabilities: &'a mut [f32],
    grad_rows: &'a mut [f32],
    grad_steps: &'a mut [f32],
}

impl Kernel for ScoreGrads<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let (packing, exponents, pitch) = (self.packing, self.exponents, self.packing.words(QUERIES));
        for query in (0..exponents.queries).step_by(Vectors::<S>::LANES) {
            let lanes = vectors.block(query);
            let Statistics { maxima, log_sums, expected } = self.statistics;
            let (max, log_sum, expected) =
                (lanes.load(&maxima[..]), lanes.load(&log_sums[..]), lanes.load(&expected[..]));
            for even in (0..exponents.keys).step_by(2) {
                let mut grads = [vectors.splat(0.0); 2];
                for (key, grad) in [even, even + 1].into_iter().zip(&mut grads) {
                    if key < exponents.keys {
                        let probability = (exponents.get(vectors, key, query) - max - log_sum).exp2();
                        let product = vectors.block(key * QUERIES + query).load(self.products);
                        let surplus = exponents.if_kept(vectors, key, query, product) * self.boost - expected;
                        *grad = exponents.uncapped(vectors, key, query, probability * surplus);
                        let kept = exponents.if_kept(vectors, key, query, probability);
                        packing.put_row(lanes, &mut self.probabilities[key * pitch..], kept);
                        packing.put_row(lanes, &mut self.grad_rows[key * pitch..], *grad);
                    }
                }
                packing.put_steps(vectors, (self.grad_steps, QUERIES), (even, query), grads);
            }
        }
    }
}
