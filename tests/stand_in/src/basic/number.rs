//! The two types that kernels compute in: f32 for floats, and i64 for integers and booleans.

use crate::op::DType::*;
use crate::op::*;

pub trait Number: Element + PartialOrd + Default {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// What is left of the value in a tensor of `dtype`.
    fn held_as(self, dtype: DType) -> Self;
    /// A key that orders all values, NaN and -0 too.
    fn sort_key(self) -> i64;

    /// The vendor does not say that a NaN survives, so here only one in `other` does.
    fn larger(self, other: Self) -> Self {
        if self > other { self } else { other }
    }

    fn smaller(self, other: Self) -> Self {
        if self < other { self } else { other }
    }
}

impl Number for f32 {
    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn minus(self, other: Self) -> Self {
        self - other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn held_as(self, dtype: DType) -> Self {
        dtype.round(self)
    }

    fn sort_key(self) -> i64 {
        let magnitude = i64::from(self.abs().to_bits());
        if self.is_sign_negative() { !magnitude } else { magnitude }
    }
}

impl Number for i64 {
    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn minus(self, other: Self) -> Self {
        self.wrapping_sub(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn held_as(self, dtype: DType) -> Self {
        match dtype {
            Bool => (self != 0).into(),
            I8 => (self as i8).into(),
            U8 => (self as u8).into(),
            I16 => (self as i16).into(),
            I32 => (self as i32).into(),
            _ => self,
        }
    }

    fn sort_key(self) -> i64 {
        self
    }
}

/// Evaluates `$body` with `$number` as the [`Number`] for `$dtype`.
macro_rules! with_number {
    ($dtype:expr, |$number:ident| $body:expr) => {
        if $dtype.is_float() {
            type $number = f32;
            $body
        } else {
            type $number = i64;
            $body
        }
    };
}

pub(super) use with_number;

/// The values of `tensor` after a cast to `dtype`.
pub fn read_as<T: Number>(tensor: &Tensor, dtype: DType) -> Result<Vec<T>> {
    if dtype == Bool {
        return Ok(tensor.read::<bool>()?.into_iter().map(Element::to).collect());
    }
    let mut values = tensor.read::<T>()?;
    if tensor.dtype() != dtype {
        values.iter_mut().for_each(|x| *x = x.held_as(dtype));
    }
    Ok(values)
}

/// Writes a result of type `dtype`. A wider output gains no precision: the cast comes after the kernel.
pub fn write_as<T: Number>(out: &Out, dtype: DType, mut values: Vec<T>) -> Result {
    if out.dtype() != dtype {
        values.iter_mut().for_each(|x| *x = x.held_as(dtype));
    }
    out.write(&values)
}

pub fn scalar_as<T: Number>(scalar: Scalar, dtype: DType) -> T {
    if dtype == Bool { scalar.get::<bool>().to() } else { scalar.get::<T>().held_as(dtype) }
}

/// The exponential, logarithm, root and division instructions may treat subnormals as 0.
pub fn flushed(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}
