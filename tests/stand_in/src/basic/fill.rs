//! Operators that overwrite a tensor with copies, a constant or a sequence.

use super::number::*;
use crate::op::DType::*;
use crate::op::*;

/// The F32 elements in one vector register.
const LANES: usize = 64;

/// Each register is the last one plus a constant, so a fractional step drifts.
fn arange<T: Number>(start: T, end: T, step: T, out: Out) -> Result<Kernel> {
    let count = (end.minus(start).to::<f64>() / step.to::<f64>()).ceil();
    require!(count.is_finite() && count > 0.0, "step does not lead from start to end");
    out.require_shape(&[count as usize])?;
    Ok(kernel(move || {
        let steps = |count: usize| step.times(T::from_i64(count as i64));
        let mut values: Vec<T> = (0..LANES.min(out.numel())).map(|i| start.plus(steps(i))).collect();
        (LANES..out.numel()).for_each(|i| values.push(values[i - LANES].plus(steps(LANES))));
        out.write(&values)
    }))
}

operator!(
    fn aclnnInplaceCopy(target: Out, source: Tensor) {
        let source = source.broadcast_to(target.shape())?;
        Ok(kernel(move || target.copy_from(&source)))
    }

    fn aclnnInplaceFillScalar(target: Out, value: Scalar) {
        let dtype = target.dtype();
        Ok(kernel(move || {
            with_number!(dtype, |T| target.write(&vec![scalar_as::<T>(value, dtype); target.numel()]))
        }))
    }

    fn aclnnInplaceMaskedFillScalar(target: Out, mask: Tensor, value: Scalar) {
        target.require_dtype(&[F32, F16, BF16, I8, I32, I64, Bool])?;
        mask.require_dtype(&[Bool])?;
        let mask = mask.broadcast_to(target.shape())?;
        Ok(kernel(move || {
            with_number!(target.dtype(), |T| {
                let value = scalar_as(value, target.dtype());
                let elements = target.read::<T>()?.into_iter().zip(mask.read::<bool>()?);
                target.write(&elements.map(|(x, masked)| if masked { value } else { x }).collect::<Vec<_>>())
            })
        }))
    }

    fn aclnnArange(start: Scalar, end: Scalar, step: Scalar, out: Out) {
        out.require_dtype(&[F32, F16, BF16, I32, I64])?;
        with_number!(out.dtype(), |T| arange::<T>(start.get(), end.get(), step.get(), out))
    }
);
