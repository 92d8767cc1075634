//! 16-bit products with odd sizes or unaligned rows. cuBLASLt's fast kernels need each matrix's start, pitch and dense
//! extent to be multiples of 16 bytes, and its others take 5 to 25 times as long.

use std::sync::Arc;

use backfuse_cuda::{Gemm, Stream};
use backfuse_elementwise::{copy, prepare_rounding};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::vendor_product;
use crate::{Destination, Epilogue, Operand, Options, flip};

const PACK: usize = 8;

/// With fewer multiply-adds, more launches cost more than the slow kernels.
const SMALLEST: usize = 1 << 26;

/// An operand is worth a copy if each of its elements is used this often.
const FEWEST_USES: usize = 32;

/// A block of fewer rows would leave most of the card idle.
const SHORTEST_BLOCK: usize = 128;

/// Copies what is unaligned, as far as `to.workspace` allows, and multiplies the ragged edges apart.
pub fn product(
    ctx: &Context,
    stream: &Arc<Stream>,
    left: &Operand,
    right: &Operand,
    to: Destination<'_>,
    options: Options,
) -> Result<()> {
    let as_given = || vendor_product(ctx, stream, left, right, to, options);
    let (&[1, rows, depth], dtype @ (DType::Bf16 | DType::F16)) = (left.tensor.shape(), left.tensor.dtype())
    else {
        return as_given();
    };
    let (out, cols) = (to.out, to.out.shape()[1]);
    let is_aligned = |tensor: &Tensor, pitch: usize| {
        Ok((tensor.address(stream)? as usize | (pitch * tensor.dtype().size())).is_multiple_of(16))
    };
    let aligned = [
        is_aligned(&left.tensor, left.pitch)?,
        is_aligned(&right.tensor, right.pitch)?,
        is_aligned(out, if rows == 1 { 0 } else { out.strides()[0] })?,
    ];
    let is_dense = [left.transposed, !left.transposed || right.transposed, true];
    let is_ragged = [0, 1, 2].map(|axis| is_dense[axis] && ![rows, depth, cols][axis].is_multiple_of(PACK));
    if aligned == [true; 3] && is_ragged == [false; 3] {
        return as_given();
    }
    prepare_rounding(stream, dtype)?;

    // Sums of several terms stay in f32, since the fast kernels may round a product before they add it to 16-bit values.
    let adds = match to.epilogue {
        Epilogue::None => is_ragged[1],
        Epilogue::Bias(_) => is_ragged[1] || !aligned[2],
        Epilogue::Accumulate => true,
    };
    let sums_dtype = if adds { DType::F32 } else { out.dtype() };
    let is_staged = !aligned[2] || sums_dtype != out.dtype();
    let workspace = (to.workspace / 2).min(Gemm::WORKSPACE);
    let copied = |operand: &Operand, is_aligned| if is_aligned { 0 } else { operand.padded_bytes() };
    let room = (to.workspace - workspace).checked_sub(copied(left, aligned[0]) + copied(right, aligned[1]));
    let height = match room {
        Some(room) if is_staged => room / (cols.next_multiple_of(PACK) * sums_dtype.size()) / PACK * PACK,
        Some(_) => rows,
        None => 0,
    };
    let is_worthwhile = (aligned[0] || cols >= FEWEST_USES) && (aligned[1] || rows >= FEWEST_USES);
    if !is_worthwhile || out.numel().saturating_mul(depth) < SMALLEST || height < rows.min(SHORTEST_BLOCK) {
        return as_given();
    }

    let left = if aligned[0] { left } else { &left.padded(ctx)? };
    let right = if aligned[1] { right } else { &right.padded(ctx)? };
    let in_parts = |left: &Operand, out: &Tensor, epilogue| {
        for [rows, cols] in parts(out.shape()[0], is_ragged[0])
            .flat_map(|rows| parts(cols, true).map(move |cols| [rows, cols]))
        {
            let out = &out.narrow(0, rows.0, rows.1)?.narrow(1, cols.0, cols.1)?;
            let mut epilogue = match epilogue {
                Epilogue::Bias(bias) => Epilogue::Bias(&Tensor::narrow(bias, 0, cols.0, cols.1)?),
                other => other,
            };
            for depth in parts(depth, is_ragged[1]) {
                let to = Destination { out, epilogue, workspace };
                vendor_product(
                    ctx,
                    stream,
                    &left.part(rows, depth)?,
                    &right.part(depth, cols)?,
                    to,
                    options,
                )?;
                epilogue = Epilogue::Accumulate;
            }
        }
        Ok(())
    };
    if !is_staged {
        return in_parts(left, out, to.epilogue);
    }
    let staging = padded_rows(ctx, [height.min(rows), cols], sums_dtype)?;
    for first in (0..rows).step_by(height) {
        let len = height.min(rows - first);
        let (out, sums) = (out.narrow(0, first, len)?, staging.narrow(0, 0, len)?);
        let epilogue = match to.epilogue {
            Epilogue::None => Epilogue::None,
            Epilogue::Bias(bias) => copy(ctx, &sums, bias).map(|()| Epilogue::Accumulate)?,
            Epilogue::Accumulate => copy(ctx, &sums, &out).map(|()| Epilogue::Accumulate)?,
        };
        in_parts(&left.part((first, len), (0, depth))?, &sums, epilogue)?;
        copy(ctx, &out, &sums)?;
    }
    Ok(())
}

/// The start and the length of the whole packs, and of the rest.
fn parts(len: usize, is_cut: bool) -> impl Iterator<Item = (usize, usize)> {
    let whole = if is_cut { len / PACK * PACK } else { len };
    [(0, whole), (whole, len - whole)].into_iter().filter(|&(_, len)| len > 0)
}

fn padded_rows(ctx: &Context, [rows, cols]: [usize; 2], dtype: DType) -> Result<Tensor> {
    ctx.empty(&[rows, cols.next_multiple_of(PACK)], dtype)?.narrow(1, 0, cols)
}

impl Operand {
    /// The number of its dense rows or columns, and their length.
    fn as_stored(&self) -> [usize; 2] {
        (if self.transposed { [2, 1] } else { [1, 2] }).map(|axis| self.tensor.shape()[axis])
    }

    fn padded_bytes(&self) -> usize {
        let [count, len] = self.as_stored();
        count * len.next_multiple_of(PACK) * self.tensor.dtype().size()
    }

    fn padded(&self, ctx: &Context) -> Result<Operand> {
        let shape @ [count, len] = self.as_stored();
        let stored = padded_rows(ctx, shape, self.tensor.dtype())?.broadcast_to(&[1, count, len])?;
        let tensor = if self.transposed { flip(&stored)? } else { stored };
        copy(ctx, &tensor, &self.tensor)?;
        Ok(Operand { tensor, pitch: len.next_multiple_of(PACK), ..*self })
    }

    fn part(&self, rows: (usize, usize), cols: (usize, usize)) -> Result<Operand> {
        Ok(Operand { tensor: self.tensor.narrow(1, rows.0, rows.1)?.narrow(2, cols.0, cols.1)?, ..*self })
    }
}
