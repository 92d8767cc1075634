//! Conversion between dtypes.

use crate::op::*;

operator!(
    fn aclnnCast(input: Tensor, dtype: DType, out: Out) {
        out.require_shape(input.shape())?;
        out.require_dtype(&[dtype])?;
        require!(input.dtype() != DType::Bool || input.is_contiguous(), "booleans must be dense");
        Ok(kernel(move || out.copy_from(&input)).workspace(0))
    }
);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op::DType::*;
    use crate::testing::{Rig, run};

    #[test]
    fn rounds_to_even_and_truncates_to_integers() {
        let rig = Rig::new();
        let input = rig.tensor(F32, &[4], &[257.0, 259.0, 2049.0, -1.75]);
        let expected = [
            (BF16, [256.0, 260.0, 2048.0, -1.75]),
            (F16, [257.0, 259.0, 2048.0, -1.75]),
            (I32, [257.0, 259.0, 2049.0, -1.0]),
            (Bool, [1.0; 4]),
        ];
        for (dtype, values) in expected {
            let out = rig.empty(dtype, &[4]);
            run!(rig, aclnnCast(input, dtype as i32, out)).unwrap();
            assert_eq!(rig.read::<f32>(out), values);
        }
    }
}
