//! The formula in f64, for one query.

use backfuse_tensor::{DType, Real};

/// A key that the query sees.
pub struct Key<'a> {
    /// Its row of k.
    pub key: &'a [Real],
    /// Its row of v.
    pub value: &'a [Real],
    /// What a float mask adds to its score.
    pub bias: Option<Real>,
    /// What dropout multiplies its probability by.
    pub survival: Option<Real>,
}

/// A query, with all that its results depend on.
pub struct Query<'a> {
    /// Its row of q.
    pub query: &'a [Real],
    /// The keys that it sees.
    pub keys: &'a [Key<'a>],
    /// The size of a value.
    pub value_size: usize,
    /// Multiplies the scores.
    pub scale: Real,
    /// Bounds the scaled scores.
    pub softcap: Option<Real>,
    /// Of the inputs, in which matrix units take all their operands.
    pub dtype: DType,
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

impl Key<'_> {
    fn dropped(&self, weight: Real) -> Real {
        self.survival.map_or(weight, |survival| weight * survival)
    }
}

impl Query<'_> {
    /// The query's output.
    pub fn forward(&self) -> Vec<Real> {
        let (terms, total) = self.softmax_terms();
        let weight = |(term, key): (&Real, &Key<'_>)| key.dropped(term.rounded(self.dtype) / total);
        let weights = Vec::from_iter(terms.iter().zip(self.keys).map(weight));
        self.combine(&weights, |key| key.value, self.value_size)
    }

    /// The gradients that the query gives rise to.
    pub fn backward(&self, upstream: &[Real]) -> Backward {
        let ((terms, total), expected) = (self.softmax_terms(), Real::dot(upstream, &self.forward()));
        let weights = |(&term, key): (&Real, &Key<'_>)| {
            let probability = term / total;
            let by_score = probability * (key.dropped(Real::dot(upstream, key.value)) - expected);
            let by_score = self.softcap.map_or(by_score, |cap| {
                let tanh = (self.scaled_score(key) / cap).tanh();
                by_score * (Real::exact(1.0) - tanh * tanh)
            });
            (by_score.rounded(self.dtype) * self.scale, key.dropped(probability.rounded(self.dtype)))
        };
        let (key_weights, value_weights): (Vec<_>, _) = terms.iter().zip(self.keys).map(weights).unzip();
        Backward {
            query: self.combine(&key_weights, |key| key.key, self.query.len()),
            key_weights,
            value_weights,
        }
    }

    fn scaled_score(&self, key: &Key<'_>) -> Real {
        Real::dot(self.query, key.key) * self.scale
    }

    /// `exp(score - largest)` for each key, and their sum.
    fn softmax_terms(&self) -> (Vec<Real>, Real) {
        let score = |key: &Key<'_>| {
            let scaled = self.scaled_score(key);
            let capped = self.softcap.map_or(scaled, |cap| (scaled / cap).tanh() * cap);
            key.bias.map_or(capped, |bias| capped + bias)
        };
        let scores = Vec::from_iter(self.keys.iter().map(score));
        let largest = scores.iter().copied().max_by(|a, b| a.value.total_cmp(&b.value)).unwrap_or_default();
        let terms = Vec::from_iter(scores.iter().map(|&score| (score - largest).exp()));
        let total = terms.iter().copied().sum();
        (terms, total)
    }

    fn combine(
        &self,
        weights: &[Real],
        row: for<'k> fn(&'k Key<'k>) -> &'k [Real],
        size: usize,
    ) -> Vec<Real> {
        let column = |col: usize| Real::dot(weights, self.keys.iter().map(|key| &row(key)[col]));
        (0..size).map(|col| column(col).rounded(self.dtype)).collect()
    }
}
