use std::ops::Range;

use backfuse_cpu::{
    MatrixMut, parallel,
    product::{Left, Packing},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{
    KEYS, QUERIES, Tiles, blocks, by_sequence, cost, from_whole, merge_heads,
    scores::{Exponents, Tile},
};
use crate::{Problem, Sequence};

/// Returns `[batch * queries, heads * 2]`: each query's largest exponent, and the log of its sum beside that. Their
/// total would lose the second if a mask made the first huge.
pub fn forward(ctx: &Context, problem: &Problem<'_>, out: &Tensor) -> Result<Tensor> {
    let (tiles, out) = (Tiles::new(problem)?, merge_heads(out)?);
    let statistics = ctx.empty(&[problem.batch * problem.queries, problem.heads * 2], DType::F32)?;
    {
        let mut writers = [out.write()?, statistics.write()?];
        let [outs, statistics] = writers
            .each_mut()
            .map(|all| by_sequence(all.matrix(), &tiles.sequences, |sequence| &sequence.queries));
        let mut tasks = Vec::new();
        for ((sequence, out), statistics) in tiles.sequences.iter().zip(outs).zip(statistics) {
            let piece = tiles.piece(sequence.queries.len(), cost(sequence));
            let (first, pieces) =
                (tasks.len(), out.tiles(piece, problem.value_size).zip(statistics.tiles(piece, 2)));
            tasks.extend(pieces.map(|((query, _, out), (_, col, statistics))| Task {
                sequence,
                head: col / 2,
                queries: query..query + out.rows(),
                out,
                statistics,
            }));
            // Later queries of a causal head cost more.
            tasks[first..].reverse();
        }
        let workers = tiles.workers.min(tasks.len());
        let scratch = ctx.empty(&[workers, parallel::scratch_len(&scratch_lens(&tiles))], DType::F32)?;
        parallel::for_each_with_scratch(
            workers,
            scratch.write()?.elements(),
            tasks.into_iter(),
            |scratch, task| {
                attend(&tiles, scratch, task);
            },
        );
    }
    Ok(statistics)
}

/// Some queries of one head.
struct Task<'a> {
    sequence: &'a Sequence,
    head: usize,
    queries: Range<usize>,
    out: MatrixMut<'a>,
    statistics: MatrixMut<'a>,
}

/// In the order in which `attend` names them.
fn scratch_lens(tiles: &Tiles<'_>) -> [usize; 8] {
    let (block, tile, keys) = (QUERIES * tiles.row_pitch, KEYS * QUERIES, tiles.most_keys);
    [
        keys * tiles.row_pitch,
        tiles.steps_len(keys),
        block,
        block,
        tile,
        tile,
        Tile::SPARE,
        QUERIES * tiles.step_pitch,
    ]
}

fn attend(
    tiles: &Tiles<'_>,
    scratch: &mut [f32],
    Task { sequence, head, queries, out, statistics }: Task<'_>,
) {
    let &Tiles { problem, packing, row_pitch, step_pitch, .. } = tiles;
    let [key_rows, value_steps, staging, across, scores, weights, spare, sums] =
        parallel::carve(scratch, scratch_lens(tiles));
    let keys = from_whole(sequence.keys_for(&queries), KEYS);
    let [k, v] = [&tiles.k, &tiles.v]
        .map(|heads| heads.tokens(sequence.batch, head / problem.group(), sequence.keys.start, &keys));
    packing.pack_rows(k, key_rows, row_pitch);
    packing.pack_steps(v, value_steps, step_pitch);
    let results = out.bands(QUERIES).zip(statistics.bands(QUERIES));
    for (block, ((_, out), (_, statistics))) in blocks(queries, QUERIES).zip(results) {
        let mut running =
            Running { max: [f32::MIN; QUERIES], total: [0.0; QUERIES], sums, pitch: step_pitch };
        running.sums[..block.len() * step_pitch].fill(0.0);
        let q = tiles.q.tokens(sequence.batch, head, sequence.queries.start, &block);
        tiles.pack_across(q, staging, across);
        for (tile, keys) in tiles.row_of_tiles((sequence, head), block, &keys) {
            tiles.score(key_rows, &keys, across, q, scores);
            let exponents = tile.exponents(scores, spare);
            simd::run(Stores::Cached, Weigh { packing, exponents, weights, running: &mut running });
            tiles.add_weighted(
                Left::steps(weights, QUERIES),
                [q.rows, v.cols],
                value_steps,
                &keys,
                running.sums,
            );
        }
        simd::run(Stores::Cached, Finish { running, boost: problem.boost(), out, statistics });
    }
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
                let kept = [
                    exponents.if_kept(vectors, key, query, even),
                    exponents.if_kept(vectors, key + 1, query, odd),
                ];
                packing.put_steps(vectors, (weights, QUERIES), (key, query), kept);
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
    boost: f32,
    out: MatrixMut<'a>,
    statistics: MatrixMut<'a>,
}

impl Kernel for Finish<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let Running { max, total, sums, pitch } = self.running;
        for query in 0..self.out.rows() {
            let (sees_nothing, mut statistics) = (total[query] == 0.0, self.statistics.row(query));
            statistics.set(0, max[query]);
            statistics.set(1, if sees_nothing { f32::INFINITY } else { total[query].log2() });
            let factor = if sees_nothing { 0.0 } else { self.boost / total[query] };
            vectors.convert(sums[query * pitch..].as_ref().into(), factor, &mut self.out.row(query));
        }
    }
}
