//! Attention in f32, a block of queries at a time, so that memory stays linear in the number of tokens.

use std::ops::Range;

use backfuse_aclnn::{Array, Block, operators::Matmul};
use backfuse_tensor::{DType, Result};

use super::{Attention, hiding_sides};
use crate::Dropout;

/// A block's matrices, with one for each of its key heads.
struct Tile<'a> {
    inputs: [Array<'a>; 3],
    /// Those that any of the block's queries sees.
    keys: Range<usize>,
    probabilities: Array<'a>,
    /// Of the scores over the softcap.
    tanh: Option<Array<'a>>,
    /// Where dropout keeps a probability, and what it multiplies it by.
    kept: Option<(Array<'a>, f32)>,
}

impl<'a> Tile<'a> {
    fn dropped(&self, values: Array<'a>) -> Array<'a> {
        match &self.kept {
            Some((kept, boost)) => kept.choose(values * *boost, 0.0),
            None => values,
        }
    }
}

impl<'a> Attention<'a> {
    pub(super) fn composed(&self, out: &Array<'a>) -> Result<()> {
        self.blocks().iter().try_for_each(|block| {
            let (tile, out) = (self.tile(block)?, self.queries(out, block));
            out.assign(
                product(&tile.dropped(tile.probabilities.clone()), &tile.inputs[2]).reshape(out.shape()),
            )
        })
    }

    pub(super) fn composed_backward(
        &self,
        [out, upstream]: [&Array<'a>; 2],
        [to_q, to_k, to_v]: [Option<Array<'a>>; 3],
    ) -> Result<()> {
        let zeros = |grad: &Array<'a>| out.queue().full(grad.shape(), 0.0, DType::F32);
        let [key_sums, value_sums] = [&to_k, &to_v].map(|grad| grad.as_ref().map(zeros));
        for block in &self.blocks() {
            let tile = self.tile(block)?;
            let Tile { inputs: [q, k, v], keys, probabilities, .. } = &tile;
            let shape = [q.shape()[0], q.shape()[1], self.problem.value_size];
            let [out, upstream] =
                [out, upstream].map(|heads| self.queries(heads, block).wide().reshape(&shape));
            let add = |sums: &Option<Array<'a>>, weights: &Array<'a>, rows| {
                sums.iter().try_for_each(|sums| {
                    let sums = sums.block(&block.leading(2)).narrow(2, keys.start, keys.len());
                    sums.add_assign(&product(&weights.transpose(1, 2), rows).reshape(sums.shape()))
                })
            };
            add(&value_sums, &tile.dropped(probabilities.clone()), &upstream)?;
            if to_q.is_some() || to_k.is_some() {
                let surplus = tile.dropped(product(&upstream, &v.transpose(1, 2))) - (&upstream * out).sum(2);
                let mut by_scores = probabilities * surplus * self.problem.scale;
                if let Some(tanh) = &tile.tanh {
                    by_scores = by_scores * (tanh * tanh * -1.0 + 1.0);
                }
                add(&key_sums, &by_scores, q)?;
                let mut to_q = to_q.iter().map(|grad| self.queries(grad, block));
                to_q.try_for_each(|grad| grad.assign(product(&by_scores, k).reshape(grad.shape())))?;
            }
        }
        let mut grads = to_k.iter().zip(key_sums).chain(to_v.iter().zip(value_sums));
        grads.try_for_each(|(grad, sums)| grad.assign(sums))
    }

    /// `[batch, key_heads, group, queries]`.
    fn query_axes(&self) -> [usize; 4] {
        [self.problem.batch, self.problem.key_heads, self.problem.group(), self.sequence.queries.len()]
    }

    fn blocks(&self) -> Vec<Block> {
        let (axes, keys) = (self.query_axes(), self.sequence.keys.len());
        let size = self.problem.size.max(self.problem.value_size);
        // With few queries, the keys in f32 are larger than the scores.
        self.inputs[0].queue().blocks(&axes, keys.max(size) * size.div_ceil(axes[2] * axes[3]))
    }

    fn queries(&self, heads: &Array<'a>, block: &Block) -> Array<'a> {
        heads.reshape(&[&self.query_axes()[..], &heads.shape()[3..]].concat()).block(block)
    }

    fn tile(&self, block: &Block) -> Result<Tile<'a>> {
        let ([q, k, v], keys, problem) = (&self.inputs, self.sequence.keys_for(&block.0[3]), self.problem);
        let [batch, key_heads, group, queries] = [0, 1, 2, 3].map(|axis| block.0[axis].len());
        let matrices = |heads: Array<'a>, rows| {
            heads.wide().reshape(&[batch * key_heads, rows, heads.shape()[heads.shape().len() - 1]])
        };
        let q = matrices(self.queries(q, block), group * queries);
        let [k, v] = [k, v].map(|heads| {
            matrices(heads.block(&block.leading(2)).narrow(2, keys.start, keys.len()), keys.len())
        });
        let scores = product(&q, &k.transpose(1, 2));
        let (scores, tanh) = match problem.softcap {
            Some(cap) => {
                let tanh = (scores * (problem.scale / cap)).tanh();
                (&tanh * cap, Some(tanh))
            }
            None => (scores * problem.scale, None),
        };
        let by_query = scores.reshape(&[batch, key_heads, group, queries, keys.len()]);
        let scores = self.masked(by_query, block, &keys).reshape(scores.shape());
        // The bounds leave a query that sees nothing with zeros. Any other has a term of 1.
        let terms = (&scores - scores.largest(2).clamp(f32::MIN, f32::INFINITY)).exp();
        let probabilities = &terms / terms.sum(2).clamp(0.5, f32::INFINITY);
        let kept = problem
            .dropout
            .map(|dropout| q.queue().upload(&self.draw(dropout, block, &keys), scores.shape()));
        let kept = kept.transpose()?.map(|kept| (kept, problem.boost()));
        Ok(Tile { inputs: [q, k, v], keys, probabilities, tanh, kept })
    }

    fn masked(&self, mut scores: Array<'a>, block: &Block, keys: &Range<usize>) -> Array<'a> {
        let (queue, queries) = (scores.queue(), &block.0[3]);
        if let Some(mask) = &self.mask {
            let mask = self.queries(mask, block).narrow(4, keys.start, keys.len()).without_repeats();
            scores = if self.problem.has_bias() {
                scores + mask.wide()
            } else {
                mask.choose(scores, f32::NEG_INFINITY)
            };
        }
        // The key that lies `reach` from each query.
        let edge = |reach: isize| {
            queue.places(queries.len()).values().column()
                + (queries.start as isize + reach - keys.start as isize) as i64
        };
        let [hides_before, hides_after] = hiding_sides(&self.sequence);
        if hides_before {
            scores = queue
                .places(keys.len())
                .values()
                .is_below(edge(self.sequence.low))
                .choose(f32::NEG_INFINITY, scores);
        }
        if hides_after {
            scores = queue
                .places(keys.len())
                .values()
                .is_above(edge(self.sequence.high))
                .choose(f32::NEG_INFINITY, scores);
        }
        scores
    }

    /// On the host, since the vendor's integer operators promise nothing about the overflow that the hash rests on.
    fn draw(&self, dropout: Dropout, Block(axes): &Block, keys: &Range<usize>) -> Vec<bool> {
        let (problem, sequence, draws, mut kept) =
            (self.problem, &self.sequence, dropout.draws(), Vec::new());
        for batch in axes[0].clone() {
            let heads = axes[1]
                .clone()
                .flat_map(|key_head| axes[2].clone().map(move |at| key_head * problem.group() + at));
            for (head, query) in heads.flat_map(|head| axes[3].clone().map(move |query| (head, query))) {
                let row = draws.row(batch * problem.heads + head, sequence.queries.start + query);
                kept.extend(keys.clone().map(|key| draws.keeps(row, sequence.keys.start + key)));
            }
        }
        kept
    }
}

fn product<'a>(a: &Array<'a>, b: &Array<'a>) -> Array<'a> {
    a.queue().produce(&[a.shape()[0], a.shape()[1], b.shape()[2]], DType::F32, |out| {
        Matmul::run(a.queue(), a, b, out)
    })
}
