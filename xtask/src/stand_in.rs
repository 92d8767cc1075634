//! `stand-in`: a folder laid out as a CANN installation, whose libraries are all the tests' imitation.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use anyhow::{Context, Result};

use crate::tools::{cargo, output, root};

/// The first line of any report from it.
pub const NOTICE: &str = "STAND-IN: this ran on an imitation of CANN, and says nothing of Ascend hardware";

const PACKAGE: &str = "backfuse-cann-stand-in";

/// Links to one file, so that the loader gives them one state.
const LIBRARIES: [&str; 7] =
    ["ascendcl", "nnopbase", "opapi_math", "opapi_nn", "opapi_transformer", "opapi_legacy", "hccl"];

/// Returns what `ASCEND_HOME_PATH` must be.
pub fn install() -> Result<PathBuf> {
    let format = ["--message-format", "json-render-diagnostics"];
    let messages = output(cargo(&["build", "--release", "--locked", "--package", PACKAGE]).args(format))?;
    let messages =
        messages.lines().map(serde_json::from_str).collect::<Result<Vec<serde_json::Value>, _>>()?;
    let built = messages.iter().rev().find_map(|message| message["filenames"][0].as_str());
    let (built, home) = (built.context("cargo built no library")?, root().join("target/stand-in"));
    fs::create_dir_all(home.join("lib64"))?;
    for name in LIBRARIES {
        let link = home.join(format!("lib64/lib{name}.so"));
        // Another process may be loading a link that is right.
        if !fs::read_link(&link).is_ok_and(|target| target.as_os_str() == built) {
            let _ = fs::remove_file(&link);
            symlink(built, link)?;
        }
    }
    Ok(home)
}
