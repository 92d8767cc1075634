//! Judging results against their reference.

use std::fmt;

use backfuse_core::Real;

/// The bound is this multiple of the reference's worst case, which counts each rounding as half an epsilon.
const SLACK: f64 = 1.5;

/// How far roundings can scale a whole tensor if they all lean one way: two and a half of bf16's.
const LEANING: f64 = 0.01;

/// Standard deviations by which independent errors may scale a tensor, were each as large as its bound.
const CHANCE: f64 = 6.0;

/// f16's smallest normal number. Underflow always leans one way, so smaller values say nothing of scale.
const SMALLEST_FITTED: f64 = 1.0 / 16384.0;

/// One output or gradient beside its reference.
#[derive(Clone)]
pub struct Comparison {
    /// Such as `output 0` or `grad 1`.
    pub name: String,
    /// What the device gave.
    pub got: Vec<f64>,
    /// What it should have given.
    pub expected: Vec<Real>,
    /// The same with a vendor's further roundings, if there are any. They widen each element's bound, but not
    /// that of the scale.
    pub allowed: Option<Vec<Real>>,
}

/// The element, or the scale of a tensor, that comes nearest to its bound, or exceeds it most.
#[derive(Clone, Debug, Default)]
pub struct Worst {
    /// Which tensor and element it is, and both values.
    pub place: String,
    /// Its distance from the reference.
    pub error: f64,
    /// The distance allowed.
    pub bound: f64,
}

impl Comparison {
    /// With no allowance.
    pub fn new(name: String, got: Vec<f64>, expected: Vec<Real>) -> Comparison {
        Comparison { name, got, expected, allowed: None }
    }

    fn worst(&self) -> Worst {
        if self.got.len() != self.expected.len() {
            let place = format!("{} has {} elements, not {}", self.name, self.got.len(), self.expected.len());
            return Worst { place, error: f64::INFINITY, bound: 0.0 };
        }
        let measure = |index: usize| {
            let (got, Real { value, error }) =
                (self.got[index], self.allowed.as_ref().unwrap_or(&self.expected)[index]);
            let same = got == value || got.is_nan() && value.is_nan();
            // A value that is not finite is either matched exactly or infinitely wrong.
            let distance = if same { 0.0 } else { (got - value).abs().min(f64::INFINITY) };
            Worst {
                place: String::new(),
                error: distance,
                bound: if error.is_finite() { SLACK * error } else { 0.0 },
            }
        };
        let index = (0..self.got.len()).max_by(|&a, &b| measure(a).ratio().total_cmp(&measure(b).ratio()));
        index.map_or_else(Worst::default, |index| Worst {
            place: format!(
                "{}[{index}] is {:e}, not {:e}",
                self.name, self.got[index], self.expected[index].value
            ),
            ..measure(index)
        })
    }

    /// How far the factor that best fits the reference to the result is from 1. Where terms cancel, as in
    /// attention's gradients, an element's bound in bf16 is several percent and would let a wrong scale pass.
    fn scale(&self) -> Worst {
        let (mut product, mut square) = (0.0, 0.0);
        for (got, Real { value, error }) in self.got.iter().zip(&self.expected) {
            if got.is_finite() && value.abs() >= SMALLEST_FITTED && error.is_normal() {
                product += (got - value) / error * value / error;
                square += (value / error).powi(2);
            }
        }
        let excess = if square > 0.0 { product / square } else { 0.0 };
        let place = format!("{} is scaled by {}", self.name, 1.0 + excess);
        Worst { place, error: excess.abs(), bound: LEANING + CHANCE / square.sqrt() }
    }
}

impl Worst {
    /// Over all elements of all `comparisons`.
    pub fn of(comparisons: &[Comparison]) -> Worst {
        comparisons
            .iter()
            .flat_map(|comparison| [comparison.worst(), comparison.scale()])
            .max_by(|a, b| a.ratio().total_cmp(&b.ratio()))
            .unwrap_or_default()
    }

    /// The error as a share of its bound.
    pub fn ratio(&self) -> f64 {
        if self.error == 0.0 { 0.0 } else { self.error / self.bound }
    }

    /// Whether every element is within its bound.
    pub fn passes(&self) -> bool {
        self.ratio() <= 1.0
    }
}

impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error {:.2e}, bound {:.2e}: {}", self.error, self.bound, self.place)
    }
}
