//! `bundle`: what a host without Rust needs in order to check and time backfuse.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use xtask::tools::{DEVICES, artifacts, root, run};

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
    let targets = ["--bins", "--test=suite", "--test=isolated", "--test=program"];
    for message in artifacts(&[&["--release", "--workspace"], &targets[..]].concat())? {
        if let (Some(program), Some(name)) =
            (message["executable"].as_str(), message["target"]["name"].as_str())
        {
            let name = match name {
                "xtask" => continue,
                DEVICES => "xtask",
                name => name,
            };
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
    crate::python::build_wheel(&folder)?;
    println!("{}", folder.display());
    Ok(())
}
