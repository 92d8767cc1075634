//! Attention in f32, a block of queries at a time, so that memory stays linear in the number of tokens.

use backfuse_aclnn::{Array, Block, operators::Matmul};
use backfuse_tensor::{DType, Result};

use super::Attention;

/// A block's matrices, with one for each of its key heads.
struct Tile<'a> {
    inputs: [Array<'a>; 3],
    probabilities: Array<'a>,
}

impl<'a> Attention<'a> {
    pub(super) fn composed(&self, out: &Array<'a>) -> Result<()> {
        self.blocks().iter().try_for_each(|block| {
            let (Tile { inputs: [_, _, v], probabilities }, out) =
                (self.tile(block), self.queries(out, block));
            out.assign(product(&probabilities, &v).reshape(out.shape()))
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
            let Tile { inputs: [q, k, v], probabilities } = self.tile(block);
            let [out, upstream] =
                [out, upstream].map(|heads| self.queries(heads, block).wide().reshape(q.shape()));
            let add = |sums: &Option<Array<'a>>, weights: &Array<'a>, rows| {
                sums.iter().try_for_each(|sums| {
                    let sums = sums.block(&block.leading(2));
                    sums.add_assign(&product(&weights.transpose(1, 2), rows).reshape(sums.shape()))
                })
            };
            add(&value_sums, &probabilities, &upstream)?;
            if to_q.is_some() || to_k.is_some() {
                let surplus = product(&upstream, &v.transpose(1, 2)) - (&upstream * out).sum(2);
                let by_scores = probabilities * surplus * self.problem.scale;
                add(&key_sums, &by_scores, &q)?;
                let mut to_q = to_q.iter().map(|grad| self.queries(grad, block));
                to_q.try_for_each(|grad| grad.assign(product(&by_scores, &k).reshape(grad.shape())))?;
            }
        }
        let mut grads = to_k.iter().zip(key_sums).chain(to_v.iter().zip(value_sums));
        grads.try_for_each(|(grad, sums)| grad.assign(sums))
    }

    /// `[batch, key_heads, group, queries]`.
    fn query_axes(&self) -> [usize; 4] {
        [self.problem.batch, self.problem.key_heads, self.problem.group(), self.inputs[0].shape()[2]]
    }

    fn blocks(&self) -> Vec<Block> {
        let (axes, keys, size) = (self.query_axes(), self.problem.keys, self.problem.size);
        // With few queries, the keys in f32 are larger than the scores.
        self.inputs[0].queue().blocks(&axes, keys.max(size) * size.div_ceil(axes[2] * axes[3]))
    }

    fn queries(&self, heads: &Array<'a>, block: &Block) -> Array<'a> {
        heads.reshape(&[&self.query_axes()[..], &[self.problem.size]].concat()).block(block)
    }

    fn tile(&self, block: &Block) -> Tile<'a> {
        let ([q, k, v], keys, size) = (&self.inputs, self.problem.keys, self.problem.size);
        let [batch, key_heads, group, queries] = [0, 1, 2, 3].map(|axis| block.0[axis].len());
        let matrices = |heads: Array<'a>, rows| heads.wide().reshape(&[batch * key_heads, rows, size]);
        let q = matrices(self.queries(q, block), group * queries);
        let [k, v] = [k, v].map(|heads| matrices(heads.block(&block.leading(2)), keys));
        let mut scores = product(&q, &k.transpose(1, 2)) * self.problem.scale;
        if let Some(reach) = self.reach {
            let last_seen = q.queue().places(queries).values().column() + (block.0[3].start + reach);
            let is_hidden = q.queue().places(keys).values().is_above(last_seen);
            let by_query = scores.reshape(&[batch * key_heads * group, queries, keys]);
            scores = is_hidden.choose(f32::NEG_INFINITY, by_query).reshape(scores.shape());
        }
        let terms = (&scores - scores.largest(2)).exp();
        Tile { probabilities: &terms / terms.sum(2), inputs: [q, k, v] }
    }
}

fn product<'a>(a: &Array<'a>, b: &Array<'a>) -> Array<'a> {
    a.queue().produce(&[a.shape()[0], a.shape()[1], b.shape()[2]], DType::F32, |out| {
        Matmul::run(a.queue(), a, b, out)
    })
}
