use std::f32::consts::TAU;

use backfuse_cpu::parallel::{self, TASK_ELEMENTS};
use backfuse_tensor::{Result, Tensor};

/// The key of the generator that starts `draws` later.
pub(super) fn skip(key: u64, draws: u64) -> u64 {
    key.wrapping_add(draws.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Output `index` of the SplitMix64 generator that starts at `key`.
pub(super) fn split_mix(key: u64, index: u64) -> u64 {
    let mut bits = skip(key, index.wrapping_add(1));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// The Box-Muller transform turns each draw into two elements.
pub(super) fn run(out: &Tensor, std: f32, key: u64) -> Result<()> {
    let (workers, mut out) = (parallel::workers(out.numel()), out.write()?);
    parallel::for_each(workers, out.floats().chunks(TASK_ELEMENTS).enumerate(), |(task, mut out)| {
        let count = out.read().count();
        for at in (0..count).step_by(2) {
            let bits = split_mix(key, ((task * TASK_ELEMENTS + at) / 2) as u64);
            let [first, second] = [(bits >> 40) + 1, bits & 0xff_ffff].map(|bits| bits as f32 / 16_777_216.0);
            let (radius, (sin, cos)) = (std * (-2.0 * first.ln()).sqrt(), (TAU * second).sin_cos());
            out.set(at, radius * cos);
            if at + 1 < count {
                out.set(at + 1, radius * sin);
            }
        }
    });
    Ok(())
}
