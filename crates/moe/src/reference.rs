//! The formulas in f64, for one token.

use backfuse_tensor::{DType, Real};

use crate::route::Options;

/// The chosen experts, best first, and their weights.
pub fn route(logits: &[Real], options: Options, dtype: DType) -> (Vec<usize>, Vec<Real>) {
    let (chosen, chances) = chances(logits, options);
    let weights = chosen.iter().map(|&expert| chances[expert].rounded(dtype)).collect();
    (chosen, weights)
}

/// The logits' gradient, from that of the weights.
pub fn route_backward(logits: &[Real], upstream: &[Real], options: Options, dtype: DType) -> Vec<Real> {
    let (chosen, chances) = chances(logits, options);
    let expected: Real = chosen.iter().zip(upstream).map(|(&expert, &dy)| chances[expert] * dy).sum();
    let own = |expert| {
        chosen.iter().position(|&other| other == expert).map_or(Real::default(), |slot| upstream[slot])
    };
    (0..logits.len()).map(|expert| (chances[expert] * (own(expert) - expected)).rounded(dtype)).collect()
}

/// The chosen experts, and the softmax over those that count.
fn chances(logits: &[Real], Options { top_k, renormalise }: Options) -> (Vec<usize>, Vec<Real>) {
    let mut chosen = Vec::from_iter(0..logits.len());
    chosen.sort_by(|&a, &b| (logits[b].value + 0.0).total_cmp(&(logits[a].value + 0.0)));
    chosen.truncate(top_k);
    let term = |expert: usize| match !renormalise || chosen.contains(&expert) {
        true => (logits[expert] - logits[chosen[0]]).exp(),
        false => Real::default(),
    };
    let total: Real = (0..logits.len()).map(term).sum();
    let chances = (0..logits.len()).map(|expert| term(expert) / total).collect();
    (chosen, chances)
}

/// For each sorted row, the position in `experts` that it came from. Each expert's rows keep their order.
pub fn sorted_slots(experts: &[usize]) -> Vec<usize> {
    let mut slots = Vec::from_iter(0..experts.len());
    slots.sort_by_key(|&slot| experts[slot]);
    slots
}

/// The sum of a token's `rows`, each times its weight: `unpermute`, and the gradient of `permute`.
pub fn combine(rows: &[&[Real]], weights: &[Real], dtype: DType) -> Vec<Real> {
    (0..rows[0].len())
        .map(|col| Real::dot(rows.iter().map(|row| &row[col]), weights).rounded(dtype))
        .collect()
}
