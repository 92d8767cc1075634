//! `crates/candle`, which is a workspace of its own so that nothing else waits for candle to compile.

use std::process::Command;

use anyhow::Result;

use crate::tools::{cargo, root, run};

const MANIFEST: [&str; 2] = ["--manifest-path", "crates/candle/Cargo.toml"];
const TARGET: &str = "target/candle";

/// Compiles nothing.
pub fn check_format() -> Result<()> {
    run(cargo(&["fmt", "--check"]).args(MANIFEST))
}

/// On the CPU only, since candle's `cuda` feature needs a toolkit.
pub fn lint_and_test() -> Result<()> {
    run(build("clippy").args(["--all-targets", "--", "--deny", "warnings"]))?;
    run(&mut build("test"))
}

/// Without building it, since cargo would look for our other crates in the registry.
pub fn package() -> Result<()> {
    let mut package = cargo(&["package", "--no-verify", "--exclude-lockfile", "--allow-dirty"]);
    run(package.args(MANIFEST).args(["--target-dir", TARGET]))
}

/// A program that prints candle's time for the benchmark's chain of tiny ops.
pub fn overhead(shape: &[usize]) -> Result<Command> {
    run(build("build").args(["--quiet", "--example", "overhead"]))?;
    let mut command = Command::new(root().join(TARGET).join("release/examples/overhead"));
    command.args(shape.iter().map(usize::to_string));
    Ok(command)
}

fn build(verb: &str) -> Command {
    let mut command = cargo(&[verb, "--release", "--locked", "--target-dir", TARGET]);
    command.args(MANIFEST);
    command
}
