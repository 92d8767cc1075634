//! Arithmetic, comparisons and reductions, with broadcasting. Numbers are made [`Array::wide`] first.

use std::ops;

use backfuse_ascend::launch::Number;
use backfuse_tensor::{DType, Dims, Result, broadcast_shapes, dims};

use crate::{Array, Queue, array::Element, operators::*};

/// An array, or a number that takes the dtype of the array beside it.
#[derive(Clone)]
#[expect(missing_docs, reason = "the type's comment names them")]
pub enum Operand<'a> {
    Array(Array<'a>),
    Number(Number),
}

macro_rules! operands {
    ($(|$value:ident: $type:ty| $operand:expr;)*) => {$(
        impl<'a> From<$type> for Operand<'a> {
            fn from($value: $type) -> Self {
                $operand
            }
        }
    )*};
}

operands! {
    |array: Array<'a>| Operand::Array(array);
    |array: &Array<'a>| Operand::Array(array.clone());
    |value: f32| Operand::Number(Number::Float(value));
    |value: i64| Operand::Number(Number::Integer(value));
    |value: usize| Operand::Number(Number::Integer(value as i64));
}

type Unary = fn(Queue<'_>, &Array<'_>, &Array<'_>) -> Result<()>;
type Binary = fn(Queue<'_>, &Array<'_>, &Array<'_>, &Array<'_>) -> Result<()>;

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident = $operator:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Array<'a> {
            self.unary(|queue, input, out| $operator::run(queue, input, out))
        }
    )*};
}

impl<'a> Array<'a> {
    functions! {
        /// e to this power.
        exp = Exp;
        /// The natural logarithm. A subnormal number may count as 0.
        ln = Log;
        /// The square root.
        sqrt = Sqrt;
        /// The hyperbolic tangent.
        tanh = Tanh;
        /// `1 / (1 + exp(-self))`.
        sigmoid = Sigmoid;
        /// The magnitude.
        abs = Abs;
        /// The nearest integer, ties to even.
        round = Round;
    }

    /// `1 / self`.
    pub fn recip(&self) -> Array<'a> {
        self.queue.constant(1.0, DType::F32) / self
    }

    /// `ln(1 + self)`, for finite numbers. The quotient undoes the sum's rounding, which would swallow small ones.
    pub fn ln_1p(&self) -> Array<'a> {
        let sum = self + 1.0;
        sum.equals(1.0).choose(self, sum.ln() * (self / (&sum - 1.0)))
    }

    /// The smaller, of numbers that are not NaN.
    pub fn min(&self, other: impl Into<Operand<'a>>) -> Array<'a> {
        self.binary(other.into(), None, |queue, a, b, out| Minimum::run(queue, a, b, out))
    }

    /// The larger, of numbers that are not NaN.
    pub fn max(&self, other: impl Into<Operand<'a>>) -> Array<'a> {
        self.binary(other.into(), None, |queue, a, b, out| Maximum::run(queue, a, b, out))
    }

    /// The nearest number from `low` to `high`. A NaN stays.
    pub fn clamp(&self, low: f32, high: f32) -> Array<'a> {
        let wide = self.wide();
        let raised = if low == f32::NEG_INFINITY { wide } else { wide.is_below(low).choose(low, &wide) };
        if high == f32::INFINITY { raised } else { raised.is_above(high).choose(high, &raised) }
    }

    /// `self == other`.
    pub fn equals(&self, other: impl Into<Operand<'a>>) -> Array<'a> {
        self.binary(other.into(), Some(Element::Bool), |queue, a, b, out| EqTensor::run(queue, a, b, out))
    }

    /// `self != other`.
    pub fn differs_from(&self, other: impl Into<Operand<'a>>) -> Array<'a> {
        self.binary(other.into(), Some(Element::Bool), |queue, a, b, out| NeTensor::run(queue, a, b, out))
    }

    /// `self > other`.
    pub fn is_above(&self, other: impl Into<Operand<'a>>) -> Array<'a> {
        self.binary(other.into(), Some(Element::Bool), |queue, a, b, out| GtTensor::run(queue, a, b, out))
    }

    /// `self < other`.
    pub fn is_below(&self, other: impl Into<Operand<'a>>) -> Array<'a> {
        self.binary(other.into(), Some(Element::Bool), |queue, a, b, out| GtTensor::run(queue, b, a, out))
    }

    /// Whether each is NaN.
    pub fn is_nan(&self) -> Array<'a> {
        self.differs_from(self)
    }

    /// `a` where these truth values hold, and otherwise `b`. Two arrays have one dtype.
    pub fn choose(&self, a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Array<'a> {
        let (a, b) = (a.into(), b.into());
        let dtype = match (&a, &b) {
            (Operand::Array(array), _) | (_, Operand::Array(array)) => array.dtype(),
            (Operand::Number(Number::Float(_)), _) => DType::F32,
            (Operand::Number(Number::Integer(_)), _) => DType::I64,
        };
        let (a, b) = (self.queue.constant(a, dtype), self.queue.constant(b, dtype));
        self.queue
            .produce(&common_shape(&[self, &a, &b]), dtype, |out| SWhere::run(self.queue, self, &a, &b, out))
    }

    /// The sums along `axis`, which keeps a length of 1.
    pub fn sum(&self, axis: usize) -> Array<'a> {
        self.reduce(axis, |input, axes, out| match input.numel() {
            0 => out.assign(0.0),
            _ => ReduceSum::run(self.queue, input, axes, input.dtype(), out),
        })
    }

    /// The largest along `axis`, which is not empty and keeps a length of 1. It may pass over a NaN.
    pub fn largest(&self, axis: usize) -> Array<'a> {
        self.reduce(axis, |input, axes, out| Amax::run(self.queue, input, axes, out))
    }

    /// As [`Array::largest`], the smallest.
    pub fn smallest(&self, axis: usize) -> Array<'a> {
        self.reduce(axis, |input, axes, out| Amin::run(self.queue, input, axes, out))
    }

    /// The first place along the last axis where these truth values hold, or else that axis's length, in i64.
    pub fn first_true(&self) -> Array<'a> {
        let len = self.shape()[self.last_axis()];
        self.choose(self.queue.counting(len), len).smallest(self.last_axis()).cast(DType::I64)
    }

    /// The sum of each element of a vector and those before it, in its own dtype.
    pub fn running_sum(&self) -> Array<'a> {
        self.queue
            .produce(self.shape(), self.dtype(), |out| Cumsum::run(self.queue, self, 0, self.dtype(), out))
    }

    fn unary(&self, run: Unary) -> Array<'a> {
        let input = self.wide();
        self.queue.allocate(self.shape(), input.element).written_by(|out| run(self.queue, &input, out))
    }

    fn binary(&self, other: Operand<'a>, result: Option<Element>, run: Binary) -> Array<'a> {
        let a = self.wide();
        let b = match other {
            Operand::Array(other) => other.wide(),
            number => self.queue.constant(number, a.dtype()),
        };
        debug_assert_eq!(a.element, b.element);
        let out = self.queue.allocate(&common_shape(&[&a, &b]), result.unwrap_or(a.element));
        out.written_by(|out| run(self.queue, &a, &b, out))
    }

    fn reduce(
        &self,
        axis: usize,
        run: impl FnOnce(&Array<'a>, &[i64], &Array<'a>) -> Result<()>,
    ) -> Array<'a> {
        let (input, mut shape) = (self.wide(), dims(self.shape()));
        if std::mem::replace(&mut shape[axis], 1) == 1 {
            return input;
        }
        self.queue.produce(&shape, input.dtype(), |out| run(&input, &[axis as i64], out))
    }

    fn plus(&self, other: Operand<'a>) -> Array<'a> {
        let Operand::Number(number) = other else {
            return self.binary(other, None, |queue, a, b, out| Add::run(queue, a, b, out));
        };
        let input = self.wide();
        self.queue.produce(self.shape(), input.dtype(), |out| Adds::run(self.queue, &input, number, out))
    }

    fn minus(&self, other: Operand<'a>) -> Array<'a> {
        match other {
            Operand::Number(Number::Float(value)) => self + -value,
            Operand::Number(Number::Integer(value)) => self + -value,
            other => self.binary(other, None, |queue, a, b, out| Sub::run(queue, a, b, out)),
        }
    }

    fn times(&self, other: Operand<'a>) -> Array<'a> {
        let Operand::Number(number) = other else {
            return self.binary(other, None, |queue, a, b, out| Mul::run(queue, a, b, out));
        };
        let input = self.wide();
        if number == Number::Float(1.0) {
            return input;
        }
        self.queue.produce(self.shape(), input.dtype(), |out| Muls::run(self.queue, &input, number, out))
    }

    fn over(&self, other: Operand<'a>) -> Array<'a> {
        self.binary(other, None, |queue, a, b, out| Div::run(queue, a, b, out))
    }

    fn either(&self, other: Operand<'a>) -> Array<'a> {
        self.binary(other, None, |queue, a, b, out| LogicalOr::run(queue, a, b, out))
    }
}

/// Shapes that do not broadcast are left for the operator to refuse.
fn common_shape(arrays: &[&Array<'_>]) -> Dims {
    arrays.iter().fold(Dims::new(), |shape, array| broadcast_shapes(&shape, array.shape()).unwrap_or(shape))
}

macro_rules! signs {
    ($array:ty) => {
        signs!($array: Add add plus, Sub sub minus, Mul mul times, Div div over, BitOr bitor either);

        impl<'a> ops::Neg for $array {
            type Output = Array<'a>;

            fn neg(self) -> Array<'a> {
                self.times(Operand::Number(Number::Integer(-1)))
            }
        }

        impl<'a> ops::Not for $array {
            type Output = Array<'a>;

            fn not(self) -> Array<'a> {
                self.unary(|queue, input, out| LogicalNot::run(queue, input, out))
            }
        }
    };
    ($array:ty: $($trait:ident $method:ident $step:ident),*) => {$(
        impl<'a, T: Into<Operand<'a>>> ops::$trait<T> for $array {
            type Output = Array<'a>;

            fn $method(self, other: T) -> Array<'a> {
                self.$step(other.into())
            }
        }
    )*};
}

signs!(Array<'a>);
signs!(&Array<'a>);
