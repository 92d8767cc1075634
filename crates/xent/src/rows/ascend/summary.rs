//! [`super::super::summary`] for a column of rows at once. What an option leaves out is `None`, and costs nothing.

use std::mem::offset_of;

use backfuse_aclnn::{Array, Block};
use backfuse_tensor::{DType, Result};

use super::scan::unless_zero;
use crate::{criterion::Criterion, rows::summary::Summary as Stored};

/// `max` need only be near the largest logit, unless the loss needs the log-sum itself.
pub struct Summary<'a> {
    pub max: Array<'a>,
    pub others: Array<'a>,
    /// `shares` and `shared_gaps`.
    pub shares: Option<[Array<'a>; 2]>,
    pub likely_gaps: Option<Array<'a>>,
    pub target: Option<Array<'a>>,
    pub best: Option<Array<'a>>,
}

/// One field of summaries as ranks exchange them.
macro_rules! field {
    ($summaries:expr, $name:ident) => {
        $summaries.narrow($summaries.shape().len() - 1, offset_of!(Stored, $name) / 4, 1)
    };
}

impl<'a> Summary<'a> {
    pub fn store(self, out: &Array<'a>) -> Result<()> {
        out.assign(0.0)?;
        let [shares, shared_gaps] = self.shares.map_or([None, None], |both| both.map(Some));
        let fields = [
            (field!(out, max), Some(self.max)),
            (field!(out, others), Some(self.others)),
            (field!(out, shares), shares),
            (field!(out, shared_gaps), shared_gaps),
            (field!(out, likely_gaps), self.likely_gaps),
            (field!(out, target), self.target),
            (field!(out, best).words(), self.best),
        ];
        fields.into_iter().try_for_each(|(out, values)| values.map_or(Ok(()), |values| out.assign(values)))
    }
}

#[derive(Clone)]
pub struct Formula<'a> {
    pub criterion: &'a Criterion,
    pub is_soft: bool,
    /// What the cross entropy is multiplied by, which is NaN for a bad target; and the same of the z-loss.
    pub scale: Array<'a>,
    pub z_scale: Option<Array<'a>>,
    /// Of all ranks' classes.
    pub weights: Option<Array<'a>>,
}

impl<'a> Formula<'a> {
    pub fn block(&self, block: &Block) -> Formula<'a> {
        Formula { scale: self.scale.block(block), ..self.clone() }
    }

    pub fn has_shares(&self) -> bool {
        self.is_soft || self.criterion.options.label_smoothing > 0.0
    }

    pub fn has_entropy(&self) -> bool {
        self.criterion.temperature.is_some()
    }

    pub fn given(&self) -> f32 {
        1.0 - self.criterion.options.label_smoothing
    }

    /// Of this rank's classes, and of each row if the labels are soft.
    pub fn shares(&self, soft: Option<Array<'a>>) -> Option<Array<'a>> {
        let own = &self.criterion.classes.own;
        let labels = self.has_shares().then(|| match soft {
            Some(soft) => soft * self.given() + self.criterion.even_share(),
            None => self.scale.queue().constant(self.criterion.even_share(), DType::F32),
        })?;
        Some(
            self.weights
                .iter()
                .fold(labels, |labels, weights| labels * weights.narrow(0, own.start, own.len())),
        )
    }

    /// From `[ranks, rows, fields]`.
    pub fn merge(&self, parts: &Array<'a>) -> Summary<'a> {
        let (maxima, others, total) =
            (field!(parts, max), field!(parts, others), |terms: Array<'a>| terms.sum(0).column());
        let max = maxima.largest(0);
        let shifts = (&max - &maxima).min(f32::MAX);
        let shrinks = (&shifts * -self.criterion.sharpness()).exp();
        let shares = || {
            let shares = field!(parts, shares);
            [total(shares.clone()), total(field!(parts, shared_gaps) + shares * &shifts)]
        };
        let likely_gaps = || total(field!(parts, likely_gaps) * &shrinks + &others * (&shifts * &shrinks));
        let best = || {
            maxima.equals(&max).choose(field!(parts, best).words(), i64::from(i32::MAX)).smallest(0).column()
        };
        Summary {
            others: total(&others * &shrinks),
            shares: self.has_shares().then(shares),
            likely_gaps: self.has_entropy().then(likely_gaps),
            target: Some(total(field!(parts, target))),
            best: self.criterion.predicts().then(best),
            max: max.column(),
        }
    }

    /// `label` is the target's, if the labels are hard.
    pub fn conclude(&'a self, row: Summary<'a>, label: Option<Array<'a>>) -> Conclusion<'a> {
        let use_softmax = self.criterion.options.use_softmax;
        let target = label.zip(row.target.clone()).map(|(label, logit)| {
            let lead =
                if use_softmax { (&row.max - &logit) * self.criterion.sharpness() } else { -logit.ln() };
            Hard { label, term: if use_softmax { (-&lead).exp() } else { logit }, lead }
        });
        let total = target.iter().fold(row.others.clone(), |others, target| others + &target.term);
        let (log_total, surprise) = match &target {
            Some(Hard { lead, term, .. }) if use_softmax => {
                // Where the target outweighs the others, the sum would swallow them.
                let (is_confident, small, large) =
                    (row.others.is_below(term), (&row.others / term).ln_1p(), total.ln());
                (is_confident.choose(&small - lead, &large), Some(is_confident.choose(small, large + lead)))
            }
            _ => (total.ln(), target.as_ref().map(|target| target.lead.clone())),
        };
        let log_sum = self.z_scale.as_ref().map(|_| &row.max * self.criterion.sharpness() + &log_total);
        let mean_gap = row.likely_gaps.as_ref().zip(target.as_ref()).map(|(likely_gaps, target)| {
            (likely_gaps * self.criterion.sharpness() + target.likely_gap()) / &total
        });
        Conclusion { formula: self, row, target, total, log_total, surprise, log_sum, mean_gap }
    }
}

/// A hard label's class.
struct Hard<'a> {
    label: Array<'a>,
    /// Its gap times the sharpness, and `exp(-lead)`.
    lead: Array<'a>,
    term: Array<'a>,
}

impl<'a> Hard<'a> {
    fn likely_gap(&self) -> Array<'a> {
        &self.term * self.lead.min(f32::MAX)
    }
}

/// What follows from whole rows' summaries.
pub struct Conclusion<'a> {
    formula: &'a Formula<'a>,
    row: Summary<'a>,
    target: Option<Hard<'a>>,
    pub total: Array<'a>,
    log_total: Array<'a>,
    /// Minus the logarithm of the target's probability.
    surprise: Option<Array<'a>>,
    log_sum: Option<Array<'a>>,
    mean_gap: Option<Array<'a>>,
}

pub struct Slopes<'a> {
    pub term: Array<'a>,
    pub term_gap: Option<Array<'a>>,
    pub share: Array<'a>,
    pub target: Option<Array<'a>>,
}

impl<'a> Conclusion<'a> {
    pub fn loss(&self) -> Array<'a> {
        let by_target = self.target.as_ref().zip(self.surprise.as_ref());
        let by_target = by_target.map(|(Hard { label, .. }, surprise)| unless_zero(label, label * surprise));
        let by_shares =
            self.row.shares.as_ref().map(|[shares, gaps]| match self.formula.criterion.options.use_softmax {
                true => shares * &self.log_total + gaps * self.formula.criterion.sharpness(),
                false => gaps.clone(),
            });
        let cross_entropy = sum([by_target, by_shares]).expect("a label is hard or soft");
        self.z_loss().into_iter().fold(&self.formula.scale * cross_entropy, |loss, z_loss| loss + z_loss)
    }

    pub fn z_loss_or_zero(&self) -> Array<'a> {
        self.z_loss().unwrap_or_else(|| self.total.queue().full(self.total.shape(), 0.0, DType::F32))
    }

    pub fn entropy(&self) -> Option<Array<'a>> {
        self.mean_gap.as_ref().map(|mean_gap| &self.log_total + mean_gap)
    }

    /// A row of NaN predicts class 0.
    pub fn best(&self) -> Option<Array<'a>> {
        self.row.best.as_ref().map(|best| best.within(self.formula.criterion.classes.all).0.values().clone())
    }

    pub fn target_probability(&self) -> Option<Array<'a>> {
        self.target.as_ref().map(|target| &target.term / &self.total)
    }

    /// `upstream` multiplies the slopes of the loss and of the entropy. One that is absent there is 0.
    pub fn slopes(&self, upstream: Option<[Option<Array<'a>>; 2]>) -> Slopes<'a> {
        let (Conclusion { formula, row, total, .. }, sharpness) = (self, self.formula.criterion.sharpness());
        let (share, by_entropy) = match upstream {
            Some([Some(by_loss), by_entropy]) => (&formula.scale * by_loss * sharpness, by_entropy),
            Some([None, by_entropy]) => (&formula.scale * 0.0, by_entropy),
            None => (formula.scale.clone(), None),
        };
        if !formula.criterion.options.use_softmax {
            let target = self
                .target
                .as_ref()
                .map(|Hard { label, term, .. }| -&share * unless_zero(label, label / term));
            return Slopes { term: share.clone(), term_gap: None, share, target };
        }
        let by_entropy = by_entropy.map(|upstream| upstream * sharpness);
        let common = sum([
            row.shares.as_ref().map(|[shares, _]| &share * shares),
            self.z_factor().map(|factor| factor * 2.0),
            by_entropy
                .as_ref()
                .zip(self.mean_gap.as_ref())
                .map(|(by_entropy, mean_gap)| -(by_entropy * mean_gap)),
        ]);
        let by_label = self.target.as_ref().map(|target| &share * &target.label);
        let target = self.target.as_ref().zip(by_label.as_ref()).and_then(|(target, by_label)| {
            let parts = [
                common.as_ref().map(|common| common * &target.term),
                by_entropy.as_ref().map(|by_entropy| by_entropy * target.likely_gap()),
                Some(-(by_label * &row.others)),
            ];
            sum(parts).map(|sum| sum / total)
        });
        Slopes {
            term: sum([common, by_label]).expect("a label is hard or soft") / total,
            term_gap: by_entropy.map(|by_entropy| by_entropy * sharpness / total),
            share,
            target,
        }
    }

    fn z_factor(&self) -> Option<Array<'a>> {
        self.formula.z_scale.as_ref().zip(self.log_sum.as_ref()).map(|(z_scale, log_sum)| z_scale * log_sum)
    }

    fn z_loss(&self) -> Option<Array<'a>> {
        self.z_factor().zip(self.log_sum.as_ref()).map(|(factor, log_sum)| factor * log_sum)
    }
}

fn sum<'a, const N: usize>(terms: [Option<Array<'a>>; N]) -> Option<Array<'a>> {
    terms.into_iter().flatten().reduce(|sum, term| sum + term)
}
