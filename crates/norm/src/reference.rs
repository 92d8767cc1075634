//! The formulas in f64, for one row.

use backfuse_tensor::{DType, Real};

use crate::Casting;
pub use crate::options::{Formula, Kind};

/// A row's inputs. An absent weight or bias is zeros, and only the kinds that have a `side` read it.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// The input.
    pub x: &'a [Real],
    /// The residual, the gate or the bias.
    pub side: &'a [Real],
    /// The weight.
    pub weight: &'a [Real],
}

/// The normed row, and what was normalised.
pub fn forward(formula: &Formula, row: Row<'_>) -> [Vec<Real>; 2] {
    let state = State::new(formula, row);
    let normed = |col: usize| match formula.kind {
        Kind::GatedRms => state.weighted(col) * (row.side[col] * row.side[col].sigmoid()),
        Kind::Layer => state.weighted(col) + row.side[col],
        _ => state.weighted(col),
    };
    [(0..row.x.len()).map(|col| normed(col).rounded(formula.dtype)).collect(), state.input]
}

/// From the upstream gradients of [`forward`]'s results: the gradient of `x`, the row's terms of the weight's
/// gradient, and the side's gradient or its terms of that.
pub fn backward(formula: &Formula, row: Row<'_>, [upstream, of_sum]: [&[Real]; 2]) -> [Vec<Real>; 3] {
    let (state, one, cols) = (State::new(formula, row), Real::exact(1.0), 0..row.x.len());
    let ungated = |col: usize| match formula.kind {
        Kind::GatedRms => upstream[col] * (row.side[col] * row.side[col].sigmoid()),
        _ => upstream[col],
    };
    let m = Vec::from_iter(cols.clone().map(|col| ungated(col) * state.gain(col)));
    let along_x = state.r * state.r * mean(cols.clone().map(|col| m[col] * state.centred[col]));
    let along_ones = if formula.kind == Kind::Layer { mean(m.iter().copied()) } else { Real::default() };
    let grad_x = |col: usize| {
        let grad = state.r * (m[col] - along_ones - state.centred[col] * along_x);
        if formula.kind == Kind::AddRms { grad + of_sum[col] } else { grad }.rounded(formula.dtype)
    };
    let grad_side = |col: usize| match formula.kind {
        Kind::GatedRms => {
            let (gate, open) = (row.side[col], row.side[col].sigmoid());
            (upstream[col] * state.weighted(col) * (open * (one + gate * (one - open))))
                .rounded(formula.dtype)
        }
        Kind::Layer => upstream[col],
        _ => grad_x(col),
    };
    [
        cols.clone().map(grad_x).collect(),
        cols.clone().map(|col| ungated(col) * state.normalised(col)).collect(),
        cols.map(grad_side).collect(),
    ]
}

struct State<'a> {
    formula: &'a Formula,
    weight: &'a [Real],
    input: Vec<Real>,
    centred: Vec<Real>,
    /// The inverse of the centred row's root mean square.
    r: Real,
}

impl<'a> State<'a> {
    fn new(formula: &'a Formula, row: Row<'a>) -> Self {
        // Kernels round this sum exactly so, and the norm reads what they rounded.
        let add = |(&x, &residual): (&Real, &Real)| match formula.dtype {
            DType::F32 => x + residual,
            dtype => Real::exact(dtype.round((x.value + residual.value) as f32)),
        };
        let input = match formula.kind {
            Kind::AddRms => row.x.iter().zip(row.side).map(add).collect(),
            _ => row.x.to_vec(),
        };
        let centre = if formula.kind == Kind::Layer { mean(input.iter().copied()) } else { Real::default() };
        let centred = Vec::from_iter(input.iter().map(|&x| x - centre));
        let r = Real::exact(1.0) / (mean(centred.iter().map(|&x| x * x)) + Real::exact(formula.eps)).sqrt();
        let r = if formula.casting == Casting::None { r.rounded(formula.dtype) } else { r };
        State { formula, weight: row.weight, input, centred, r }
    }

    fn gain(&self, col: usize) -> Real {
        Real::exact(self.formula.offset) + self.weight[col]
    }

    fn normalised(&self, col: usize) -> Real {
        let value = self.centred[col] * self.r;
        if self.formula.casting == Casting::Llama { value.rounded(self.formula.dtype) } else { value }
    }

    fn weighted(&self, col: usize) -> Real {
        let value = self.normalised(col) * self.gain(col);
        if self.formula.rounds_ungated { value.rounded(self.formula.dtype) } else { value }
    }
}

fn mean(terms: impl ExactSizeIterator<Item = Real>) -> Real {
    let count = Real::exact(terms.len() as f64);
    terms.sum::<Real>() / count
}
