use backfuse_aclnn::{
    Array,
    operators::{FlashAttentionScore, FlashAttentionScoreGrad, NO_WINDOW},
};
use backfuse_tensor::Result;

use super::{Attention, hiding_sides};
use crate::{Problem, Sequence};

const MOST_HEADS: usize = 256;

/// Of the batch, and of the tokens.
const LONGEST_AXIS: usize = 1_000_000;

/// The side of the mask that the causal modes and the band take, whatever the number of tokens.
const TRIANGLE: usize = 2048;

/// `sparseMode`.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Full = 0,
    Masked = 1,
    TopLeft = 2,
    BottomRight = 3,
    Band = 4,
}

/// How the vendor is told which keys a query sees.
#[derive(Clone, Copy)]
pub(super) struct Sparsity {
    mode: Mode,
    /// `preTokens` and `nextTokens`.
    before: i64,
    after: i64,
}

impl Sparsity {
    /// If the vendor's operators take the sequence. Its documents say nothing of a scale that is not positive. It has
    /// no softcap, draws another dropout, and would scale a float mask along with the scores.
    pub fn of(problem: &Problem<'_>, sequence: &Sequence) -> Option<Sparsity> {
        let (queries, keys) = (sequence.queries.len(), sequence.keys.len());
        let takes = problem.heads <= MOST_HEADS
            && problem.batch.max(queries).max(keys) <= LONGEST_AXIS
            && problem.value_size <= problem.size
            && problem.scale > 0.0
            && !(problem.softcap.is_some() || problem.dropout.is_some() || problem.has_bias())
            && FlashAttentionScore::is_usable()
            && FlashAttentionScoreGrad::is_usable();
        // A band is counted from the bottom right.
        let place = keys as isize - queries as isize;
        let (before, after) =
            ((place - sequence.low).min(keys as isize) as i64, (sequence.high - place) as i64);
        let (mode, before, after) = match (&problem.mask, hiding_sides(sequence)) {
            _ if !takes => return None,
            (None, [false, false]) => (Mode::Full, NO_WINDOW, NO_WINDOW),
            (None, [false, true]) if sequence.high == 0 => (Mode::TopLeft, NO_WINDOW, 0),
            (None, [false, true]) if after == 0 => (Mode::BottomRight, NO_WINDOW, 0),
            (None, _) if before >= 0 && after >= 0 => (Mode::Band, before, after.min(queries as i64)),
            // The vendor wants a flag for each score, so a mask that repeats its rows would grow to the square.
            (Some(mask), [false, false]) if holds_every_score(mask.strides()) => {
                (Mode::Masked, NO_WINDOW, NO_WINDOW)
            }
            _ => return None,
        };
        Some(Sparsity { mode, before, after })
    }

    /// `innerPrecise`, which is 2 if a query may see no key.
    fn precision(self) -> i64 {
        if self.mode == Mode::Masked { 2 } else { 0 }
    }
}

/// Of a mask whose heads differ only if its sequences do.
fn holds_every_score(strides: &[usize]) -> bool {
    strides[2] > 0 && strides[3] > 0 && (strides[1] == 0 || strides[0] > 0)
}

/// Each query's largest score and its sum, eight times over.
pub(super) fn statistics_shape(problem: &Problem<'_>, sequence: &Sequence) -> [usize; 5] {
    [2, problem.batch, problem.heads, sequence.queries.len(), 8]
}

impl<'a> Attention<'a> {
    pub(super) fn fused(&self, sparsity: Sparsity, out: &Array<'a>, statistics: &Array<'a>) -> Result<()> {
        let (queue, &Problem { scale, heads, .. }) = (out.queue(), self.problem);
        let ([q, k, v], [maxima, sums]) = (self.inputs.each_ref().map(tokens_first), self.halves(statistics));
        let (Sparsity { mode, before, after }, precision) = (sparsity, sparsity.precision());
        let (hidden, out, unused) = (self.hidden(mode), tokens_first(out), queue.empty(&[0], out.dtype()));
        let (hidden, mode) = (hidden.as_ref(), mode as i64);
        FlashAttentionScore::run(
            queue, &q, &k, &v, hidden, scale, before, after, heads, precision, mode, &maxima, &sums, &unused,
            &out,
        )
    }

    pub(super) fn fused_backward(
        &self,
        sparsity: Sparsity,
        results: [&Array<'a>; 2],
        statistics: &Array<'a>,
        grads: [Option<Array<'a>>; 3],
    ) -> Result<()> {
        let (queue, &Problem { scale, heads, .. }) = (statistics.queue(), self.problem);
        let (inputs, [out, upstream]) = (self.inputs.each_ref().map(tokens_first), results.map(tokens_first));
        // The vendor computes all three.
        let [to_q, to_k, to_v] = [0, 1, 2].map(|which| match &grads[which] {
            Some(grad) => tokens_first(grad),
            None => queue.empty(inputs[which].shape(), out.dtype()),
        });
        let ([q, k, v], [maxima, sums]) = (&inputs, self.halves(statistics));
        let (Sparsity { mode, before, after }, precision) = (sparsity, sparsity.precision());
        let (hidden, unused) = (self.hidden(mode), queue.empty(&[0], out.dtype()));
        let (hidden, mode) = (hidden.as_ref(), mode as i64);
        FlashAttentionScoreGrad::run(
            queue, q, k, v, &upstream, hidden, &maxima, &sums, &out, scale, before, after, heads, precision,
            mode, &to_q, &to_k, &to_v, &unused,
        )
    }

    /// The vendor's mask, which is true where ours is false. Without one it ignores the mode.
    fn hidden(&self, mode: Mode) -> Option<Array<'a>> {
        match mode {
            Mode::Full => None,
            Mode::Masked => self.mask.as_ref().map(|mask| !mask.without_repeats()),
            _ => {
                let places = self.inputs[0].queue().counting(TRIANGLE);
                Some(places.is_above(places.column()))
            }
        }
    }

    fn halves(&self, all: &Array<'a>) -> [Array<'a>; 2] {
        let (shape, len) = (statistics_shape(self.problem, &self.sequence), self.statistics.len() / 2);
        [0, len].map(|start| all.narrow(0, self.statistics.start + start, len).reshape(&shape[1..]))
    }
}

/// As our results lie in memory, and as heads do after a projection.
fn tokens_first<'a>(heads: &Array<'a>) -> Array<'a> {
    heads.transpose(1, 2)
}
