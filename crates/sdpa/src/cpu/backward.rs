use backfuse_cpu::{
    Matrix, MatrixMut, convert, parallel,
    product::{Left, Packing},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Result, Tensor, Writer};

use super::{Exponents, Heads, KEYS, QUERIES, Tiles, merge_heads};
use crate::{BackwardPass, Problem};

/// One task for each key head, which owns all three of its gradients.
pub fn backward(ctx: &Context, problem: &Problem, pass: &BackwardPass<'_>) -> Result<()> {
    let (tiles, &Problem { queries, keys, size, key_heads, .. }) = (Tiles::new(problem), problem);
    let [q, k, v, upstream, out] =
        [&problem.inputs[0], &problem.inputs[1], &problem.inputs[2], &pass.upstream, &pass.out]
            .map(Heads::new);
    let log_sums = pass.log_sums.read()?;
    let job =
        Job { tiles, q: q?, k: k?, v: v?, upstream: upstream?, out: out?, log_sums: log_sums.elements() };

    let [grad_q, grad_k, grad_v] =
        pass.grads.each_ref().map(|grad| grad.as_ref().map(merge_heads).transpose());
    let grads = [grad_q?, grad_k?, grad_v?];
    let [grad_q, grad_k, grad_v] = grads.each_ref().map(|grad| grad.as_ref().map(Tensor::write).transpose());
    let (mut grad_q, mut grad_k, mut grad_v) = (grad_q?, grad_k?, grad_v?);
    let grads = split(&mut grad_q, queries, problem.group() * size)
        .zip(split(&mut grad_k, keys, size))
        .zip(split(&mut grad_v, keys, size));

    let workers = tiles.workers(problem.batch * key_heads);
    let scratch = ctx.empty(&[workers, parallel::scratch_len(&job.scratch_lens())], DType::F32)?;
    let tasks = (0..problem.batch * key_heads).zip(grads);
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks,
        |scratch, (task, ((q, k), v))| {
            job.differentiate(scratch, task / key_heads, task % key_heads, [q, k, v]);
        },
    );
    Ok(())
}

fn split<'a>(
    grad: &'a mut Option<Writer<'_>>,
    rows: usize,
    cols: usize,
) -> impl Iterator<Item = Option<MatrixMut<'a>>> + Send {
    parallel::if_wanted(grad.as_mut().map(|grad| grad.matrix().tiles(rows, cols).map(|(_, _, tile)| tile)))
}

struct Job<'a> {
    tiles: Tiles<'a>,
    q: Heads<'a>,
    k: Heads<'a>,
    v: Heads<'a>,
    upstream: Heads<'a>,
    out: Heads<'a>,
    log_sums: &'a [f32],
}

impl Job<'_> {
    /// In the order in which `differentiate` names them.
    fn scratch_lens(&self) -> [usize; 16] {
        let (tiles, keys) = (self.tiles, self.tiles.problem.keys);
        let (rows, steps, sums) = (keys * tiles.row_pitch, tiles.steps_len(keys), keys * tiles.step_pitch);
        let (block, block_steps, tile) =
            (QUERIES * tiles.row_pitch, tiles.steps_len(QUERIES), KEYS * QUERIES);
        [
            rows,
            rows,
            steps,
            sums,
            sums,
            block,
            block,
            block,
            block_steps,
            block_steps,
            QUERIES * tiles.step_pitch,
            tile,
            tile,
            tile,
            tile,
            tile,
        ]
    }

    fn differentiate(
        &self,
        scratch: &mut [f32],
        batch: usize,
        key_head: usize,
        [grad_q, grad_k, grad_v]: [Option<MatrixMut<'_>>; 3],
    ) {
        let tiles @ Tiles { problem, packing, row_pitch, step_pitch } = self.tiles;
        #[rustfmt::skip]
        let [
            key_rows, value_rows, key_steps, key_sums, value_sums,
            staging, query_across, upstream_across, query_steps, upstream_steps, query_sums,
            scores, products, probabilities, grad_rows, grad_steps,
        ] = parallel::carve(scratch, self.scratch_lens());
        let all_keys = self.k.tokens(batch, key_head, 0..problem.keys);
        packing.pack_rows(all_keys, key_rows, row_pitch);
        packing.pack_steps(all_keys, key_steps, step_pitch);
        packing.pack_rows(self.v.tokens(batch, key_head, 0..problem.keys), value_rows, row_pitch);
        key_sums.fill(0.0);
        value_sums.fill(0.0);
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
        let blocks =
            tiles.query_blocks().flat_map(|block| heads.clone().map(move |head| (block.clone(), head)));
        let query_tiles = parallel::if_wanted(
            grad_q.map(|grad| grad.tiles(QUERIES, problem.size).map(|(_, _, tile)| tile)),
        );
        for ((block, head), grad_q) in blocks.zip(query_tiles) {
            let [q, upstream, out] =
                [&self.q, &self.upstream, &self.out].map(|heads| heads.tokens(batch, head, block.clone()));
            tiles.pack_across(q, staging, query_across);
            tiles.pack_across(upstream, staging, upstream_across);
            packing.pack_steps(q, query_steps, step_pitch);
            packing.pack_steps(upstream, upstream_steps, step_pitch);
            query_sums.fill(0.0);
            // Lanes past the last query get probability 0.
            let (mut log_sums, mut expected) = ([f32::INFINITY; QUERIES], [0.0; QUERIES]);
            log_sums[..block.len()].copy_from_slice(
                &self.log_sums[(batch * problem.heads + head) * problem.queries..][block.clone()],
            );
            simd::run(Stores::Cached, RowDots { a: upstream, b: out, dots: &mut expected });

            for keys in tiles.key_blocks(&block) {
                tiles.score(key_rows, &keys, query_across, block.len(), scores);
                tiles.score(value_rows, &keys, upstream_across, block.len(), products);
                let (exponents, log_sums, expected) =
                    (tiles.exponents(scores, &block, &keys), &log_sums, &expected);
                simd::run(
                    Stores::Cached,
                    ScoreGrads {
                        packing,
                        exponents,
                        products,
                        log_sums,
                        expected,
                        probabilities,
                        grad_rows,
                        grad_steps,
                    },
                );
                let (first, pitch, queries) =
                    (keys.start * step_pitch, packing.words(QUERIES), 0..block.len());
                if grad_v.is_some() {
                    tiles.add_weighted(
                        Left::rows(probabilities, pitch),
                        keys.len(),
                        upstream_steps,
                        &queries,
                        &mut value_sums[first..],
                    );
                }
                if grad_k.is_some() {
                    tiles.add_weighted(
                        Left::rows(grad_rows, pitch),
                        keys.len(),
                        query_steps,
                        &queries,
                        &mut key_sums[first..],
                    );
                }
                if grad_q.is_some() {
                    tiles.add_weighted(
                        Left::steps(grad_steps, QUERIES),
                        block.len(),
                        key_steps,
                        &keys,
                        query_sums,
                    );
                }
            }
            finish(query_sums, problem.scale, grad_q);
        }
        finish(key_sums, problem.scale, grad_k);
        finish(value_sums, 1.0, grad_v);
    }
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
    log_sums: &'a [f32],
    /// Each query's mean of `products` under its probabilities.
    expected: &'a [f32],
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
            let (log_sum, expected) = (lanes.load(self.log_sums), lanes.load(self.expected));
            for even in (0..exponents.keys).step_by(2) {
                let mut grads = [vectors.splat(0.0); 2];
                for (key, grad) in [even, even + 1].into_iter().zip(&mut grads) {
                    if key < exponents.keys {
                        let probability = (exponents.get(vectors, key, query) - log_sum).exp2();
                        *grad = probability
                            * (vectors.block(key * QUERIES + query).load(self.products) - expected);
                        packing.put_row(lanes, &mut self.probabilities[key * pitch..], probability);
                        packing.put_row(lanes, &mut self.grad_rows[key * pitch..], *grad);
                    }
                }
                packing.put_steps(vectors, (self.grad_steps, QUERIES), (even, query), grads);
            }
        }
    }
}
