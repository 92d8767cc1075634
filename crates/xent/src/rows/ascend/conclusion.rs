//! What follows from whole rows' summaries, as in [`crate::rows::summary::Formula::conclude`].

use std::cell::OnceCell;

use backfuse_aclnn::Array;

use super::{
    formula::{Factors, Formula, Outcome, sum, unless_zero},
    summary::Summary,
};

pub struct Conclusion<'b, 'a> {
    formula: &'b Formula<'a>,
    factors: &'b Factors<'a>,
    row: Summary<'a>,
    target: Option<Hard<'a>>,
    /// The sum of `exp(-gap)` over all classes.
    pub total: Array<'a>,
    /// Each is computed when first asked for.
    logs: OnceCell<[Array<'a>; 3]>,
    log_total: OnceCell<Array<'a>>,
}

/// A hard label's class: its gap times the sharpness, and `exp(-lead)`.
struct Hard<'a> {
    lead: Array<'a>,
    term: Array<'a>,
}

/// A logit's gradient is `exp(-gap) * (term + gap * term_gap) - share * share`, times the cap's slope.
pub struct Slopes<'a> {
    pub term: Array<'a>,
    pub term_gap: Option<Array<'a>>,
    pub share: Array<'a>,
    pub target: Option<Array<'a>>,
}

impl<'b, 'a> Conclusion<'b, 'a> {
    pub fn new(formula: &'b Formula<'a>, factors: &'b Factors<'a>, row: Summary<'a>) -> Self {
        let lead = row.target.as_ref().map(|logit| (&row.max - logit) * formula.criterion.sharpness());
        let target = lead.map(|lead| Hard { term: (-&lead).exp(), lead });
        let total = target.iter().fold(row.others.clone(), |others, target| others + &target.term);
        Conclusion { formula, factors, row, target, total, logs: OnceCell::new(), log_total: OnceCell::new() }
    }

    /// Of the tokens, if they are wanted.
    pub fn results(&self) -> Outcome<'a> {
        if !self.formula.wants_results {
            return Outcome::default();
        }
        let by_target = self.target.as_ref().zip(self.factors.label.as_ref()).map(|(target, label)| {
            let [is_confident, small, large] = self.logs(target);
            unless_zero(label, label * is_confident.choose(small, large + &target.lead))
        });
        let by_shares = self.row.shares.as_ref().zip(self.row.shared_gaps.as_ref());
        let by_shares = by_shares.map(|(shares, gaps)| shares * self.log_total() + gaps * self.sharpness());
        let cross_entropy = sum([by_target, by_shares]).expect("a label is hard or soft");
        let z_loss = self.factors.z_scale.as_ref().map(|z_scale| {
            let log_sum = self.log_sum();
            z_scale * &log_sum * log_sum
        });
        Outcome {
            loss: sum([Some(&self.factors.scale * cross_entropy), z_loss.clone()]),
            z_loss,
            entropy: self.mean_gap().map(|mean_gap| self.log_total() + mean_gap),
            best: self.row.best.clone(),
            ..Outcome::default()
        }
    }

    pub fn target_probability(&self) -> Option<Array<'a>> {
        self.target.as_ref().map(|target| &target.term / &self.total)
    }

    pub fn slopes(&self) -> Slopes<'a> {
        let (Conclusion { factors, row, total, .. }, sharpness) = (self, self.sharpness());
        // With an entropy there are two upstream values, so neither can be applied last.
        let (share, by_entropy) = match (self.formula.criterion.temperature, &factors.upstream) {
            (Some(_), [by_loss, by_entropy]) => (
                by_loss
                    .as_ref()
                    .map_or_else(|| &factors.scale * 0.0, |by_loss| &factors.scale * by_loss * sharpness),
                by_entropy.as_ref().map(|by_entropy| by_entropy * sharpness),
            ),
            (None, _) => (factors.scale.clone(), None),
        };
        let common = sum([
            row.shares.as_ref().map(|shares| &share * shares),
            factors.z_scale.as_ref().map(|z_scale| z_scale * self.log_sum() * 2.0),
            by_entropy.as_ref().and_then(|by_entropy| Some(-(by_entropy * self.mean_gap()?))),
        ]);
        let by_label = factors.label.as_ref().map(|label| &share * label);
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

    /// Whether the target outweighs the others, so that the total would swallow them; minus the logarithm of its
    /// probability if so; and the logarithm of the total if not.
    fn logs(&self, target: &Hard<'a>) -> &[Array<'a>; 3] {
        let others = &self.row.others;
        self.logs
            .get_or_init(|| [others.is_below(&target.term), (others / &target.term).ln_1p(), self.total.ln()])
    }

    fn log_total(&self) -> &Array<'a> {
        self.log_total.get_or_init(|| {
            let Some(target) = &self.target else { return self.total.ln() };
            let [is_confident, small, large] = self.logs(target);
            is_confident.choose(small - &target.lead, large)
        })
    }

    fn log_sum(&self) -> Array<'a> {
        &self.row.max * self.sharpness() + self.log_total()
    }

    fn mean_gap(&self) -> Option<Array<'a>> {
        let (likely_gaps, target) = self.row.likely_gaps.as_ref().zip(self.target.as_ref())?;
        Some((likely_gaps * self.sharpness() + target.likely_gap()) / &self.total)
    }

    fn sharpness(&self) -> f32 {
        self.formula.criterion.sharpness()
    }
}

impl<'a> Hard<'a> {
    fn likely_gap(&self) -> Array<'a> {
        &self.term * self.lead.min(f32::MAX)
    }
}
