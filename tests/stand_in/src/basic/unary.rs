//! Elementwise operators of one tensor.

use super::number::*;
use crate::op::DType::*;
use crate::op::*;

/// Applies `function` in `dtype`.
pub fn map<T: Number>(
    input: Tensor,
    dtype: DType,
    out: Out,
    function: impl Fn(T) -> T + Send + Sync + 'static,
) -> Result<Kernel> {
    out.require_shape(input.shape())?;
    Ok(kernel(move || write_as(&out, dtype, read_as(&input, dtype)?.into_iter().map(&function).collect())))
}

fn map_floats(
    input: Tensor,
    out: Out,
    function: impl Fn(f32) -> f32 + Send + Sync + 'static,
) -> Result<Kernel> {
    input.require_dtype(DType::FLOATS)?;
    out.require_dtype(DType::FLOATS)?;
    let dtype = input.dtype();
    map(input, dtype, out, function)
}

/// Applies one function to floats and another to integers, into an output of the input's dtype.
fn map_alike(
    input: Tensor,
    out: Out,
    of_float: impl Fn(f32) -> f32 + Send + Sync + 'static,
    of_integer: fn(i64) -> i64,
) -> Result<Kernel> {
    let dtype = input.dtype();
    out.require_dtype(&[dtype])?;
    if dtype.is_float() { map(input, dtype, out, of_float) } else { map(input, dtype, out, of_integer) }
}

operator!(
    fn aclnnExp(input: Tensor, out: Out) {
        map_floats(input, out, |x| flushed(x.exp()))
    }

    fn aclnnLog(input: Tensor, out: Out) {
        map_floats(input, out, |x| flushed(x).ln())
    }

    fn aclnnSqrt(input: Tensor, out: Out) {
        map_floats(input, out, |x| flushed(x).sqrt())
    }

    fn aclnnTanh(input: Tensor, out: Out) {
        map_floats(input, out, f32::tanh)
    }

    fn aclnnSigmoid(input: Tensor, out: Out) {
        map_floats(input, out, |x| flushed(1.0 / (1.0 + (-x).exp())))
    }

    fn aclnnAbs(input: Tensor, out: Out) {
        map_alike(input, out, f32::abs, i64::wrapping_abs)
    }

    fn aclnnRound(input: Tensor, out: Out) {
        input.require_dtype(&[F32, F16, BF16, I32, I64])?;
        map_alike(input, out, f32::round_ties_even, |x| x)
    }

    fn aclnnLogicalNot(input: Tensor, out: Out) {
        map(input, Bool, out, |x: i64| 1 - x)
    }
);
