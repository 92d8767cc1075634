//! `test`: everything that CI checks.

use std::{env, process::Command, thread};

use anyhow::Result;

use crate::{
    python,
    tools::{cargo, install_debian_packages, output, python_environment, root, run, shared_library},
};

/// NVRTC is the oldest of CUDA 13, so that kernels use nothing newer.
const TOOLS: [&str; 3] = ["ruff==0.17.9", "mypy==2.5.0", "nvidia-cuda-nvrtc==13.0.88"];

/// What the Python package and our layers are checked against. Apart from the tools, since PyTorch brings an NVRTC of its own.
const MODELS: [&str; 5] =
    ["torch==2.16.0", "transformers==5.27.1", "peft==0.22.0", "accelerate==1.16.0", "pytest==9.2.0"];

/// Open MPI, and what the `mpi` crate needs in order to read its header.
const DEBIAN_PACKAGES: [&str; 3] = ["libopenmpi-dev", "openmpi-bin", "libclang-dev"];

const EVERYTHING: [&str; 4] = ["--release", "--locked", "--workspace", "--all-features"];

/// Tests that take the stand-in minutes, and run there only with `--full`.
const SLOW_ON_THE_STAND_IN: [&str; 4] =
    ["results_repeat_bit_for_bit", "sizeable_cases", "a_dropped_tail", "a_million_ops"];

#[derive(clap::Args)]
pub struct Options {
    /// Add the slow suites: the cases past 2^31 elements, more random cases, every instruction set, aarch64, more on the
    /// stand-in for CANN, more of the Python package, its wheel, and the candle adapter
    #[arg(long)]
    full: bool,
}

pub fn run_all(options: &Options) -> Result<()> {
    // It mostly waits for the network and the disk, so the lints run meanwhile.
    let models = thread::spawn(|| python_environment("models", &MODELS));
    let tools = python_environment("tools", &TOOLS)?;
    let tool = |name: &str, args: &[&str]| run(Command::new(tools.join(name)).current_dir(root()).args(args));
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    crate::candle::check_format()?;
    tool("ruff", &["format", "--check", "--no-cache"])?;
    tool("ruff", &["check", "--no-cache"])?;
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

    let models = models.join().expect("installing does not panic")?;
    tool("mypy", &[])?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([models.clone()].into_iter().chain(env::split_paths(&path)))?;
    // With the tests, so that both are built on the same features.
    let native = shared_library("backfuse_python", &[&EVERYTHING[..], &["--lib", "--tests"]].concat())?;
    run(cargo(&["test"]).args(EVERYTHING).env("PATH", &path))?;
    // Most processors that lack the best instruction set have this one. The scalar kernels take minutes.
    let lower_levels = backfuse_cpu::simd::Level::supported().into_iter().skip(1);
    for level in lower_levels.filter(|level| options.full || level.name() == "avx2") {
        run(cargo(&["test", "--test", "suite"]).args(EVERYTHING).env("BACKFUSE_CPU", level.name()))?;
    }
    for device in backfuse::Device::all()? {
        let thorough: &[_] = if options.full { &["--large", "--random", "300"] } else { &[] };
        run(xtask(&["run-parity", "--device", &device.to_string()]).args(thorough))?;
    }
    run(&mut xtask(&["check-headers"]))?;
    let stand_in = crate::stand_in::install()?;
    for mut command in stand_in_checks(options.full, xtask) {
        run(command.env("ASCEND_HOME_PATH", &stand_in).env("PATH", &path))?;
    }
    python::test(&models, &native, &stand_in, options.full)?;
    if options.full {
        python::check_wheel(&models)?;
        crate::candle::lint_and_test()?;
        crate::arm::run()?;
    }
    Ok(())
}

/// What runs with the imitation of CANN in the real one's place.
fn stand_in_checks(full: bool, xtask: impl Fn(&[&str]) -> Command) -> Vec<Command> {
    let test = |targets: &[&str], filters: &[&str]| {
        let mut command = cargo(&["test"]);
        command
            .args(EVERYTHING)
            .args(targets.iter().flat_map(|target| ["--test", target]))
            .arg("--")
            .args(filters);
        // Not the first, which would hide a call on whichever device is current.
        command.env("BACKFUSE_DEVICE", "ascend:1");
        command
    };
    let parity = |random| xtask(&["run-parity", "--device", "ascend", "--random", random]);
    let skips =
        Vec::from_iter(SLOW_ON_THE_STAND_IN.iter().filter(|_| !full).flat_map(|name| ["--skip", name]));
    let mut checks = vec![
        parity(if full { "100" } else { "10" }),
        xtask(&["support", "--check"]),
        test(&["suite", "isolated"], &skips),
        test(
            &["program"],
            &[
                "all_weights_train_alike",
                "a_deterministic_run",
                "a_flat_step",
                "a_group_of_one",
                "two_ranks_match",
            ],
        ),
    ];
    if full {
        let [mut composed, mut cut_small] = ["10"; 2].map(parity);
        composed.env("BACKFUSE_ASCEND_COMPOSED", "1").env("BACKFUSE_ASCEND_BLOCK", "3000");
        cut_small.env("BACKFUSE_ASCEND_BLOCK", "500");
        checks.extend([composed, cut_small, test(&["transformers", "program"], &["match"])]);
    }
    checks
}
