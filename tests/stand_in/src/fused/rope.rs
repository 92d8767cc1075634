//! Rotary position embedding, computed in F32 and rounded once.

use super::{VECTOR_CORES, require_dense, require_non_empty};
use crate::op::*;

const HEAD_SIZE_LIMIT: usize = 896;
const BROADCAST_LIMIT: usize = 1000;
const INTERLEAVED: i64 = 1;

operator!(
    fn aclnnRotaryPositionEmbedding(x: Tensor, cos: Tensor, sin: Tensor, mode: i64, out: Out) {
        // Modes 2 and 3 belong to later chips. A2 runs them as mode 0 without an error.
        require!((0..=3).contains(&mode), "mode {mode} does not exist");
        x.require_dtype(DType::FLOATS)?;
        require_non_empty(&x)?;
        cos.require_dtype(&[x.dtype()])?;
        sin.require_like(&cos)?;
        out.require_like(&x)?;
        require_dense(&out)?;
        let (full_cos, full_sin) = (cos.broadcast_to(x.shape())?, sin.broadcast_to(x.shape())?);
        check_layout(x.dims()?, cos.dims()?, mode, x.dtype())?;
        let distance = if mode == INTERLEAVED { 1 } else { x.shape()[3] / 2 };
        Ok(kernel(move || {
            let (mut values, cos, sin) = (x.read::<f32>()?, full_cos.read::<f32>()?, full_sin.read::<f32>()?);
            for start in (0..values.len()).step_by(2 * distance) {
                for (first, second) in (start..start + distance).zip(start + distance..) {
                    let (a, b) = (values[first], values[second]);
                    values[first] = a * cos[first] - b * sin[first];
                    values[second] = b * cos[second] + a * sin[second];
                }
            }
            out.write(&values)
        }))
    }
);

/// The device guesses the layout from the axes in which the table differs from x, and lacks some.
fn check_layout(x: [usize; 4], table: [usize; 4], mode: i64, dtype: DType) -> Result {
    let [first, second, third, head_size] = x;
    require!(table[3] == head_size, "the table {table:?} does not span the last axis of {x:?}");
    let fits = head_size.is_multiple_of(2) && head_size < HEAD_SIZE_LIMIT;
    require!(fits, "the head size {head_size} is odd or not below {HEAD_SIZE_LIMIT}");

    let repeats = [0, 1, 2].map(|axis| x[axis] / table[axis]);
    let table_axes = table[..3].iter().filter(|&&size| size > 1).count();
    let has_kernel = match repeats.map(|count| count > 1) {
        [true, true, true] => false,
        _ if mode == INTERLEAVED => table_axes <= 1,
        _ if table_axes == 0 => true,
        // BNSD is refused where the vendor found it slow.
        [true, true, false] if (head_size / 2 * dtype.size()).is_multiple_of(32) => {
            first * second <= 8 * third
        }
        [true, true, false] => head_size >= 80 || 2 * first * second <= third.div_ceil(VECTOR_CORES),
        [true, false, false] => table_axes == 1,
        _ => true,
    };
    require!(has_kernel, "mode {mode} has no kernel for x {x:?} with the table {table:?}");
    let fits = match mode {
        INTERLEAVED => repeats.iter().product::<usize>() < BROADCAST_LIMIT,
        _ => repeats.iter().all(|&count| count < BROADCAST_LIMIT),
    };
    require!(fits, "the table {table:?} is repeated {BROADCAST_LIMIT} times or more over x {x:?}");
    Ok(())
}
