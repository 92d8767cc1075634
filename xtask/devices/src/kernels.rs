//! `compile-kernels`: all device code, for the oldest card and for Hopper.

use anyhow::{Result, ensure};
use backfuse::{DType, ops::*};
use backfuse_cuda::Specs;

#[derive(clap::Args)]
pub struct Options {
    /// May be repeated
    #[arg(long, default_values_t = DType::FLOATS)]
    dtype: Vec<DType>,
}

pub fn compile_all(options: &Options) -> Result<()> {
    let crates = [
        elementwise::cuda_programs,
        embed_grad_add::cuda_programs,
        matmul::cuda_programs,
        moe::cuda_programs,
        norm::cuda_programs,
        optim::cuda_programs,
        rope::cuda_programs,
        sdpa::cuda_programs,
        swiglu::cuda_programs,
        xent::cuda_programs,
    ];
    let mut builds = Vec::new();
    for specs in [Specs::PORTABLE, Specs::H100] {
        for &dtype in &options.dtype {
            builds.extend(
                crates
                    .iter()
                    .flat_map(|programs| programs(specs, dtype))
                    .map(|program| (program, specs.arch)),
            );
        }
    }
    let errors: Vec<_> =
        crate::map_on_threads(&builds, usize::MAX, |(program, arch)| program.compile(*arch).err())
            .into_iter()
            .flatten()
            .collect();
    // One mistake in a shared header fails every build alike.
    let distinct: std::collections::BTreeSet<_> = errors.iter().map(ToString::to_string).collect();
    distinct.iter().for_each(|error| eprintln!("{error}"));
    println!("kernels: {} passed, {} failed", builds.len() - errors.len(), errors.len());
    ensure!(errors.is_empty(), "device code did not compile");
    Ok(())
}
