//! Reductions and running sums. Their order of operations depends on the reduced length alone.

use super::axis_layout;
use super::number::*;
use crate::op::DType::*;
use crate::op::*;

/// A running sum of at most this many terms is one chain of additions.
const LONGEST_CHAIN: usize = 64;

struct Reduction {
    /// The input with its reduced axes side by side.
    input: Tensor,
    /// The number of terms in each result.
    len: usize,
    /// The distance between those terms.
    width: usize,
    /// The result's shape.
    shape: Vec<usize>,
}

impl Reduction {
    /// No `dims` means all of them.
    fn new(input: &Tensor, dims: &[i64], keep_dims: bool) -> Result<Self> {
        let mut is_reduced = vec![dims.is_empty(); input.rank().max(1)];
        for &dim in dims {
            let repeated = std::mem::replace(&mut is_reduced[axis_index(dim, input.rank())?], true);
            require!(!repeated, "dim {dim} is repeated in {dims:?}");
        }
        let end = is_reduced.iter().rposition(|&reduced| reduced).map_or(0, |last| last + 1);
        let mut order: Vec<usize> = (0..input.rank()).collect();
        order.sort_by_key(|&axis| (axis >= end, is_reduced[axis]));
        let axes = || input.shape().iter().zip(&is_reduced);
        Ok(Self {
            input: input.permute(&order),
            len: axes().filter_map(|(size, reduced)| reduced.then_some(size)).product(),
            width: input.shape().iter().skip(end).product(),
            shape: axes()
                .filter_map(|(&size, &reduced)| if reduced { keep_dims.then_some(1) } else { Some(size) })
                .collect(),
        })
    }

    /// Casts to the output's dtype, then folds the back half of the terms onto the front until one is left.
    fn fold<T: Number>(
        self,
        out: Out,
        combine: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Kernel> {
        let Self { input, len, width, .. } = self;
        Ok(kernel(move || {
            let mut results = vec![T::default(); out.numel()];
            if input.numel() > 0 {
                let mut values = read_as::<T>(&input, out.dtype())?;
                for (mut terms, result) in values.chunks_mut(len * width).zip(results.chunks_mut(width)) {
                    let mut left = len;
                    while left > 1 {
                        left = left.div_ceil(2);
                        let (front, back) = terms.split_at_mut(left * width);
                        front.iter_mut().zip(back).for_each(|(a, b)| *a = combine(*a, *b));
                        terms = front;
                    }
                    result.copy_from_slice(terms);
                }
            }
            out.write(&results)
        }))
    }

    /// For a maximum or minimum, which nothing has of no terms.
    fn of_extremes(input: &Tensor, dims: &[i64], keep_dims: bool, out: &Out) -> Result<Self> {
        let reduction = Self::new(input, dims, keep_dims)?;
        require!(reduction.len > 0, "a reduced axis of {:?} is empty", input.shape());
        out.require_dtype(&[input.dtype()])?;
        out.require_shape(&reduction.shape)?;
        Ok(reduction)
    }
}

/// Replaces rows of `width` elements by their running sums.
fn accumulate<T: Number>(rows: &mut [T], width: usize) {
    let len = rows.len() / width;
    if len <= LONGEST_CHAIN {
        return (width..rows.len()).for_each(|i| rows[i] = rows[i - width].plus(rows[i]));
    }
    let (front, back) = rows.split_at_mut(len / 2 * width);
    accumulate(front, width);
    accumulate(back, width);
    let carried = front[front.len() - width..].iter().cycle();
    back.iter_mut().zip(carried).for_each(|(sum, carry)| *sum = carry.plus(*sum));
}

operator!(
    fn aclnnReduceSum(input: Tensor, dims: Vec<i64>, keep_dims: bool, dtype: DType, out: Out) {
        let reduction = Reduction::new(&input, &dims, keep_dims)?;
        out.require_dtype(&[dtype])?;
        if !(reduction.shape.is_empty() && out.shape() == [1]) {
            out.require_shape(&reduction.shape)?;
        }
        with_number!(dtype, |T| reduction.fold(out, T::plus))
    }

    fn aclnnAmax(input: Tensor, dims: Vec<i64>, keep_dims: bool, out: Out) {
        let reduction = Reduction::of_extremes(&input, &dims, keep_dims, &out)?;
        with_number!(out.dtype(), |T| reduction.fold(out, T::larger))
    }

    fn aclnnAmin(input: Tensor, dims: Vec<i64>, keep_dims: bool, out: Out) {
        let reduction = Reduction::of_extremes(&input, &dims, keep_dims, &out)?;
        with_number!(out.dtype(), |T| reduction.fold(out, T::smaller))
    }

    fn aclnnCumsum(input: Tensor, dim: i64, dtype: DType, out: Out) {
        require!(dtype != Bool, "a running sum cannot be BOOL");
        out.require_dtype(&[dtype])?;
        out.require_shape(input.shape())?;
        let (len, width) = axis_layout(input.shape(), axis_index(dim, input.rank())?);
        Ok(kernel(move || {
            with_number!(dtype, |T| {
                let mut values = read_as::<T>(&input, dtype)?;
                values.chunks_mut((len * width).max(1)).for_each(|rows| accumulate(rows, width));
                out.write(&values)
            })
        }))
    }
);
