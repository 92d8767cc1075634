//! Grouping positions by their ids.

mod ascend;
mod cpu;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, Result, Tensor};

use crate::contiguous;

/// An id in the high half, and its position in the low half. Keys are distinct, so any sort of them is stable.
#[derive(Clone, Copy, Debug)]
pub struct Key(pub i64);

impl Key {
    /// The high half.
    #[inline(always)]
    pub fn id(self) -> usize {
        (self.0 >> 32) as usize
    }

    /// The low half.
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
        Backend::Cpu => cpu::sort(ctx, op, &ids, limit, skipped),
        Backend::Cuda(stream) => cuda::sort(ctx, stream, op, &ids, limit, skipped),
        Backend::Ascend(stream) => ascend::sort(Queue::new(ctx, stream), op, &ids, limit, skipped),
    }
}
