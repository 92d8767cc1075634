//! `test-arm`: parity on NEON, cross-compiled and emulated unless this host is aarch64.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use xtask::tools::{self, DEVICES, cargo, install_debian_packages, root};

const TARGET: &str = "aarch64-unknown-linux-gnu";

/// The linker, the C library that it only recommends, and the emulator.
const DEBIAN_PACKAGES: [&str; 3] = ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"];

/// A plain ARMv8.0 core, on which any newer instruction traps.
const EMULATOR: &str = "qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu";

/// Beside all the fixed cases. Few, since emulation is slow.
const RANDOM_CASES: &str = "2";

pub fn run() -> Result<()> {
    let folder = root().join("target/arm");
    fs::create_dir_all(&folder)?;
    let mut xtask = cargo(&["run", "--release", "--locked", "--package", DEVICES]);
    if !cfg!(target_arch = "aarch64") {
        emulate(&mut xtask, &folder)?;
    }
    let report = folder.join("parity.json");
    xtask.args(["--", "run-parity", "--device", "cpu", "--random", RANDOM_CASES, "--json"]).arg(&report);
    tools::run(xtask.env_remove("BACKFUSE_CPU"))?;

    // Scalar kernels would pass as well.
    let report: serde_json::Value = serde_json::from_slice(&fs::read(report)?)?;
    let hardware = report["hardware"].as_str().unwrap_or_default();
    ensure!(hardware.starts_with("neon"), "parity ran on `{hardware}`, not on NEON");
    Ok(())
}

/// Has a cargo command build for aarch64 in `folder`, and run the result under qemu.
fn emulate(cargo: &mut Command, folder: &Path) -> Result<()> {
    tools::run(Command::new("rustup").current_dir(root()).args(["target", "add", TARGET]))?;
    install_debian_packages("aarch64 needs a linker and qemu", &DEBIAN_PACKAGES)?;
    cargo
        .args(["--target", TARGET, "--target-dir"])
        .arg(folder.join("build"))
        // The lints on this host never see the code for aarch64.
        .env("RUSTFLAGS", "--deny warnings")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR);
    Ok(())
}
