//! `cargo xtask`: the project's checks, benchmarks and bundles.

mod arm;
mod bundle;
mod install;
mod python;
mod test;

use std::{ffi::OsString, os::unix::process::CommandExt};

use anyhow::Result;
use clap::Parser;
use xtask::{
    stand_in,
    tools::{DEVICES, cargo},
};

const ON_DEVICES: &str = "\
These build backfuse first. Each takes --help:
  run-parity, bench, chart, compile-kernels, check-compiles, plant-faults, check-headers, support, present";

#[derive(Parser)]
#[command(name = "cargo xtask", after_help = ON_DEVICES)]
enum Task {
    /// Run what CI runs, installing what that needs under target/
    Test(test::Options),
    /// Cross-compile for aarch64, and check parity on NEON under qemu
    TestArm,
    /// Package every crate, and use the library and the program from a git URL, outside the checkout
    TestInstall,
    /// Put the programs, the tests, the wheel and the peer scripts in one folder, for a host without Rust
    Bundle(bundle::Options),
    /// Build the tests' imitation of CANN, and print what ASCEND_HOME_PATH must be to use it
    StandIn,
    #[command(external_subcommand)]
    OnDevices(Vec<OsString>),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test(options) => test::run_all(&options),
        Task::TestArm => arm::run(),
        Task::TestInstall => install::check(),
        Task::Bundle(options) => bundle::write(&options),
        Task::StandIn => stand_in::install().map(|home| println!("{}", home.display())),
        Task::OnDevices(args) => {
            // Paths among the arguments start from the caller's folder.
            let mut task = cargo(&["run", "--release", "--package", DEVICES, "--"]);
            Err(task.current_dir(std::env::current_dir()?).args(args).exec().into())
        }
    }
}
