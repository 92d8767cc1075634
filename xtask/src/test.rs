//! `test`: everything that CI checks.

use std::{env, process::Command};

use anyhow::Result;

use crate::tools::{cargo, install_debian_packages, output, python_environment, root, run};

/// NVRTC is the oldest of CUDA 13, so that kernels use nothing newer.
const TOOLS: [&str; 3] = ["ruff==0.17.8", "mypy==2.5.0", "nvidia-cuda-nvrtc==13.0.88"];

/// The layers that ours are checked against. Apart from the tools, since PyTorch brings an NVRTC of its own.
const MODELS: [&str; 2] = ["torch==2.16.0", "transformers==5.27.1"];

/// Open MPI, and what the `mpi` crate needs in order to read its header.
const DEBIAN_PACKAGES: [&str; 3] = ["libopenmpi-dev", "openmpi-bin", "libclang-dev"];

const EVERYTHING: [&str; 4] = ["--release", "--locked", "--workspace", "--all-features"];

const CANDLE_PEER: [&str; 2] = ["--manifest-path", "xtask/peers/candle/Cargo.toml"];

#[derive(clap::Args)]
pub struct Options {
    /// Add the slow suites: the cases past 2^31 elements, more random cases, aarch64, and the candle peer's lints
    #[arg(long)]
    full: bool,
}

pub fn run_all(options: &Options) -> Result<()> {
    let tools = python_environment("tools", &TOOLS)?;
    let tool = |name: &str, args: &[&str]| run(Command::new(tools.join(name)).current_dir(root()).args(args));
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    run(cargo(&["fmt", "--check"]).args(CANDLE_PEER))?;
    tool("ruff", &["format", "--check", "--no-cache"])?;
    tool("ruff", &["check", "--no-cache"])?;
    tool("mypy", &[])?;
    install_debian_packages("the tests need MPI", &DEBIAN_PACKAGES)?;
    run(cargo(&["clippy", "--all-targets"]).args(EVERYTHING).args(["--", "--deny", "warnings"]))?;

    let script = "import sysconfig; print(sysconfig.get_path('purelib') + '/nvidia/cu13/lib')";
    let nvrtc = output(Command::new(tools.join("python")).args(["-c", script]))?;
    // Running a copy lets cargo rebuild this program meanwhile.
    let this = root().join("target/xtask-under-test");
    std::fs::copy(env::current_exe()?, &this)?;
    let xtask = |args: &[&str]| {
        let mut command = Command::new(&this);
        command.args(args);
        command
    };
    run(xtask(&["compile-kernels"])
        .env("BACKFUSE_CUDA_LIBS", nvrtc.trim())
        .env("BACKFUSE_CACHE", root().join("target/kernels")))?;

    let path = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths([python_environment("models", &MODELS)?].into_iter().chain(env::split_paths(&path)))?;
    run(cargo(&["test"]).args(EVERYTHING).env("PATH", path))?;
    for level in backfuse_cpu::simd::Level::supported().iter().skip(1) {
        run(cargo(&["test", "--test", "suite"]).args(EVERYTHING).env("BACKFUSE_CPU", level.name()))?;
    }
    for device in backfuse::Device::all()? {
        let thorough: &[_] = if options.full { &["--large", "--random", "300"] } else { &[] };
        run(xtask(&["run-parity", "--device", &device.to_string()]).args(thorough))?;
    }
    if options.full {
        run(cargo(&["clippy", "--locked", "--target-dir", "target/candle"])
            .args(CANDLE_PEER)
            .args(["--", "--deny", "warnings"]))?;
        crate::arm::run()?;
    }
    Ok(())
}
