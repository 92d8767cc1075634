//! The formula in f64.

use backfuse_tensor::{DType, Real};

/// The loss of one kept row over `divisor`, before rounding.
pub fn loss(logits: &[Real], target: usize, divisor: Real) -> Real {
    let (shifted, leader) = shift(logits);
    // The leader's term is exactly 1, so it is left to `ln_1p`: a confident row keeps its tiny loss.
    let others: Real = all_but(leader, &shifted).map(Real::exp).sum();
    (others.ln_1p() - shifted[target]) / divisor
}

/// The gradient of one kept row: softmax less the one-hot target, over `divisor`, times `upstream`.
pub fn gradient(logits: &[Real], target: usize, divisor: Real, upstream: Real, dtype: DType) -> Vec<Real> {
    let terms: Vec<_> = shift(logits).0.into_iter().map(Real::exp).collect();
    let others: Real = all_but(target, &terms).sum();
    let total = others + terms[target];
    let element = |(class, &term)| {
        // `p - 1` would lose every digit as p nears 1.
        let unit = if class == target { -others } else { term } / total / divisor;
        // f16 is rounded only after the upstream value, which may carry a loss scale.
        let stored = if dtype == DType::F16 { unit } else { unit.rounded(dtype) };
        (stored * upstream).rounded(dtype)
    };
    terms.iter().enumerate().map(element).collect()
}

/// The logits less the largest, and its class.
fn shift(logits: &[Real]) -> (Vec<Real>, usize) {
    let leader = (0..logits.len()).max_by(|&a, &b| logits[a].value.total_cmp(&logits[b].value)).unwrap_or(0);
    (logits.iter().map(|&logit| logit - logits[leader]).collect(), leader)
}

fn all_but(skipped: usize, values: &[Real]) -> impl Iterator<Item = Real> {
    values[..skipped].iter().chain(&values[skipped + 1..]).copied()
}
