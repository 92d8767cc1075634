//! `stand-in`: a folder laid out as a CANN installation, whose libraries are all the tests' imitation.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use anyhow::Result;

use crate::tools::{artifacts, find_built, root};

/// The first line of any report from it.
pub const NOTICE: &str = "STAND-IN: this ran on an imitation of CANN, and says nothing of Ascend hardware";

pub const PACKAGE: &str = "backfuse-cann-stand-in";

/// Links to one file, so that the loader gives them one state.
const LIBRARIES: [&str; 7] =
    ["ascendcl", "nnopbase", "opapi_math", "opapi_nn", "opapi_transformer", "opapi_legacy", "hccl"];

/// Returns what `ASCEND_HOME_PATH` must be.
pub fn install() -> Result<PathBuf> {
    let built = artifacts(&["--profile=quick", "--locked", "--package", PACKAGE])?;
    let built = find_built(&built, &PACKAGE.replace('-', "_"))?;
    let home = root().join("target/stand-in");
    fs::create_dir_all(home.join("lib64"))?;
    for name in LIBRARIES {
        let link = home.join(format!("lib64/lib{name}.so"));
        // Another process may be loading a link that is right.
        if !fs::read_link(&link).is_ok_and(|target| target == built) {
            let _ = fs::remove_file(&link);
            symlink(&built, link)?;
        }
    }
    Ok(home)
}
