//! Bringing a tensor into the layout that a kernel wants, copying only when a view cannot.

use backfuse_tensor::{Context, Result, Tensor};

use crate::cast;

/// `input` in row-major order with no gaps.
pub fn contiguous(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    if input.is_contiguous() { Ok(input.clone()) } else { cast(ctx, input, input.dtype()) }
}

/// The elements of `input`, in row-major order, under another shape.
pub fn reshape(ctx: &Context, input: &Tensor, shape: &[usize]) -> Result<Tensor> {
    input.try_view(shape)?.map_or_else(|| contiguous(ctx, input)?.view(shape), Ok)
}

/// `input` with a dense last axis whose runs start at multiples of `elements`, which must divide its length.
pub fn aligned_rows(ctx: &Context, input: &Tensor, elements: usize) -> Result<Tensor> {
    if input.has_aligned_rows(elements) { Ok(input.clone()) } else { cast(ctx, input, input.dtype()) }
}

/// As [`aligned_rows`], with all axes but the last merged into one.
pub fn as_matrix(ctx: &Context, input: &Tensor, elements: usize) -> Result<Tensor> {
    let (&width, others) = input.shape().split_last().unwrap_or((&1, &[]));
    aligned_rows(ctx, &reshape(ctx, input, &[others.iter().product(), width])?, elements)
}
