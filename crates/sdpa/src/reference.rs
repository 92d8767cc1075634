//! The formula in f64, for one query. `keys` and `values` hold the rows that it sees.

use backfuse_tensor::{DType, Real};

/// The query's output.
pub fn forward(query: &[Real], keys: &[&[Real]], values: &[&[Real]], scale: Real, dtype: DType) -> Vec<Real> {
    let (terms, total) = softmax_terms(query, keys, scale);
    // Matrix units take their operands in the inputs' dtype, here and in `backward`.
    let weights: Vec<_> = terms.iter().map(|term| term.rounded(dtype) / total).collect();
    combine(&weights, values, query.len()).map(|value| value.rounded(dtype)).collect()
}

/// One query's share of the gradients.
pub struct Backward {
    /// The query's own gradient.
    pub query: Vec<Real>,
    /// For each key, the multiple of the query that its gradient gains.
    pub key_weights: Vec<Real>,
    /// For each value, the multiple of the upstream gradient that its gradient gains.
    pub value_weights: Vec<Real>,
}

/// The gradients that one query gives rise to.
pub fn backward(
    query: &[Real],
    keys: &[&[Real]],
    values: &[&[Real]],
    upstream: &[Real],
    scale: Real,
    dtype: DType,
) -> Backward {
    let (terms, total) = softmax_terms(query, keys, scale);
    let probabilities: Vec<_> = terms.iter().map(|&term| term / total).collect();
    let expected = Real::dot(upstream, &forward(query, keys, values, scale, dtype));
    let score_grad = |(&p, &value): (&Real, &&[Real])| {
        (p * (Real::dot(upstream, value) - expected)).rounded(dtype) * scale
    };
    let key_weights: Vec<_> = probabilities.iter().zip(values).map(score_grad).collect();
    Backward {
        query: combine(&key_weights, keys, query.len()).map(|value| value.rounded(dtype)).collect(),
        value_weights: probabilities.iter().map(|p| p.rounded(dtype)).collect(),
        key_weights,
    }
}

/// `exp(score - largest)` for each key, and their sum.
fn softmax_terms(query: &[Real], keys: &[&[Real]], scale: Real) -> (Vec<Real>, Real) {
    let scores: Vec<_> = keys.iter().map(|&key| Real::dot(query, key) * scale).collect();
    let largest = scores.iter().copied().max_by(|a, b| a.value.total_cmp(&b.value)).unwrap_or_default();
    let terms: Vec<_> = scores.iter().map(|&score| (score - largest).exp()).collect();
    let total = terms.iter().copied().sum();
    (terms, total)
}

fn combine(weights: &[Real], rows: &[&[Real]], size: usize) -> impl Iterator<Item = Real> {
    (0..size).map(move |col| Real::dot(weights, rows.iter().map(|row| &row[col])))
}
