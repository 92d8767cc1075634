//! Choosing the instruction set.

use backfuse_core::{Error, Result};
use macerator::Arch;
use once_cell::sync::Lazy;

/// The instruction set that kernels use: the processor's best, unless `BACKFUSE_CPU` names a lower one.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    name: &'static str,
    arch: Arch,
    lanes: usize,
    native_bf16: bool,
}

static CHOICE: Lazy<(Level, Result<()>)> = Lazy::new(|| {
    let supported = Level::supported();
    let Ok(name) = std::env::var("BACKFUSE_CPU") else { return (supported[0], Ok(())) };
    match supported.iter().find(|level| level.name == name) {
        Some(&level) => (level, Ok(())),
        None => {
            let names: Vec<_> = supported.iter().map(|level| level.name).collect();
            let reason = format!("BACKFUSE_CPU is `{name}`, but this processor offers {}", names.join(", "));
            (supported[0], Err(Error::unavailable("cpu", reason)))
        }
    }
});

static IS_INTEL: Lazy<bool> = Lazy::new(|| {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Genu");
    #[cfg(not(target_arch = "x86_64"))]
    false
});

impl Level {
    /// The level in use. It never changes within a process.
    #[inline]
    pub fn current() -> Level {
        CHOICE.0
    }

    /// Fails if `BACKFUSE_CPU` names a level that this processor lacks.
    #[inline]
    pub fn check() -> Result<()> {
        CHOICE.1.clone()
    }

    /// The levels that this processor has, best first.
    pub fn supported() -> Vec<Level> {
        let level = |name, arch, lanes| Level { name, arch, lanes, native_bf16: false };
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            let best = Arch::detect() as u8;
            if best >= Arch::V4 as u8 {
                if is_x86_feature_detected!("avx512bf16") {
                    levels.push(Level { native_bf16: true, ..level("avx512-bf16", Arch::V4, 16) });
                }
                levels.push(level("avx512", Arch::V4, 16));
            }
            if best >= Arch::V3 as u8 {
                levels.push(level("avx2", Arch::V3, 8));
            }
        }
        #[cfg(target_arch = "aarch64")]
        if !matches!(Arch::detect(), Arch::Scalar) {
            levels.push(level("neon", Arch::detect(), 4));
        }
        levels.push(level("scalar", Arch::Scalar, 2));
        levels
    }

    /// The name that `BACKFUSE_CPU` takes.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// f32 lanes in one register.
    pub(crate) fn lanes(self) -> usize {
        self.lanes
    }

    #[inline]
    pub(crate) fn arch(self) -> Arch {
        self.arch
    }

    /// Whether multiplying pairs of bf16 is quicker than widening them. On Intel's cores it reaches 0.6 of f32's rate.
    #[inline]
    pub(crate) fn prefers_pairs(self) -> bool {
        self.native_bf16 && !*IS_INTEL
    }

    /// Whether it has instructions for bf16.
    #[inline]
    pub fn native_bf16(self) -> bool {
        self.native_bf16
    }
}
