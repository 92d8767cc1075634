//! [`crate::rows::summary::Summary`] for a column of rows. What nothing needs is `None`.

use std::mem::offset_of;

use backfuse_aclnn::Array;
use backfuse_tensor::Result;

use super::formula::Formula;
use crate::rows::summary::Summary as Stored;

/// `max` need only be near the largest logit, unless the loss needs the log-sum itself.
pub struct Summary<'a> {
    pub max: Array<'a>,
    pub others: Array<'a>,
    pub shares: Option<Array<'a>>,
    pub shared_gaps: Option<Array<'a>>,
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
        let fields = [
            (field!(out, max), Some(self.max)),
            (field!(out, others), Some(self.others)),
            (field!(out, shares), self.shares),
            (field!(out, shared_gaps), self.shared_gaps),
            (field!(out, likely_gaps), self.likely_gaps),
            (field!(out, target), self.target),
            (field!(out, best).words(), self.best),
        ];
        fields.into_iter().try_for_each(|(out, values)| values.map_or(Ok(()), |values| out.assign(values)))
    }

    /// From `[ranks, rows, fields]`.
    pub fn merge(formula: &Formula<'a>, parts: &Array<'a>) -> Summary<'a> {
        let (maxima, others, shares) = (field!(parts, max), field!(parts, others), field!(parts, shares));
        let (max, total) = (maxima.largest(0), |terms: &Array<'a>| terms.sum(0).column());
        let shifts = (&max - &maxima).min(f32::MAX);
        let shrinks = (&shifts * -formula.criterion.sharpness()).exp();
        let shared_gaps = || total(&(field!(parts, shared_gaps) + &shares * &shifts));
        let likely_gaps = || total(&(field!(parts, likely_gaps) * &shrinks + &others * (&shifts * &shrinks)));
        let best = || {
            maxima.equals(&max).choose(field!(parts, best).words(), i64::from(i32::MAX)).smallest(0).column()
        };
        Summary {
            others: total(&(&others * &shrinks)),
            shares: formula.has_shares().then(|| total(&shares)),
            shared_gaps: (formula.has_shares() && formula.wants_results).then(shared_gaps),
            likely_gaps: formula.wants_entropy.then(likely_gaps),
            target: Some(total(&field!(parts, target))),
            best: formula.predicts().then(best),
            max: max.column(),
        }
    }
}
