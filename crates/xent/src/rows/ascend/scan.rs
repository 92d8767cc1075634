//! The work on every logit of a block.
//!
//! The vendor's loss only shifts the logits here. Its results carry the rounding of `max + ln(sum)`, which
//! swallows the loss of a confident row and the whole sum of large logits. That error is common to a row, so
//! summing again removes it. Its gradient would keep the error, and knows neither smoothing nor z-loss.

use backfuse_aclnn::{Array, Block, Indices, operators::CrossEntropyLoss};
use backfuse_tensor::DType;

use super::summary::{Conclusion, Formula, Slopes, Summary};

/// Each row's target.
pub struct Target<'a> {
    /// Among this rank's classes, and 0 if it is elsewhere.
    class: Indices<'a>,
    is_elsewhere: Option<Array<'a>>,
    /// Its class's weight times the part of the label that it has.
    label: Array<'a>,
}

impl<'a> Target<'a> {
    pub fn new(formula: &Formula<'a>, classes: &Indices<'a>) -> Target<'a> {
        let (split, part) = (&formula.criterion.classes, formula.given() + formula.criterion.even_share());
        let own = split.group.as_ref().map(|_| (classes.values() - split.own.start).within(split.own.len()));
        let (class, is_elsewhere) = own.unzip();
        let label = match &formula.weights {
            Some(weights) => weights.rows(classes) * part,
            None => classes.values().queue().constant(part, DType::F32),
        };
        Target { class: class.unwrap_or_else(|| classes.clone()), is_elsewhere, label: label.column() }
    }

    pub fn block(&self, block: &Block) -> Target<'a> {
        let is_elsewhere = self.is_elsewhere.as_ref().map(|flags| flags.block(block));
        Target { class: self.class.block(block), is_elsewhere, label: self.label.block(block) }
    }

    /// 0 where it is elsewhere.
    fn read(&self, matrix: &Array<'a>) -> Array<'a> {
        self.is_elsewhere
            .iter()
            .fold(matrix.columns(&self.class), |own, elsewhere| elsewhere.choose(0.0, own))
    }

    /// `matrix`, which nothing else may share, with `values` at the targets.
    fn replace(&self, matrix: Array<'a>, values: Array<'a>) -> Array<'a> {
        let keep = |values, elsewhere: &Array<'a>| elsewhere.choose(matrix.columns(&self.class), values);
        let outcome = matrix.put_columns(&self.class, &self.is_elsewhere.iter().fold(values, keep));
        matrix.failed_if(outcome)
    }
}

/// What the softmax and the gradient need of each logit. [`super::super::summary`] explains the words.
pub struct Scan<'a> {
    target: Option<Target<'a>>,
    /// `exp(-gap)` with 0 at the target, or else the input if that is probabilities.
    terms: Array<'a>,
    use_softmax: bool,
    /// With 0 at the target.
    shares: Option<Array<'a>>,
    /// Finite. For the entropy.
    gaps: Option<Array<'a>>,
    cap_slopes: Option<Array<'a>>,
}

impl<'a> Scan<'a> {
    /// Also returns the rows' summary, which is `whole` if the ranks have merged theirs.
    pub fn new(
        formula: &Formula<'a>,
        logits: &Array<'a>,
        (target, soft): (Option<Target<'a>>, Option<Array<'a>>),
        whole: Option<Summary<'a>>,
    ) -> (Scan<'a>, Summary<'a>) {
        let (queue, criterion, use_softmax) =
            (logits.queue(), formula.criterion, formula.criterion.options.use_softmax);
        let (mut logits, mut cap_slopes) = (logits.wide(), None);
        if let Some(cap) = criterion.options.softcap {
            let tanh = (logits / cap).tanh();
            (logits, cap_slopes) = (&tanh * cap, Some(-(&tanh * &tanh) + 1.0));
        }
        let clear = |matrix| match &target {
            Some(target) => target.replace(matrix, queue.constant(0.0, DType::F32)),
            None => matrix,
        };
        let shares = formula.shares(soft).map(|shares| match target {
            Some(_) => clear(shares.broadcast_to(logits.shape()).copy()),
            None => shares,
        });

        let needs_true_max =
            formula.z_scale.is_some() || criterion.predicts() || criterion.classes.group.is_some();
        let is_fused =
            use_softmax && !needs_true_max && !formula.has_entropy() && CrossEntropyLoss::is_usable();
        let fused_target = target.as_ref().filter(|_| is_fused);
        let max = match (&whole, fused_target) {
            (Some(whole), _) => whole.max.clone(),
            (None, Some(target)) => {
                logits = log_softmax(&logits, &target.class);
                queue.constant(0.0, DType::F32)
            }
            (None, None) => logits.largest(1).max(f32::MIN),
        };
        let own = whole.is_none().then(|| {
            let best =
                criterion.predicts().then(|| logits.equals(&max).first_true() + criterion.classes.own.start);
            (target.as_ref().map(|target| target.read(&logits)), best)
        });
        let (shifted, terms) = match use_softmax {
            true => {
                let shifted = if fused_target.is_some() { logits } else { logits - &max };
                (shifted.clone(), clear((shifted * criterion.sharpness()).exp()))
            }
            false => (logits.ln(), logits),
        };
        let gaps = formula.has_entropy().then(|| (-&shifted).min(f32::MAX));
        let summary = whole.or_else(|| {
            let (target, best) = own?;
            Some(Summary {
                max,
                others: terms.sum(1),
                shares: shares
                    .as_ref()
                    .map(|shares| [shares.sum(1), -unless_zero(shares, shares * &shifted).sum(1)]),
                likely_gaps: gaps.as_ref().map(|gaps| (&terms * gaps).sum(1)),
                target,
                best,
            })
        });
        (Scan { target, terms, use_softmax, shares, gaps, cap_slopes }, summary.expect("one or the other"))
    }

    pub fn label(&self) -> Option<Array<'a>> {
        self.target.as_ref().map(|target| target.label.clone())
    }

    pub fn softmax(&self, conclusion: &Conclusion<'a>) -> Array<'a> {
        self.with_target(&self.terms / &conclusion.total, conclusion.target_probability())
    }

    pub fn gradient(self, slopes: &Slopes<'a>) -> Array<'a> {
        let (terms, shares) = (&self.terms, self.shares.as_ref());
        let gradient = match (self.use_softmax, shares) {
            (true, _) => {
                let by_gaps = self.gaps.iter().zip(&slopes.term_gap);
                let by_terms =
                    terms * by_gaps.fold(slopes.term.clone(), |term, (gaps, slope)| term + gaps * slope);
                shares.into_iter().fold(by_terms, |by_terms, shares| by_terms - shares * &slopes.share)
            }
            (false, Some(shares)) => unless_zero(shares, shares / terms) * -&slopes.share,
            (false, None) => terms.queue().full(terms.shape(), 0.0, DType::F32),
        };
        self.cap_slopes
            .iter()
            .fold(self.with_target(gradient, slopes.target.clone()), |gradient, slopes| gradient * slopes)
    }

    fn with_target(&self, matrix: Array<'a>, values: Option<Array<'a>>) -> Array<'a> {
        self.target.iter().zip(values).fold(matrix, |matrix, (target, values)| target.replace(matrix, values))
    }
}

/// A class without a share adds nothing, even if it is impossible.
pub fn unless_zero<'a>(shares: &Array<'a>, values: Array<'a>) -> Array<'a> {
    shares.equals(0.0).choose(0.0, values)
}

/// In f32, since the vendor's results have their input's dtype.
fn log_softmax<'a>(logits: &Array<'a>, targets: &Indices<'a>) -> Array<'a> {
    let (queue, rows) = (logits.queue(), &logits.shape()[..1]);
    let [losses, z_losses, log_sums] = [(); 3].map(|()| queue.empty(rows, DType::F32));
    queue.produce(logits.shape(), DType::F32, |out| {
        CrossEntropyLoss::run(queue, logits, &targets.reshape(rows), &losses, out, &z_losses, &log_sums)
    })
}
