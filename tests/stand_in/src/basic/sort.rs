//! Sorting.

use super::axis_layout;
use super::index::positions;
use super::number::*;
use crate::op::DType::*;
use crate::op::*;

/// The positions in each row of `len` values, in sorted order. Unless `stable`, ties come out backwards.
fn sorted_positions<T: Number>(values: &[T], len: usize, stable: bool, descending: bool) -> Vec<i64> {
    let reversed_if = |reverse: bool, key: i64| if reverse { !key } else { key };
    let keyed = |(x, i): (&T, i64)| (reversed_if(descending, x.sort_key()), reversed_if(!stable, i));
    let mut keys: Vec<_> = values.chunks(len).flat_map(|row| row.iter().zip(0..).map(keyed)).collect();
    keys.chunks_mut(len).for_each(<[_]>::sort_unstable);
    keys.into_iter().map(|(_, i)| reversed_if(!stable, i)).collect()
}

/// Rearranges each row of `len` values.
fn reordered<T: Copy>(values: &[T], len: usize, order: &[usize]) -> Vec<T> {
    let rows = values.chunks(len).zip(order.chunks(len));
    rows.flat_map(|(row, order)| order.iter().map(|&i| row[i])).collect()
}

operator!(
    fn aclnnSort(input: Tensor, stable: bool, dim: i64, descending: bool, values: Out, indices: Out) {
        let axis = axis_index(dim, input.rank())?;
        let (len, _) = axis_layout(input.shape(), axis);
        require!(input.dtype() != Bool, "booleans cannot be sorted");
        require!(input.dtype() != BF16 || len != 1, "BF16 cannot be sorted along an axis of length 1");
        values.require_shape(input.shape())?;
        indices.require_shape(input.shape())?;
        indices.require_dtype(&[I64])?;
        let mut order: Vec<usize> = (0..input.rank()).collect();
        order.sort_by_key(|&other| other == axis);
        let (input, values, indices) =
            (input.permute(&order), values.permute(&order), indices.permute(&order));
        Ok(kernel(move || {
            with_number!(input.dtype(), |T| {
                let unsorted = input.read::<T>()?;
                indices.write(&sorted_positions(&unsorted, len.max(1), stable, descending))?;
                values.write(&reordered(&unsorted, len.max(1), &positions(&indices, len)?))
            })
        }))
    }
);
