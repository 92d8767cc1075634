//! The formula in f64, for one element.

use backfuse_tensor::{DType, Real};

use crate::{Activation, Options};

/// The result. `separate` says whether each step is rounded.
pub fn forward(gate: Real, up: Real, options: Options, separate: bool, dtype: DType) -> Real {
    let State { activation, up, .. } = State::new(gate, up, options);
    let step = |value: Real| if separate { value.rounded(dtype) } else { value };
    match options.down_multiplier {
        1.0 => step(activation) * up,
        multiplier => step(step(activation) * up) * Real::exact(multiplier),
    }
    .rounded(dtype)
}

/// The gradients of `gate` and `up`.
pub fn backward(
    gate: Real,
    up: Real,
    upstream: Real,
    options: Options,
    separate: bool,
    dtype: DType,
) -> [Real; 2] {
    let State { mut activation, up, slopes } = State::new(gate, up, options);
    let upstream = match options.down_multiplier {
        1.0 => upstream,
        multiplier => (upstream * Real::exact(multiplier)).rounded(dtype),
    };
    if separate && options.activation == Activation::GeluTanh {
        activation = activation.rounded(dtype);
    }
    [(upstream * slopes[0] * up).rounded(dtype), (upstream * slopes[1] * activation).rounded(dtype)]
}

struct State {
    activation: Real,
    /// Clamped and offset.
    up: Real,
    /// The derivatives of those two by their inputs.
    slopes: [Real; 2],
}

impl State {
    fn new(gate: Real, up: Real, options: Options) -> State {
        let (one, multiplier) = (Real::exact(1.0), Real::exact(options.gate_multiplier));
        let limit = options.limit.map_or(f64::INFINITY, f64::from);
        let (gate_passes, up_passes) = ((gate * multiplier).value <= limit, up.value.abs() <= limit);
        let x = if gate_passes { gate * multiplier } else { Real::exact(limit) };
        let up = if up_passes { up } else { Real::exact(limit.copysign(up.value)) };
        let (z, z_slope) = match options.activation {
            Activation::Silu => (x, one),
            Activation::Swish(slope) => (x * Real::exact(slope), Real::exact(slope)),
            // (1 + tanh u) / 2 is sigmoid(2u).
            Activation::GeluTanh => {
                let twice_kappa = Real::exact(8.0 / std::f64::consts::PI).sqrt();
                let cubic = Real::exact(0.044715) * x * x;
                (twice_kappa * x * (one + cubic), twice_kappa * (one + Real::exact(3.0) * cubic))
            }
        };
        let open = z.sigmoid();
        let slope = open * (one + x * (one - open) * z_slope) * multiplier;
        State {
            activation: x * open,
            up: up + Real::exact(options.up_offset),
            slopes: [if gate_passes { slope } else { Real::default() }, Real::exact(up_passes)],
        }
    }
}
