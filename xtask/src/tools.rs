//! Running other programs, and installing them under `target/`.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The package, and the program, of the tasks that run backfuse.
pub const DEVICES: &str = "xtask-devices";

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
    let started = Instant::now();
    let status = command.status().with_context(|| format!("starting `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    eprintln!("  {:.0} s for `{line}`", started.elapsed().as_secs_f32());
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

/// What cargo says of each thing that it builds with these arguments.
pub fn artifacts(args: &[&str]) -> Result<Vec<Value>> {
    let messages = output(cargo(&["build", "--message-format", "json-render-diagnostics"]).args(args))?;
    Ok(messages.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

/// The program or shared library of this name among cargo's `artifacts`.
pub fn find_built(artifacts: &[Value], name: &str) -> Result<PathBuf> {
    let is_it = |built: &&Value| {
        built["target"]["name"] == name
            && built["target"]["kind"][0] != "lib"
            && built["profile"]["test"] == false
    };
    let built = artifacts.iter().find(is_it).with_context(|| format!("cargo built no {name}"))?;
    Ok(built["filenames"][0].as_str().context("cargo named no file")?.into())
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

/// The README's first block of code in this language.
pub fn readme_example(language: &str) -> Result<String> {
    let readme = std::fs::read_to_string(root().join("README.md"))?;
    let example = readme.split(&format!("```{language}\n")).nth(1).and_then(|rest| rest.split("```").next());
    Ok(example.with_context(|| format!("the README has no {language}"))?.into())
}
