//! The formula in f64, for one head of one token.

use backfuse_tensor::{DType, Real};

use crate::Pairing;

/// The rotated head. There is a cosine and a sine for each pair.
pub fn forward(head: &[Real], cos: &[Real], sin: &[Real], pairing: Pairing, dtype: DType) -> Vec<Real> {
    let mut turned = head.to_vec();
    for (pair, (&cosine, &sine)) in cos.iter().zip(sin).enumerate() {
        let (first, second) = match pairing {
            Pairing::Half => (pair, pair + cos.len()),
            Pairing::Interleaved => (2 * pair, 2 * pair + 1),
        };
        turned[first] = (head[first] * cosine - head[second] * sine).rounded(dtype);
        turned[second] = (head[second] * cosine + head[first] * sine).rounded(dtype);
    }
    turned
}

/// The head's gradient: the upstream gradient, rotated the other way.
pub fn backward(upstream: &[Real], cos: &[Real], sin: &[Real], pairing: Pairing, dtype: DType) -> Vec<Real> {
    forward(upstream, cos, &sin.iter().map(|&sin| -sin).collect::<Vec<_>>(), pairing, dtype)
}
