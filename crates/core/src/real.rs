//! The number type of the reference formulas.

use std::{
    iter::Sum,
    ops::{Add, Div, Mul, Neg, Sub},
};

use crate::DType;

/// Half of f32's epsilon: the relative error of one rounding.
const UNIT: f64 = f32::EPSILON as f64 / 2.0;

/// An f64 value, with how far a correct kernel may stray from it.
///
/// A kernel computes in f32 and rounds where [`Real::rounded`] says. Each operation passes on its
/// operands' errors and adds its own, so a formula yields its tolerance along with its value: a few
/// epsilons times the sum of its terms' magnitudes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Real {
    /// The formula's value, with no rounding applied.
    pub value: f64,
    /// The worst absolute error of a correct kernel.
    pub error: f64,
}

impl Real {
    /// A number that kernels receive exactly.
    pub fn exact(value: impl Into<f64>) -> Real {
        Real { value: value.into(), error: 0.0 }
    }

    /// Allows one rounding to `dtype`, subnormals included. The value stays as it is.
    pub fn rounded(self, dtype: DType) -> Real {
        let (relative, smallest) = match dtype {
            DType::Bf16 => (1.0 / 256.0, 0.0),
            DType::F16 => (1.0 / 2048.0, 0.5f64.powi(25)),
            _ => (0.0, 0.0),
        };
        let own = (relative * (self.value.abs() + self.error)).max(smallest);
        Real { error: self.error + own, ..self }
    }

    /// e to this power. Kernels go through base 2, which rounds the exponent once more.
    pub fn exp(self) -> Real {
        let value = self.value.exp();
        Real::computed(value, value * (self.error + (2.0 * self.value.abs() + 4.0) * UNIT).exp_m1())
    }

    /// The natural logarithm of one plus this number.
    pub fn ln_1p(self) -> Real {
        let value = self.value.ln_1p();
        Real::computed(value, self.error / (1.0 + self.value) + 2.0 * UNIT * value.abs())
    }

    /// The natural logarithm.
    pub fn ln(self) -> Real {
        let value = self.value.ln();
        Real::computed(value, self.error / self.value.abs() + 4.0 * UNIT * value.abs())
    }

    /// The hyperbolic tangent.
    pub fn tanh(self) -> Real {
        let (value, steepest) = (self.value.tanh(), (self.value.abs() - self.error).max(0.0).tanh());
        Real::computed(value, self.error * (1.0 - steepest * steepest) + 6.0 * UNIT * value.abs())
    }

    /// `1 / (1 + exp(-self))`.
    pub fn sigmoid(self) -> Real {
        Real::exact(1.0) / (Real::exact(1.0) + (-self).exp())
    }

    /// The square root.
    pub fn sqrt(self) -> Real {
        let value = self.value.sqrt();
        Real::computed(value, (self.error / value).min(self.error.sqrt()) + UNIT * value)
    }

    /// A sum that kernels take term by term. Like terms then round the same way again and again, so each
    /// partial sum's rounding counts in full.
    pub fn sum_in_order(terms: impl IntoIterator<Item = Real>) -> Real {
        let (mut partial, mut roundings) = (0.0, 0.0);
        let note = |term: &Real| {
            partial += term.value;
            roundings += UNIT * partial.abs();
        };
        let total: Real = terms.into_iter().inspect(note).sum();
        Real { error: total.error + roundings, ..total }
    }

    /// The products of matching elements, summed in order as a matrix product does.
    pub fn dot<'a>(
        first: impl IntoIterator<Item = &'a Real>,
        second: impl IntoIterator<Item = &'a Real>,
    ) -> Real {
        Real::sum_in_order(first.into_iter().zip(second).map(|(&a, &b)| a * b))
    }

    /// Adds the rounding of an f32 result, which hardware may flush to zero when it is subnormal.
    fn computed(value: f64, inherited: f64) -> Real {
        // 0 × ∞ arises only beside an infinite operand, whose result is exact.
        let inherited = if inherited.is_nan() { 0.0 } else { inherited };
        Real { value, error: inherited + UNIT * value.abs() + f64::from(f32::MIN_POSITIVE) }
    }
}

impl Neg for Real {
    type Output = Real;

    fn neg(self) -> Real {
        Real { value: -self.value, ..self }
    }
}

impl Add for Real {
    type Output = Real;

    fn add(self, other: Real) -> Real {
        Real::computed(self.value + other.value, self.error + other.error)
    }
}

impl Sub for Real {
    type Output = Real;

    fn sub(self, other: Real) -> Real {
        self + -other
    }
}

impl Mul for Real {
    type Output = Real;

    fn mul(self, other: Real) -> Real {
        let inherited = self.error * (other.value.abs() + other.error) + other.error * self.value.abs();
        Real::computed(self.value * other.value, inherited)
    }
}

impl Div for Real {
    type Output = Real;

    /// Allows for multiplying by a rounded reciprocal.
    fn div(self, other: Real) -> Real {
        let value = self.value / other.value;
        let inherited = (self.error + other.error * value.abs()) / other.value.abs();
        Real::computed(value, inherited + 2.0 * UNIT * value.abs())
    }
}

impl Sum for Real {
    /// A sum that kernels spread over lanes and threads, where the roundings of n terms grow as √n.
    fn sum<I: Iterator<Item = Real>>(terms: I) -> Real {
        let (mut total, mut magnitude, mut count) = (Real::default(), 0.0, 0.0f64);
        for term in terms {
            total = Real { value: total.value + term.value, error: total.error + term.error };
            magnitude += term.value.abs();
            count += 1.0;
        }
        Real { error: total.error + (1.0 + count.sqrt()) * UNIT * magnitude, ..total }
    }
}
