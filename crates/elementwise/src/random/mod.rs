//! Seeded random tensors. An element depends only on the seed and its position, so all devices and thread
//! counts give the same numbers, up to the last bits of their logarithm and cosine.

mod ascend;
mod cpu;
pub mod cuda;

use backfuse_tensor::{Backend, Context, DType, Result, Tensor};

/// Bits that have nothing in common with those of a neighbouring seed.
pub fn mix_seed(seed: u64) -> u64 {
    cpu::split_mix(0, seed)
}

/// Normally distributed numbers with mean 0 and standard deviation `std`.
pub fn randn(ctx: &Context, shape: &[usize], dtype: DType, std: f32, seed: u64) -> Result<Tensor> {
    let out = ctx.empty(shape, dtype)?;
    let check = ctx.begin("randn", &out);
    check.option(dtype.is_float(), "dtype", dtype, "f32, bf16 or f16")?;
    check.option(std.is_finite() && std >= 0.0, "std", std, "a finite number of at least 0")?;
    let key = mix_seed(seed);
    match ctx.backend() {
        Backend::Cpu => cpu::run(&out, std, key)?,
        Backend::Cuda(stream) => cuda::run(stream, &out, std, key)?,
        Backend::Ascend(_) => ascend::run(ctx, &out, std, key)?,
    }
    Ok(out)
}
