//! Running other programs, and installing them under `target/`.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// The checkout that this program was built from.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

pub fn cargo(args: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).args(args);
    // `cargo run` describes this package in the environment, and build scripts that watch it would rerun.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let args: Vec<_> = command.get_args().map(|arg| arg.to_string_lossy()).collect();
    let line = format!("{} {}", command.get_program().to_string_lossy(), args.join(" "));
    eprintln!("$ {line}");
    let status = command.status().with_context(|| format!("starting `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

/// What a program prints.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("starting {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{:?} ended with {}", command.get_program(), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// The `bin` folder of a Python environment under `target/` that has `packages`.
pub fn python_environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let folder = root().join("target").join(name);
    if !folder.join("bin/pip").exists() {
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
    }
    run(Command::new(folder.join("bin/pip")).args(["install", "--quiet", "--no-compile"]).args(packages))?;
    Ok(folder.join("bin"))
}

/// Installs what cannot live under `target/`. Where there is no `dpkg`, it is left to the user.
pub fn install_debian_packages(reason: &str, packages: &[&str]) -> Result<()> {
    let query = Command::new("dpkg").arg("--status").args(packages).output();
    if query.is_ok_and(|query| !query.status.success()) {
        let apt =
            |args: &[&str]| run(Command::new("apt-get").args(args).env("DEBIAN_FRONTEND", "noninteractive"));
        apt(&["update", "-qq"])
            .and_then(|()| apt(&[&["install", "-qq", "--no-install-recommends"], packages].concat()))
            .with_context(|| format!("{reason}: run `sudo apt-get install {}`", packages.join(" ")))?;
    }
    Ok(())
}
