//! The loss of an input that is probabilities already.

use backfuse_aclnn::Array;
use backfuse_tensor::DType;

use super::formula::{Factors, Formula, Outcome, sum, unless_zero};

pub fn outcome<'a>(formula: &Formula<'a>, factors: &Factors<'a>, input: &Array<'a>) -> Outcome<'a> {
    let (input, scale) = (input.wide(), -&factors.scale);
    let (shares, target) =
        (formula.shares(input.shape()), factors.label.as_ref().zip(formula.at_target(&input)));
    let loss = || {
        let weighted =
            |shares: &Array<'a>, input: &Array<'a>| unless_zero(shares, shares * input.ln()).sum(1);
        let by_target = target.as_ref().map(|(label, own)| weighted(label, own));
        &scale
            * sum([by_target, shares.as_ref().map(|shares| weighted(shares, &input))])
                .expect("a label is hard or soft")
    };
    let gradient = || {
        let slopes = |shares: &Array<'a>, input: &Array<'a>| unless_zero(shares, shares / input) * &scale;
        let others = match &shares {
            Some(shares) => slopes(shares, &input),
            None => formula.queue.full(input.shape(), 0.0, DType::F32),
        };
        formula.with_target(others, target.as_ref().map(|(label, own)| slopes(label, own)))
    };
    Outcome {
        loss: formula.wants_results.then(loss),
        best: formula.predicts().then(|| formula.first_at(&input, &input.largest(1))),
        gradient: formula.wants_gradient.then(gradient),
        ..Outcome::default()
    }
}
