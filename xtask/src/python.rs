//! The tests in Python, of the package and of the program, and the package's wheel.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use xtask::tools::{output, python_environment, readme_example, root, run};

const MATURIN: &str = "maturin==1.17.3";

/// In seconds. The hub's client overflows on the far longer ones that some environments set.
const HUB_TIMEOUTS: [(&str, &str); 2] = [("HF_HUB_ETAG_TIMEOUT", "600"), ("HF_HUB_DOWNLOAD_TIMEOUT", "600")];

/// Runs pytest from `bin` on the checkout, with the library and the program that cargo has built.
pub fn test(bin: &Path, [library, program]: [&Path; 2], stand_in: &Path, full: bool) -> Result<()> {
    let package = root().join("crates/python");
    let link = package.join("backfuse/_native.abi3.so");
    let _ = fs::remove_file(&link);
    symlink(library, link)?;
    let mut pytest = Command::new(bin.join("python"));
    pytest
        .current_dir(root())
        .env("PYTHONPATH", package)
        .env("BACKFUSE_PROGRAM", program)
        .env("ASCEND_HOME_PATH", stand_in)
        .envs(HUB_TIMEOUTS);
    run(pytest.args(["-m", "pytest", "--quiet"]).args(if full { &[][..] } else { &["-m", "not full"] }))
}

/// Writes the wheel into `folder`.
pub fn build_wheel(folder: &Path) -> Result<()> {
    let maturin = python_environment("tools", &[MATURIN])?.join("maturin");
    run(Command::new(maturin).current_dir(root()).args(["build", "--release", "--out"]).arg(folder))
}

/// Installs the wheel outside the checkout, and runs the README's Python example on it. PyTorch and transformers
/// are those of `bin`.
pub fn check_wheel(bin: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    build_wheel(folder.path())?;
    let wheel: PathBuf = fs::read_dir(&folder)?.next().context("maturin built no wheel")??.path();
    let site = folder.path().join("site");
    run(Command::new(bin.join("pip"))
        .args(["install", "--quiet", "--no-deps", "--target"])
        .args([&site, &wheel]))?;

    let mut python = Command::new(bin.join("python"));
    python
        .current_dir(&folder)
        .env("PYTHONPATH", site)
        .envs(HUB_TIMEOUTS)
        .args(["-c", &readme_example("python")?]);
    output(&mut python).map(drop)
}
