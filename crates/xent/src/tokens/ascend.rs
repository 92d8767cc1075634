use backfuse_aclnn::{Array, Indices, Queue};
use backfuse_core::fault::BAD_INDEX;
use backfuse_tensor::{DType, Result, Scalar, Tensor};

use crate::Options;

/// Hard labels, each as a column with a row for each token.
pub struct Targets<'a> {
    given: Array<'a>,
    limit: usize,
    /// 0 for a token that is ignored or bad, so that no operator follows its label.
    pub classes: Indices<'a>,
    pub is_ignored: Array<'a>,
    pub is_bad: Array<'a>,
}

impl<'a> Targets<'a> {
    pub fn new(given: &Array<'a>, limit: usize, ignore_index: i64) -> Targets<'a> {
        let given = given.column().wide();
        let is_ignored = given.equals(ignore_index);
        let (classes, is_bad) = is_ignored.choose(0usize, &given).within(limit);
        let is_bad = if limit == 0 { !&is_ignored } else { is_bad };
        Targets { given, limit, classes, is_ignored, is_bad }
    }

    /// Reports the first bad one. `token` gives a row's token.
    pub fn report(&self, op: &'static str, token: impl FnOnce(&Indices<'a>) -> Array<'a>) -> Result<()> {
        self.given.queue().report((op, BAD_INDEX), &self.is_bad, |first| {
            [token(first).into(), self.given.flat().rows(first).into(), self.limit.into()]
        })
    }
}

pub fn tally(queue: Queue<'_>, targets: &Tensor, classes: usize, options: &Options) -> Result<[Scalar; 2]> {
    let targets = queue.array(targets).flat().wide();
    let is_kept = targets.differs_from(options.ignore_index);
    let kept = is_kept.cast(DType::F32).sum(0);
    let total = match queue.optional(options.weight.as_ref()) {
        Some(weights) => is_kept.choose(weights.rows(&targets.within(classes).0), 0.0).sum(0),
        None => kept.clone(),
    };
    Ok([total.into_tensor()?.into(), kept.into_tensor()?.into()])
}

/// `most_kept` is below the number of targets.
pub fn kept_first(
    queue: Queue<'_>,
    targets: &Tensor,
    ignore_index: i64,
    most_kept: usize,
    order: &Tensor,
) -> Result<()> {
    let (is_ignored, tokens) =
        queue.array(targets).flat().equals(ignore_index).cast(DType::F32).sorted(false);
    let is_one_too_many = is_ignored.narrow(0, most_kept, 1).equals(0.0);
    queue.report((super::TOO_MANY_KEPT, BAD_INDEX), &is_one_too_many, |only| {
        [tokens.values().narrow(0, most_kept, 1).rows(only).into(), most_kept.into(), most_kept.into()]
    })?;
    queue.array(order).assign(tokens.values())
}
