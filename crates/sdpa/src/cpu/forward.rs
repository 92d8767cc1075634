use backfuse_cpu::{
    MatrixMut, parallel,
    product::{Left, Packing},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{Exponents, Heads, KEYS, QUERIES, Tiles, merge_heads};
use crate::Problem;

/// One task for each query head.
pub fn forward(ctx: &Context, problem: &Problem, out: &Tensor, log_sums: &Tensor) -> Result<()> {
    let (tiles, &Problem { queries, keys, size, .. }) = (Tiles::new(problem), problem);
    let Tiles { packing, row_pitch, step_pitch, .. } = tiles;
    let [q, k, v] = problem.inputs.each_ref().map(Heads::new);
    let (q, k, v, out) = (q?, k?, v?, merge_heads(out)?);
    let (block, tile) = (QUERIES * row_pitch, KEYS * QUERIES);
    let lens = [keys * row_pitch, tiles.steps_len(keys), block, block, tile, tile, QUERIES * step_pitch];
    let workers = tiles.workers(problem.batch * problem.heads);
    let scratch = ctx.empty(&[workers, parallel::scratch_len(&lens)], DType::F32)?;
    let (mut out, mut log_sums) = (out.write()?, log_sums.write()?);
    let tasks = out.matrix().tiles(queries, size).zip(log_sums.elements::<f32>().chunks_mut(queries));

    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks,
        |scratch, ((row, col, out), log_sums)| {
            let [key_rows, value_steps, staging, across, scores, weights, sums] =
                parallel::carve(scratch, lens);
            let (batch, head) = (row / queries, col / size);
            packing.pack_rows(k.tokens(batch, head / problem.group(), 0..keys), key_rows, row_pitch);
            packing.pack_steps(v.tokens(batch, head / problem.group(), 0..keys), value_steps, step_pitch);
            for (block, (_, out)) in tiles.query_blocks().zip(out.bands(QUERIES)) {
                let mut running =
                    Running { max: [f32::MIN; QUERIES], total: [0.0; QUERIES], sums, pitch: step_pitch };
                running.sums.fill(0.0);
                tiles.pack_across(q.tokens(batch, head, block.clone()), staging, across);
                for keys in tiles.key_blocks(&block) {
                    tiles.score(key_rows, &keys, across, block.len(), scores);
                    let exponents = tiles.exponents(scores, &block, &keys);
                    simd::run(Stores::Cached, Weigh { packing, exponents, weights, running: &mut running });
                    tiles.add_weighted(
                        Left::steps(weights, QUERIES),
                        block.len(),
                        value_steps,
                        &keys,
                        running.sums,
                    );
                }
                simd::run(Stores::Cached, Finish { running, out, log_sums: &mut log_sums[block] });
            }
        },
    );
    Ok(())
}

/// The online softmax of a block of queries.
struct Running<'a> {
    max: [f32; QUERIES],
    /// Of `exp2(exponent - max)`.
    total: [f32; QUERIES],
    /// The values, weighted by the same terms.
    sums: &'a mut [f32],
    pitch: usize,
}

/// Turns a tile of scores into weights, and brings the running sums to the new maximum.
struct Weigh<'a, 'b> {
    packing: Packing,
    exponents: Exponents<'a>,
    weights: &'a mut [f32],
    running: &'a mut Running<'b>,
}

impl Kernel for Weigh<'_, '_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let Weigh { packing, exponents, weights, running } = self;
        let mut shrinks = [1.0; QUERIES];
        for query in (0..exponents.queries).step_by(Vectors::<S>::LANES) {
            let lanes = vectors.block(query);
            let old_max = lanes.load(&running.max[..]);
            let mut max = old_max;
            for key in (0..exponents.keys).step_by(2) {
                max = max.max(exponents.get(vectors, key, query).max(exponents.get(vectors, key + 1, query)));
            }
            let shrink = (old_max - max).exp2();
            let mut total = vectors.splat(0.0);
            for key in (0..exponents.keys).step_by(2) {
                let even = (exponents.get(vectors, key, query) - max).exp2();
                let odd = (exponents.get(vectors, key + 1, query) - max).exp2();
                total += even + odd;
                packing.put_steps(vectors, (weights, QUERIES), (key, query), [even, odd]);
            }
            total = lanes.load(&running.total[..]).mul_add(shrink, total);
            lanes.keep(&mut running.total, total);
            lanes.keep(&mut running.max, max);
            lanes.keep(&mut shrinks, shrink);
        }
        let rows = running.sums.chunks_exact_mut(running.pitch).zip(&shrinks[..exponents.queries]);
        for (row, shrink) in rows.filter(|&(_, &shrink)| shrink != 1.0) {
            row.iter_mut().for_each(|sum| *sum *= shrink);
        }
    }
}

struct Finish<'a> {
    running: Running<'a>,
    out: MatrixMut<'a>,
    log_sums: &'a mut [f32],
}

impl Kernel for Finish<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let Running { max, total, sums, pitch } = self.running;
        for (query, log_sum) in self.log_sums.iter_mut().enumerate() {
            let sees_nothing = total[query] == 0.0;
            *log_sum = if sees_nothing { f32::INFINITY } else { max[query] + total[query].log2() };
            let factor = if sees_nothing { 0.0 } else { total[query].recip() };
            vectors.convert(sums[query * pitch..].as_ref().into(), factor, &mut self.out.row(query));
        }
    }
}
