//! Plain and batched matrix products. A product of 16-bit operands is rounded, whatever it is stored in.

use super::gemm::{Matrices, product};
use super::require_dense;
use crate::op::*;

const MAX_RANK: usize = 6;
const KEEP_DTYPE: i8 = 0;

operator!(
    fn aclnnMatmul(input: Tensor, mat2: Tensor, out: Out, cube_math_type: i8) {
        let dtype = product_dtype(&input, &mat2, &out, cube_math_type)?;
        let narrows = input.dtype() == DType::F32 && out.dtype() == DType::F16;
        require!(!narrows, "an F32 product cannot be stored in F16");
        require_dense(&out)?;
        let ((a_batch, a_matrix), (b_batch, b_matrix)) = (split_batch(&input)?, split_batch(&mat2)?);
        // A vector adds no axis to the result.
        let ((rows, depth), (b_depth, columns)) =
            (a_matrix.split_at(a_matrix.len() - 1), b_matrix.split_at(1));
        require!(depth == b_depth, "shapes {:?} and {:?} do not multiply", input.shape(), mat2.shape());
        let batch = broadcast_shapes(a_batch, b_batch)?;
        out.require_shape(&[&batch, rows, columns].concat())?;
        let (a_batch, b_batch) = (a_batch.to_vec(), b_batch.to_vec());
        Ok(kernel(move || {
            let (a, b) = (Matrices::read(&input)?, Matrices::read(&mat2)?);
            let mut values = Vec::with_capacity(out.numel());
            for index in 0..batch.iter().product() {
                let a = a.get(index_before_broadcast(index, &batch, &a_batch));
                let b = b.get(index_before_broadcast(index, &batch, &b_batch));
                let sums = product(a, if mat2.rank() == 1 { b.transposed() } else { b });
                values.extend(sums.into_iter().map(|sum| dtype.round(sum)));
            }
            out.write(&values)
        })
        .handles_strides())
    }

    fn aclnnAddmm(
        input: Tensor,
        mat1: Tensor,
        mat2: Tensor,
        beta: Scalar,
        alpha: Scalar,
        out: Out,
        cube_math_type: i8,
    ) {
        let dtype = product_dtype(&mat1, &mat2, &out, cube_math_type)?;
        input.require_dtype(&[dtype, DType::F32])?;
        let ([rows, depth], [_, columns]) = (mat1.dims()?, mat2.dims()?);
        mat2.require_shape(&[depth, columns])?;
        out.require_shape(&[rows, columns])?;
        let addend = input.broadcast_to(out.shape())?;
        let (beta, alpha) = (beta.get::<f32>(), alpha.get::<f32>());
        // Only a plain bias joins the sums before they are rounded.
        let is_bias = beta == 1.0 && alpha == 1.0 && input.shape() == [columns] && depth > 0;
        Ok(kernel(move || {
            let mut values = product(Matrices::read(&mat1)?.get(0), Matrices::read(&mat2)?.get(0));
            for (value, addend) in values.iter_mut().zip(addend.read::<f32>()?) {
                *value = if is_bias {
                    dtype.round(*value + addend)
                } else {
                    alpha * dtype.round(*value) + if beta == 0.0 { 0.0 } else { beta * addend }
                };
            }
            out.write(&values)
        })
        .handles_strides())
    }
);

fn product_dtype(a: &Tensor, b: &Tensor, out: &Tensor, cube_math_type: i8) -> Result<DType> {
    require!(cube_math_type == KEEP_DTYPE, "the stand-in lacks cubeMathType {cube_math_type}");
    [a, b, out].iter().try_for_each(|tensor| tensor.require_dtype(DType::FLOATS))?;
    let dtypes = [a.dtype(), b.dtype()];
    require!(a.dtype() == b.dtype() || !dtypes.contains(&DType::BF16), "{dtypes:?} cannot be multiplied");
    let is_in_place = out.numel() > 0 && (out.is_same_view(a) || out.is_same_view(b));
    require!(!is_in_place, "{} is also an operand of the product", out.name);
    Ok(a.dtype().promote(b.dtype()))
}

/// The batch axes, and those of the matrix or vector.
fn split_batch(tensor: &Tensor) -> Result<(&[usize], &[usize])> {
    let rank = tensor.rank();
    require!((1..=MAX_RANK).contains(&rank), "{} has rank {rank}, not 1 to {MAX_RANK}", tensor.name);
    Ok(tensor.shape().split_at(rank.saturating_sub(2)))
}

fn index_before_broadcast(mut index: usize, broadcast: &[usize], shape: &[usize]) -> usize {
    let (mut found, mut stride) = (0, 1);
    for (full_size, size) in broadcast.iter().rev().zip(shape.iter().rev()) {
        found += index % size * stride;
        (index, stride) = (index / full_size, stride * size);
    }
    found
}
