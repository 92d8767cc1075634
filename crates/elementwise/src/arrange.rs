//! Bringing a tensor into the layout that a kernel wants, copying only when a view cannot.

use backfuse_tensor::{Context, Error, Result, Tensor, dims};

use crate::{cast, copy};

/// `input` in row-major order with no gaps.
pub fn contiguous(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    if input.is_contiguous() { Ok(input.clone()) } else { cast(ctx, input, input.dtype()) }
}

/// `input`'s values in a dense buffer of their own, on the same device.
pub fn realize(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    cast(ctx, input, input.dtype())
}

/// The elements of `input`, in row-major order, under another shape.
pub fn reshape(ctx: &Context, input: &Tensor, shape: &[usize]) -> Result<Tensor> {
    input.try_view(shape)?.map_or_else(|| contiguous(ctx, input)?.view(shape), Ok)
}

/// `input` with a dense last axis whose runs start at multiples of `elements`, which must divide its length.
pub fn aligned_rows(ctx: &Context, input: &Tensor, elements: usize) -> Result<Tensor> {
    if input.has_aligned_rows(elements) { Ok(input.clone()) } else { cast(ctx, input, input.dtype()) }
}

/// `input` with all axes but the last merged into one. It keeps any strides that a view can have.
pub fn merge_rows(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    let (&width, others) = input.shape().split_last().unwrap_or((&1, &[]));
    reshape(ctx, input, &[others.iter().product(), width])
}

/// [`merge_rows`], and then [`aligned_rows`].
pub fn as_matrix(ctx: &Context, input: &Tensor, elements: usize) -> Result<Tensor> {
    aligned_rows(ctx, &merge_rows(ctx, input)?, elements)
}

/// `input` as one dense axis that starts at a multiple of the device's widest pack.
pub(crate) fn aligned_flat(ctx: &Context, input: &Tensor) -> Result<Tensor> {
    aligned_rows(ctx, &reshape(ctx, input, &[input.numel()])?, ctx.widest_pack(input.dtype()))
}

/// `parts` end to end along `axis`. They have one dtype, and the same lengths on every other axis.
pub fn concat(ctx: &Context, parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let first = parts.first().ok_or_else(|| Error::argument("concat", "parts", "empty", "at least one"))?;
    let (check, mut shape, mut total) = (ctx.begin("concat", first), dims(first.shape()), 0usize);
    check.option(axis < shape.len(), "axis", axis, "an axis of the parts")?;
    for part in parts {
        shape[axis] = part.shape().get(axis).copied().unwrap_or(shape[axis]);
        check.shape("parts", part, &shape)?;
        check.dtype("parts", part, first.dtype())?;
        total = total.saturating_add(shape[axis]);
    }
    shape[axis] = total;
    let (out, mut start) = (ctx.empty(&shape, first.dtype())?, 0);
    for part in parts {
        copy(ctx, &out.narrow(axis, start, part.shape()[axis])?, part)?;
        start += part.shape()[axis];
    }
    Ok(out)
}
