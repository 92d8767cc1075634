//! The host draws the numbers. The vendor's generator would give others for the same seed, and its integer
//! operators promise nothing about the overflow that ours rests on.

use backfuse_tensor::{Context, Device, Result, Tensor};

use super::cpu;
use crate::copy;

/// Even, since a draw gives two elements.
const PIECE: usize = 1 << 22;

pub(super) fn run(ctx: &Context, out: &Tensor, std: f32, key: u64) -> Result<()> {
    let (host, out) = (Context::current(Device::Cpu)?, out.view(&[out.numel()])?);
    (0..out.numel()).step_by(PIECE).try_for_each(|start| {
        let piece = host.empty(&[PIECE.min(out.numel() - start)], out.dtype())?;
        cpu::run(&piece, std, cpu::skip(key, start as u64 / 2))?;
        copy(ctx, &out.narrow(0, start, piece.numel())?, &ctx.scope(|| piece.to_device(ctx.device()))?)
    })
}
