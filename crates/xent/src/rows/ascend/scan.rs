//! The work on every logit of a block.
//!
//! The vendor's loss only shifts the logits here. Its results carry the rounding of `max + ln(sum)`, which
//! swallows the loss of a confident row and the whole sum of large logits. That error is common to a row, so
//! summing again removes it. Its gradient would keep the error, and knows neither smoothing nor z-loss.

use backfuse_aclnn::{Array, Indices, operators::CrossEntropyLoss};
use backfuse_tensor::DType;

use super::{
    conclusion::Conclusion,
    formula::{Factors, Formula, Outcome, unless_zero},
    summary::Summary,
};

/// This rank's part of the rows' summaries.
pub fn summarise<'a>(formula: &Formula<'a>, logits: &Array<'a>) -> Summary<'a> {
    Scan::new(formula, logits, None).1
}

/// `whole` is the rows' summary, if the ranks have merged theirs.
pub fn outcome<'a>(
    formula: &Formula<'a>,
    factors: &Factors<'a>,
    logits: &Array<'a>,
    whole: Option<Summary<'a>>,
) -> Outcome<'a> {
    let (scan, row) = match whole {
        Some(whole) if !formula.wants_gradient && !formula.wants_softmax => {
            return Conclusion::new(formula, factors, whole).results();
        }
        whole => Scan::new(formula, logits, whole),
    };
    let conclusion = Conclusion::new(formula, factors, row);
    let softmax = || formula.with_target(&scan.terms / &conclusion.total, conclusion.target_probability());
    let softmax = formula.wants_softmax.then(softmax);
    let gradient = formula.wants_gradient.then(|| scan.gradient(formula, &conclusion));
    Outcome { softmax, gradient, ..conclusion.results() }
}

/// What the softmax and the gradient need of each logit. [`crate::rows::summary`] explains the words.
struct Scan<'a> {
    /// `exp(-gap)`, with 0 at the target.
    terms: Array<'a>,
    shares: Option<Array<'a>>,
    /// Each term times its gap, for the entropy.
    likely_gaps: Option<Array<'a>>,
    cap_slopes: Option<Array<'a>>,
}

impl<'a> Scan<'a> {
    fn new(formula: &Formula<'a>, logits: &Array<'a>, whole: Option<Summary<'a>>) -> (Scan<'a>, Summary<'a>) {
        let (criterion, mut logits, mut cap_slopes) = (formula.criterion, logits.wide(), None);
        if let Some(cap) = criterion.options.softcap {
            let tanh = (logits / cap).tanh();
            (logits, cap_slopes) = (&tanh * cap, formula.wants_gradient.then(|| -(&tanh * &tanh) + 1.0));
        }
        // The choice is the same for every pass, so that a gradient that is computed again has the same bits.
        let needs_true_max = criterion.options.lse_square_scale > 0.0
            || criterion.temperature.is_some()
            || criterion.predicts()
            || criterion.classes.group.is_some();
        let fused_target =
            formula.target.as_ref().filter(|_| !needs_true_max && CrossEntropyLoss::is_usable());
        let max = match (&whole, fused_target) {
            (Some(whole), _) => whole.max.clone(),
            (None, Some(target)) => {
                logits = log_softmax(&logits, &target.class);
                formula.queue.constant(0.0, DType::F32)
            }
            (None, None) => logits.largest(1).max(f32::MIN),
        };
        let is_own = whole.is_none();
        let target = is_own.then(|| formula.at_target(&logits)).flatten();
        let best = (is_own && formula.predicts()).then(|| formula.first_at(&logits, &max));

        let shifted = if fused_target.is_some() { logits } else { logits - &max };
        let terms = formula.without_target((&shifted * criterion.sharpness()).exp());
        let is_used = is_own || formula.wants_gradient;
        let shares = is_used.then(|| formula.shares(terms.shape())).flatten();
        let likely_gaps = (is_used && formula.wants_entropy).then(|| &terms * (-&shifted).min(f32::MAX));
        let shared_gaps = |shares: &Array<'a>| -unless_zero(shares, shares * &shifted).sum(1);
        let row = whole.unwrap_or_else(|| Summary {
            max,
            others: terms.sum(1),
            shares: shares.as_ref().map(|shares| shares.sum(1)),
            shared_gaps: shares.as_ref().filter(|_| formula.wants_results).map(shared_gaps),
            likely_gaps: likely_gaps.as_ref().map(|gaps| gaps.sum(1)),
            target,
            best,
        });
        (Scan { terms, shares, likely_gaps, cap_slopes }, row)
    }

    fn gradient(self, formula: &Formula<'a>, conclusion: &Conclusion<'_, 'a>) -> Array<'a> {
        let (Scan { terms, shares, likely_gaps, cap_slopes }, slopes) = (self, conclusion.slopes());
        let by_gaps = likely_gaps.into_iter().zip(slopes.term_gap);
        let by_terms = by_gaps.fold(terms * slopes.term, |by_terms, (gaps, slope)| by_terms + gaps * slope);
        let gradient =
            shares.into_iter().fold(by_terms, |by_terms, shares| by_terms - shares * &slopes.share);
        cap_slopes
            .into_iter()
            .fold(formula.with_target(gradient, slopes.target), |gradient, slopes| gradient * slopes)
    }
}

/// In f32, since the vendor's results have their input's dtype.
fn log_softmax<'a>(logits: &Array<'a>, targets: &Indices<'a>) -> Array<'a> {
    let (queue, rows) = (logits.queue(), &logits.shape()[..1]);
    let [losses, z_losses, log_sums] = [(); 3].map(|()| queue.empty(rows, DType::F32));
    queue.produce(logits.shape(), DType::F32, |out| {
        let targets = targets.reshape(rows);
        // SAFETY: they are among the logits' classes.
        let targets = unsafe { targets.vouched() };
        CrossEntropyLoss::run(queue, logits, targets, &losses, out, &z_losses, &log_sums)
    })
}
