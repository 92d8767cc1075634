//! The formula in f64, for one element.

use backfuse_tensor::{DType, Real};

/// `silu(gate) * up`.
pub fn forward(gate: Real, up: Real, packed: bool, dtype: DType) -> Real {
    let activation = gate * sigmoid(gate);
    (if packed { activation } else { activation.rounded(dtype) } * up).rounded(dtype)
}

/// The gradients of `gate` and `up`.
pub fn backward(gate: Real, up: Real, upstream: Real, dtype: DType) -> [Real; 2] {
    let (one, sigmoid) = (Real::exact(1.0), sigmoid(gate));
    let slope = sigmoid * (one + gate * (one - sigmoid));
    [(upstream * slope * up).rounded(dtype), (upstream * (gate * sigmoid)).rounded(dtype)]
}

fn sigmoid(x: Real) -> Real {
    Real::exact(1.0) / (Real::exact(1.0) + (-x).exp())
}
