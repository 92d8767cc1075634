use backfuse_aclnn::{
    Array,
    operators::{FlashAttentionScore, FlashAttentionScoreGrad, NO_WINDOW},
};
use backfuse_tensor::Result;

use super::Attention;
use crate::Problem;

const MOST_HEADS: usize = 256;

/// Of the batch, and of the tokens.
const LONGEST_AXIS: usize = 1_000_000;

/// The side of the mask that the causal modes take, whatever the number of tokens.
const TRIANGLE: usize = 2048;

/// `sparseMode`.
const FULL: i64 = 0;
const TOP_LEFT: i64 = 2;
const BOTTOM_RIGHT: i64 = 3;

/// The vendor's documents say nothing of a scale that is not positive.
pub(super) fn takes(problem: &Problem) -> bool {
    problem.heads <= MOST_HEADS
        && problem.batch.max(problem.queries).max(problem.keys) <= LONGEST_AXIS
        && problem.scale > 0.0
        && FlashAttentionScore::is_usable()
        && FlashAttentionScoreGrad::is_usable()
}

impl<'a> Attention<'a> {
    pub(super) fn fused(&self, out: &Array<'a>, statistics: &Array<'a>) -> Result<()> {
        let (queue, Problem { scale, heads, .. }) = (out.queue(), self.problem);
        let ([q, k, v], [maxima, sums]) = (self.inputs.each_ref().map(tokens_first), halves(statistics));
        let ((mask, after, mode), unused) = (self.masking(), queue.empty(&[0], out.dtype()));
        let (mask, out) = (mask.as_ref(), tokens_first(out));
        FlashAttentionScore::run(
            queue, &q, &k, &v, mask, *scale, after, *heads, mode, &maxima, &sums, &unused, &out,
        )
    }

    pub(super) fn fused_backward(
        &self,
        results: [&Array<'a>; 2],
        statistics: &Array<'a>,
        grads: [Option<Array<'a>>; 3],
    ) -> Result<()> {
        let (queue, Problem { scale, heads, .. }) = (statistics.queue(), self.problem);
        let (inputs, [out, upstream]) = (self.inputs.each_ref().map(tokens_first), results.map(tokens_first));
        // The vendor computes all three.
        let [to_q, to_k, to_v] = [0, 1, 2].map(|which| match &grads[which] {
            Some(grad) => tokens_first(grad),
            None => queue.empty(inputs[which].shape(), out.dtype()),
        });
        let ([q, k, v], [maxima, sums]) = (&inputs, halves(statistics));
        let ((mask, after, mode), unused) = (self.masking(), queue.empty(&[0], out.dtype()));
        FlashAttentionScoreGrad::run(
            queue,
            q,
            k,
            v,
            &upstream,
            mask.as_ref(),
            &maxima,
            &sums,
            &out,
            *scale,
            after,
            *heads,
            mode,
            &to_q,
            &to_k,
            &to_v,
            &unused,
        )
    }

    /// The mask, `nextTokens` and the mode. Without a mask the vendor ignores the mode.
    fn masking(&self) -> (Option<Array<'a>>, i64, i64) {
        let Some(reach) = self.reach else { return (None, NO_WINDOW, FULL) };
        let places = self.inputs[0].queue().counting(TRIANGLE);
        (Some(places.is_above(places.column())), 0, if reach == 0 { TOP_LEFT } else { BOTTOM_RIGHT })
    }
}

/// As our results lie in memory, and as heads do after a projection.
fn tokens_first<'a>(heads: &Array<'a>) -> Array<'a> {
    heads.transpose(1, 2)
}

fn halves<'a>(statistics: &Array<'a>) -> [Array<'a>; 2] {
    [0, 1].map(|half| statistics.narrow(0, half, 1).reshape(&statistics.shape()[1..]))
}
