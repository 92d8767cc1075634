//! Grouping positions by their ids.

mod ascend;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, DType, Error, Result, Tensor};

use crate::contiguous;

/// An id in the high half, and its position in the low half. Keys are distinct, so any sort of them is stable.
#[derive(Clone, Copy, Debug)]
pub struct Key(pub i64);

#[expect(missing_docs, reason = "the type's comment names them")]
impl Key {
    #[inline(always)]
    pub fn id(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline(always)]
    pub fn position(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The sorted [`Key`]s of `ids`, taken in row-major order, as i64. An id that is not below `limit` is a bad index
/// of `op`. It gets the id `limit`, and so does the id `skipped`.
pub fn sort_ids(
    ctx: &Context,
    op: &'static str,
    ids: &Tensor,
    limit: usize,
    skipped: Option<usize>,
) -> Result<Tensor> {
    let check = ctx.begin(op, ids);
    check.require(
        ids.dtype().is_integer() && ids.numel() < 1 << 31,
        "ids",
        ids,
        "fewer than 2^31 integers",
    )?;
    check.option(limit < 1 << 31, "limit", limit, "one below 2^31")?;
    let (ids, skipped) = (contiguous(ctx, ids)?, skipped.map_or(-1, |id| id as i64));
    match ctx.backend() {
        Backend::Cpu => sort_on_cpu(ctx, op, &ids, limit, skipped),
        Backend::Cuda(stream) => cuda::sort(ctx, stream, op, &ids, limit, skipped),
        Backend::Ascend(stream) => ascend::sort(Queue::new(ctx, stream), op, &ids, limit, skipped),
    }
}

fn sort_on_cpu(ctx: &Context, op: &'static str, ids: &Tensor, limit: usize, skipped: i64) -> Result<Tensor> {
    const DIGIT_BITS: u32 = 8;
    let (mut sorted, mut spare) =
        (ctx.empty(&[ids.numel()], DType::I64)?, ctx.empty(&[ids.numel()], DType::I64)?);
    let ids = ids.read()?;
    for (row, key) in sorted.write()?.elements::<i64>().iter_mut().enumerate() {
        let value = ids.index(row);
        if !(0..limit as i64).contains(&value) {
            return Err(Error::Index { op, row, value, limit });
        }
        *key = (if value == skipped { limit as i64 } else { value }) << 32 | row as i64;
    }
    // Positions are in order already, so a stable pass for each digit of the ids is enough.
    for shift in (32..32 + usize::BITS - limit.leading_zeros()).step_by(DIGIT_BITS as usize) {
        let digit = |key: i64| (key >> shift) as usize % (1 << DIGIT_BITS);
        let (from, mut to, mut starts) = (sorted.read()?, spare.write()?, [0; 1 << DIGIT_BITS]);
        let (keys, places) = (from.elements::<i64>(), to.elements::<i64>());
        keys.iter().for_each(|&key| starts[digit(key)] += 1);
        starts.iter_mut().fold(0, |before, start| before + std::mem::replace(start, before));
        for &key in keys {
            places[starts[digit(key)]] = key;
            starts[digit(key)] += 1;
        }
        drop((from, to));
        std::mem::swap(&mut sorted, &mut spare);
    }
    Ok(sorted)
}
