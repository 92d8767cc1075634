//! The formula in f64, for one head of one token.

use backfuse_tensor::{DType, Real};

/// The rotated head.
pub fn forward(head: &[Real], cos: &[Real], sin: &[Real], dtype: DType) -> Vec<Real> {
    let (first, second) = head.split_at(head.len() / 2);
    let pairs = 0..first.len();
    let new_first = pairs.clone().map(|i| first[i] * cos[i] - second[i] * sin[i]);
    let new_second = pairs.map(|i| second[i] * cos[i] + first[i] * sin[i]);
    new_first.chain(new_second).map(|value| value.rounded(dtype)).collect()
}

/// The head's gradient: the upstream gradient, rotated the other way.
pub fn backward(upstream: &[Real], cos: &[Real], sin: &[Real], dtype: DType) -> Vec<Real> {
    forward(upstream, cos, &sin.iter().map(|&sin| -sin).collect::<Vec<_>>(), dtype)
}
