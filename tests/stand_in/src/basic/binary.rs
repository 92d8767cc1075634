//! Elementwise operators of two operands, with broadcasting and type promotion.

use super::number::*;
use super::unary::map;
use crate::op::DType::*;
use crate::op::*;

/// Two operands broadcast to the output's shape, and the dtype that they are combined in.
struct Pair {
    a: Tensor,
    b: Tensor,
    dtype: DType,
    out: Out,
}

impl Pair {
    fn new(a: &Tensor, b: &Tensor, out: Out) -> Result<Self> {
        out.require_shape(&broadcast_shapes(a.shape(), b.shape())?)?;
        Self::stretched(a, b, out)
    }

    fn stretched(a: &Tensor, b: &Tensor, out: Out) -> Result<Self> {
        let (a, b) = (a.broadcast_to(out.shape())?, b.broadcast_to(out.shape())?);
        Ok(Self { dtype: a.dtype().promote(b.dtype()), a, b, out })
    }

    /// For a result of the promoted dtype, which the output must be able to take.
    fn arithmetic(a: &Tensor, b: &Tensor, out: Out) -> Result<Self> {
        require_castable(a.dtype().promote(b.dtype()), &out)?;
        Self::new(a, b, out)
    }

    fn read<T: Number>(&self) -> Result<impl Iterator<Item = (T, T)>> {
        Ok(read_as(&self.a, self.dtype)?.into_iter().zip(read_as(&self.b, self.dtype)?))
    }

    fn combine<T: Number>(self, function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Result<Kernel> {
        Ok(kernel(move || {
            write_as(&self.out, self.dtype, self.read()?.map(|(a, b)| function(a, b)).collect())
        }))
    }

    fn in_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}

/// Combines a [`Pair`] by a method of [`Number`].
macro_rules! combine {
    ($pair:expr, $method:ident) => {{
        let pair = $pair;
        with_number!(pair.dtype, |T| pair.combine(T::$method))
    }};
}

macro_rules! compare {
    ($a:expr, $relation:tt, $b:expr, $out:expr) => {{
        let pair = Pair::new(&$a, &$b, $out)?;
        with_number!(pair.dtype, |T| pair.combine(|a: T, b: T| (a $relation b).to()))
    }};
}

fn require_castable(dtype: DType, out: &Out) -> Result {
    require!(
        dtype.can_cast(out.dtype()),
        "a {dtype:?} result does not go into {} of {:?}",
        out.name,
        out.dtype()
    );
    Ok(())
}

/// Multiplication by `alpha`. For BF16 that is a kernel of its own, so the factor and the product are rounded.
fn scaling<T: Number>(alpha: Scalar, dtype: DType) -> Result<impl Fn(T) -> T + use<T>> {
    require!(
        dtype.is_float() || !matches!(alpha, Scalar::Float(_)),
        "alpha is a float, the tensors {dtype:?}"
    );
    let alpha = alpha.get::<T>();
    let rounds = dtype == BF16 && alpha != T::from_i64(1);
    Ok(move |x: T| if rounds { x.times(alpha.held_as(BF16)).held_as(BF16) } else { x.times(alpha) })
}

fn add(pair: Pair, alpha: Scalar) -> Result<Kernel> {
    with_number!(pair.dtype, |T| {
        let scale = scaling(alpha, pair.dtype)?;
        pair.combine(move |a: T, b| a.plus(scale(b)))
    })
}

operator!(
    fn aclnnAdd(input: Tensor, other: Tensor, alpha: Scalar, out: Out) {
        add(Pair::arithmetic(&input, &other, out)?, alpha)
    }

    fn aclnnInplaceAdd(target: Out, other: Tensor, alpha: Scalar) {
        add(Pair::arithmetic(&target, &other, target.clone())?, alpha)
    }

    fn aclnnSub(input: Tensor, other: Tensor, alpha: Scalar, out: Out) {
        require!(input.dtype() != Bool && other.dtype() != Bool, "booleans cannot be subtracted");
        let pair = Pair::arithmetic(&input, &other, out)?;
        with_number!(pair.dtype, |T| {
            let scale = scaling(alpha, pair.dtype)?;
            pair.combine(move |a: T, b| a.minus(scale(b)))
        })
    }

    fn aclnnMul(input: Tensor, other: Tensor, out: Out) {
        combine!(Pair::arithmetic(&input, &other, out)?, times)
    }

    fn aclnnInplaceMul(target: Out, other: Tensor) {
        combine!(Pair::arithmetic(&target, &other, target.clone())?, times)
    }

    /// Two INT32 operands give a whole quotient, whatever the output's dtype.
    fn aclnnDiv(input: Tensor, other: Tensor, out: Out) {
        let pair = Pair::arithmetic(&input, &other, out)?;
        let dtype = if pair.dtype.is_float() { pair.dtype } else { F32 };
        let divide = |a, b| flushed(flushed(a) / flushed(b));
        match (input.dtype(), other.dtype()) {
            (I32, I32) => pair.in_dtype(dtype).combine(move |a, b| divide(a, b).trunc()),
            _ => pair.in_dtype(dtype).combine(divide),
        }
    }

    /// The scalar is first rounded to a 16-bit tensor's dtype.
    fn aclnnAdds(input: Tensor, other: Scalar, alpha: Scalar, out: Out) {
        let dtype = input.dtype().promote_scalar(other);
        require_castable(dtype, &out)?;
        with_number!(dtype, |T| {
            let addend = scaling(alpha, dtype)?(scalar_as(other, dtype));
            map(input, dtype, out, move |x: T| x.plus(addend))
        })
    }

    /// The scalar is first rounded for F16, but not for BF16.
    fn aclnnMuls(input: Tensor, other: Scalar, out: Out) {
        let dtype = if input.dtype() == BF16 { F32 } else { input.dtype().promote_scalar(other) };
        with_number!(dtype, |T| {
            let factor = scalar_as(other, dtype);
            map(input, dtype, out, move |x: T| x.times(factor))
        })
    }

    fn aclnnMinimum(input: Tensor, other: Tensor, out: Out) {
        combine!(Pair::arithmetic(&input, &other, out)?, smaller)
    }

    fn aclnnMaximum(input: Tensor, other: Tensor, out: Out) {
        combine!(Pair::arithmetic(&input, &other, out)?, larger)
    }

    fn aclnnEqTensor(input: Tensor, other: Tensor, out: Out) {
        compare!(input, ==, other, out)
    }

    fn aclnnNeTensor(input: Tensor, other: Tensor, out: Out) {
        out.require_dtype(&[Bool])?;
        compare!(input, !=, other, out)
    }

    fn aclnnGtTensor(input: Tensor, other: Tensor, out: Out) {
        compare!(input, >, other, out)
    }

    fn aclnnLogicalOr(input: Tensor, other: Tensor, out: Out) {
        Pair::new(&input, &other, out)?.in_dtype(Bool).combine(|a: i64, b| a | b)
    }

    fn aclnnSWhere(condition: Tensor, input: Tensor, other: Tensor, out: Out) {
        condition.require_dtype(&[Bool, U8])?;
        let shape = broadcast_shapes(condition.shape(), &broadcast_shapes(input.shape(), other.shape())?)?;
        out.require_shape(&shape)?;
        let (condition, pair) = (condition.broadcast_to(&shape)?, Pair::stretched(&input, &other, out)?);
        Ok(kernel(move || {
            with_number!(pair.dtype, |T| {
                let choices = pair.read::<T>()?.zip(condition.read::<bool>()?);
                pair.out.write(&choices.map(|((a, b), first)| if first { a } else { b }).collect::<Vec<_>>())
            })
        }))
    }
);
