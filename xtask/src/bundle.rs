//! `bundle`: what a host without Rust needs in order to check and time backfuse.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;

use crate::tools::{cargo, output, root, run};

#[derive(clap::Args)]
pub struct Options {
    /// Where to put it [default: target/bundle]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn write(options: &Options) -> Result<()> {
    let folder = options.out.clone().unwrap_or_else(|| root().join("target/bundle"));
    fs::create_dir_all(folder.join("tests"))?;
    fs::create_dir_all(folder.join("peers"))?;
    let built = output(&mut cargo(&[
        "build",
        "--release",
        "--workspace",
        "--bins",
        "--test=suite",
        "--test=isolated",
        "--test=program",
        "--message-format",
        "json-render-diagnostics",
    ]))?;
    for line in built.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        if let (Some(program), Some(name)) =
            (message["executable"].as_str(), message["target"]["name"].as_str())
        {
            let within = if message["profile"]["test"] == true { "tests" } else { "" };
            run(Command::new("strip").arg(program).arg("-o").arg(folder.join(within).join(name)))?;
        }
    }
    for entry in fs::read_dir(root().join("xtask/peers"))? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "py") {
            fs::copy(entry.path(), folder.join("peers").join(entry.file_name()))?;
        }
    }
    println!("{}", folder.display());
    Ok(())
}
