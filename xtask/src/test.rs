//! `test`: everything that CI checks.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::Result;
use serde_json::Value;
use xtask::{
    candle, stand_in,
    tools::{
        DEVICES, artifacts, cargo, find_built, install_debian_packages, output, python_environment, root, run,
    },
};

use crate::python;

/// NVRTC is the oldest of CUDA 13, so that kernels use nothing newer.
const TOOLS: [&str; 3] = ["ruff==0.17.9", "mypy==2.5.0", "nvidia-cuda-nvrtc==13.0.88"];

/// What the Python package and our layers are checked against. Apart from the tools, since PyTorch brings an NVRTC of its own.
const MODELS: [&str; 5] =
    ["torch==2.16.0", "transformers==5.27.1", "peft==0.22.0", "accelerate==1.16.0", "pytest==9.2.0"];

/// Open MPI, and what the `mpi` crate needs in order to read its header.
const DEBIAN_PACKAGES: [&str; 3] = ["libopenmpi-dev", "openmpi-bin", "libclang-dev"];

const EVERYTHING: [&str; 4] = ["--profile=quick", "--locked", "--workspace", "--all-features"];

/// The stand-in is built by itself, and its own tests take as long to build again.
const BUT_THE_STAND_IN: [&str; 2] = ["--exclude", stand_in::PACKAGE];

/// Tests that run only with `--full`.
const SLOW: [&str; 7] = [
    "the_first_command",
    "results_repeat_bit_for_bit",
    "as_much_as_pytorch",
    "the_models_own_layers",
    "failures::in_every_op_and_option",
    "a_dropped_tail",
    "a_run_killed_at_any_moment",
];

/// Parity's fixed cases for an op of each main kind.
const A_SAMPLE: [&str; 7] = [
    "--dtype=bf16",
    "--random=0",
    "--op=xent",
    "--op=norm_rope",
    "--op=swiglu",
    "--op=matmul",
    "--op=sdpa_packed",
];

/// The program's tests that reach an accelerator.
const PROGRAM_ON_THE_STAND_IN: [&str; 5] =
    ["all_weights_train_alike", "a_deterministic_run", "a_flat_step", "a_group_of_one", "two_ranks_match"];

#[derive(clap::Args)]
pub struct Options {
    /// Add the slow suites: every dtype and instruction set, the cases past 2^31 elements, more random cases, fault
    /// injection, valgrind, more of the Python package, its wheel, candle, aarch64, and installing
    #[arg(long)]
    full: bool,
}

pub fn run_all(&Options { full }: &Options) -> Result<()> {
    // It mostly waits for the network and the disk, so the lints and the build run meanwhile.
    let models = thread::spawn(|| python_environment("models", &MODELS));
    let tools = python_environment("tools", &TOOLS)?;
    let tool = |name: &str, args: &[&str]| run(Command::new(tools.join(name)).current_dir(root()).args(args));
    run(&mut cargo(&["fmt", "--all", "--check"]))?;
    candle::check_format()?;
    tool("ruff", &["format", "--check", "--no-cache"])?;
    tool("ruff", &["check", "--no-cache"])?;
    install_debian_packages("the tests need MPI", &DEBIAN_PACKAGES)?;
    run(cargo(&["clippy", "--all-targets"]).args(EVERYTHING).args(["--", "--deny", "warnings"]))?;
    // All at once, so that each crate is built with one set of features.
    let built = artifacts(&[&EVERYTHING[..], &BUT_THE_STAND_IN, &["--lib", "--bins", "--tests"]].concat())?;

    let models = models.join().expect("installing does not panic")?;
    // Each of these mostly keeps to one core.
    let stand_in = thread::spawn(stand_in::install);
    tool("mypy", &[])?;
    let stand_in = stand_in.join().expect("building does not panic")?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([models.clone()].into_iter().chain(env::split_paths(&path)))?;
    let suites = Suites { full, xtask: find_built(&built, DEVICES)?, path };
    suites.compile_kernels(&tools)?;
    suites.on_devices_present()?;
    suites.on_the_stand_in(&stand_in)?;
    let (library, program) = (find_built(&built, "backfuse_python")?, find_built(&built, "backfuse")?);
    python::test(&models, [&library, &program], &stand_in, full)?;
    if full {
        suites.under_valgrind()?;
        python::check_wheel(&models)?;
        candle::lint_and_test()?;
        crate::arm::run()?;
        crate::install::check()?;
    }
    Ok(())
}

struct Suites {
    full: bool,
    /// The program with `run-parity`.
    xtask: PathBuf,
    /// It leads to a Python with PyTorch.
    path: OsString,
}

impl Suites {
    fn xtask(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.xtask);
        command.args(args);
        command
    }

    /// `cargo test`, on all targets if none is named.
    fn test(&self, targets: &[&str], filters: &[&str]) -> Command {
        let mut command = cargo(&["test"]);
        command
            .args(EVERYTHING)
            .args(BUT_THE_STAND_IN)
            .args(targets.iter().flat_map(|target| ["--test", target]));
        command.arg("--").args(filters).env("PATH", &self.path);
        command.args(SLOW.iter().filter(|_| !self.full).flat_map(|name| ["--skip", name]));
        command
    }

    /// `all` with `--full`, and otherwise `few`.
    fn extent<'a>(&self, few: &'a [&'a str], all: &'a [&'a str]) -> &'a [&'a str] {
        if self.full { all } else { few }
    }

    fn compile_kernels(&self, tools: &Path) -> Result<()> {
        let script = "import sysconfig; print(sysconfig.get_path('purelib') + '/nvidia/cu13/lib')";
        let nvrtc = output(Command::new(tools.join("python")).args(["-c", script]))?;
        run(self
            .xtask(&["compile-kernels"])
            .args(self.extent(&["--dtype=bf16"], &[]))
            .env("BACKFUSE_CUDA_LIBS", nvrtc.trim())
            .env("BACKFUSE_CACHE", root().join("target/kernels")))
    }

    fn on_devices_present(&self) -> Result<()> {
        run(&mut self.test(&[], &[]))?;
        let present: Value = serde_json::from_str(&output(&mut self.xtask(&["present"]))?)?;
        let list = |name| present[name].as_array().into_iter().flatten().filter_map(Value::as_str);
        for device in list("devices") {
            let extent = self.extent(&["--random=0", "--dtype=bf16"], &["--large", "--random=300"]);
            run(self.xtask(&["run-parity", "--device", device]).args(extent))?;
        }
        for level in list("levels").skip(1) {
            if self.full {
                run(self.test(&["suite"], &[]).env("BACKFUSE_CPU", level))?;
            } else if level == "avx2" {
                // Most processors that lack the best instruction set have this one.
                let mut parity = self.xtask(&[&["run-parity", "--device=cpu"], &A_SAMPLE[..]].concat());
                run(parity.env("BACKFUSE_CPU", level))?;
            }
        }
        Ok(())
    }

    fn on_the_stand_in(&self, home: &Path) -> Result<()> {
        let parity = |args: &[&str]| self.xtask(&[&["run-parity", "--device=ascend"], args].concat());
        let test = |targets: &[&str], filters: &[&str]| {
            let mut command = self.test(targets, filters);
            // Not the first, which would hide a call on whichever device is current.
            command.env("BACKFUSE_DEVICE", "ascend:1");
            command
        };
        let mut checks =
            vec![parity(self.extent(&A_SAMPLE, &["--random=100"])), self.xtask(&["support", "--check"])];
        if self.full {
            checks.push(test(&["program"], &PROGRAM_ON_THE_STAND_IN));
            let [mut composed, mut cut_small] = [parity(&[]), parity(&[])];
            composed.env("BACKFUSE_ASCEND_COMPOSED", "1").env("BACKFUSE_ASCEND_BLOCK", "3000");
            cut_small.env("BACKFUSE_ASCEND_BLOCK", "500");
            checks.extend([
                composed,
                cut_small,
                cargo(&["test", "--profile=quick", "--package", stand_in::PACKAGE]),
            ]);
            checks
                .extend([test(&["suite", "isolated"], &[]), test(&["transformers", "program"], &["match"])]);
        }
        run(&mut self.xtask(&["check-headers"]))?;
        checks.iter_mut().try_for_each(|check| run(check.env("ASCEND_HOME_PATH", home)))
    }

    /// Without the pool, each buffer is a block whose ends valgrind knows.
    fn under_valgrind(&self) -> Result<()> {
        install_debian_packages("the memory check needs it", &["valgrind"])?;
        let runner = "target.'cfg(unix)'.runner = 'valgrind --quiet --error-exitcode=1'";
        let mut command = cargo(&["test", "--test=suite", "--config", runner]);
        command.args(EVERYTHING).args(BUT_THE_STAND_IN).args([
            "--",
            "tensors::",
            "autograd::",
            "recomputing::",
        ]);
        run(command.env("BACKFUSE_POOL", "off").env("BACKFUSE_DEVICE", "cpu"))
    }
}
