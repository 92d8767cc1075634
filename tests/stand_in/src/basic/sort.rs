//! Sorting, and searching what is sorted.

use super::axis_layout;
use super::index::positions;
use super::number::*;
use crate::op::DType::*;
use crate::op::argument::{Argument, Uses};
use crate::op::*;

/// A bare `Option` has a `take` of its own, which `operator!` would call.
pub struct Sorter(Option<Tensor>);

impl Argument for Sorter {
    type Raw = usize;

    unsafe fn take(handle: usize, name: &'static str, uses: &mut Uses) -> Result<Self> {
        // SAFETY: a descriptor is never followed as a pointer.
        unsafe { Argument::take(handle, name, uses) }.map(Self)
    }
}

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

    fn aclnnSearchSorted(
        sequence: Tensor,
        values: Tensor,
        int32: bool,
        right: bool,
        sorter: Sorter,
        out: Out,
    ) {
        for tensor in [&sequence, &values] {
            tensor.require_dtype(&[F32, F16, I8, U8, I16, I32, I64])?;
        }
        out.require_dtype(&[if int32 { I32 } else { I64 }])?;
        out.require_shape(values.shape())?;
        if let Some(sorter) = &sorter.0 {
            sorter.require_dtype(&[I64])?;
            sorter.require_shape(sequence.shape())?;
        }
        let Some((&len, batch)) = sequence.shape().split_last() else { refuse!("sequence has rank 0") };
        let matches = batch.is_empty() || values.shape().split_last().is_some_and(|(_, rows)| rows == batch);
        require!(matches, "values of {:?} do not match a sequence of {:?}", values.shape(), sequence.shape());
        let (dtype, rows) = (sequence.dtype().promote(values.dtype()), batch.iter().product::<usize>());
        Ok(kernel(move || {
            if len == 0 || out.numel() == 0 {
                return out.write(&vec![0; out.numel()]);
            }
            with_number!(dtype, |T| {
                let (mut sorted, sought) = (read_as::<T>(&sequence, dtype)?, read_as::<T>(&values, dtype)?);
                if let Some(sorter) = &sorter.0 {
                    sorted = reordered(&sorted, len, &positions(sorter, len)?);
                }
                let place =
                    |row: &[T], value| row.partition_point(|&x| x < value || right && x == value) as i64;
                let rows = sorted.chunks(len).zip(sought.chunks(sought.len() / rows));
                out.write(
                    &rows
                        .flat_map(|(row, sought)| sought.iter().map(move |&x| place(row, x)))
                        .collect::<Vec<_>>(),
                )
            })
        }))
    }
);
