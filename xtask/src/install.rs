//! `test-install`: the ways in which a user gets backfuse, tried on the last commit.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use xtask::tools::{DEVICES, cargo, output, readme_example, root, run};

const UNPUBLISHED: [&str; 5] =
    ["xtask", DEVICES, "backfuse-tests", "backfuse-python", xtask::stand_in::PACKAGE];

pub fn check() -> Result<()> {
    let (folder, url) = (tempfile::tempdir()?, format!("file://{}", root().display()));
    // Unoptimised, since only what is packaged is in question.
    let quickly = ["--config=profile.dev.opt-level=0", "--config=profile.dev.debug=false"];
    let target = root().join("target/install");
    let mut package = cargo(&["package", "--workspace", "--locked", "--allow-dirty"]);
    package.args(UNPUBLISHED.iter().flat_map(|name| ["--exclude", name]));
    run(package.args(quickly).arg("--target-dir").arg(&target))?;
    xtask::candle::package()?;

    let user = folder.path().join("user");
    run(cargo(&["new", "--vcs=none"]).arg(&user))?;
    run(cargo(&["add", "backfuse", "--git", &url]).current_dir(&user))?;
    // Lines that rustdoc hides are code all the same.
    let example = readme_example("rust")?.replace("\n# ", "\n");
    fs::write(user.join("src/main.rs"), format!("fn main() -> backfuse::Result<()> {{\n{example}}}\n"))?;
    run(cargo(&["run"]).current_dir(&user))?;
    run(cargo(&["run", "--release"]).current_dir(&user))?;

    let mut install = cargo(&["install", "backfuse-finetune", "--locked", "--profile=quick", "--git", &url]);
    run(install
        .current_dir(&folder)
        .arg("--root")
        .arg(folder.path())
        .arg("--target-dir")
        .arg(root().join("target")))?;
    let devices = output(Command::new(folder.path().join("bin/backfuse")).arg("devices"))?;
    ensure!(devices.contains("cpu"), "the installed program lists no CPU: {devices}");
    Ok(())
}
