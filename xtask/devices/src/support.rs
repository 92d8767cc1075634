//! `support`: the table of what runs where, made by running each option on each kind of device present.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use backfuse::{Device, Error, ascend::usage};
use backfuse_tests::{FEATURES, Feature};

use xtask::tools::root;

const INTRODUCTION: &str = "\
# Support

**Ascend has not yet run on hardware.** Its column comes from the tests' [stand-in](ascend.md#the-stand-in) for CANN.

`cargo xtask support` runs each row in bf16, forward and backward, and rewrites the columns of the devices that are
present. On Ascend a row names the vendor's fused operators that it used, or was composed from simple ones alone.

| Op | Option | CPU | CUDA | Ascend |
|---|---|---|---|---|
";

#[derive(clap::Args)]
pub struct Options {
    /// The page [default: docs/support.md]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Fail if the page would change, and leave it
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let path = options.file.clone().unwrap_or_else(|| root().join("docs/support.md"));
    let old = fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()))?;
    let (present, mut page) = (Device::all()?, INTRODUCTION.to_owned());
    for feature in FEATURES {
        let start = format!("| `{}` | {} |", feature.op, feature.option);
        let mut kept =
            old.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_default().split_terminator('|');
        page += &start;
        for device in [Device::Cpu, Device::Cuda(0), Device::Ascend(0)] {
            let kept = kept.next().map_or("not run", str::trim);
            page += &format!(
                " {} |",
                if present.contains(&device) { cell(feature, device)? } else { kept.into() }
            );
        }
        page += "\n";
    }
    ensure!(!options.check || old.lines().eq(page.lines()), "{} is out of date", path.display());
    if options.check { Ok(()) } else { Ok(fs::write(&path, page)?) }
}

fn cell(feature: &Feature, device: Device) -> Result<String> {
    let (outcome, usage) =
        usage::watch(|| feature.run(device).and_then(|()| backfuse::Context::current(device)?.synchronize()));
    let fused = Vec::from_iter(usage.fused.iter().map(|name| name.trim_start_matches("aclnn")));
    Ok(match (outcome, device) {
        (Err(Error::Unavailable { .. }), _) => "refused".into(),
        (Err(error), _) => {
            return Err(error).with_context(|| format!("{}, {} on {device}", feature.op, feature.option));
        }
        (Ok(()), Device::Ascend(_)) if fused.is_empty() => "composed".into(),
        (Ok(()), Device::Ascend(_)) => fused.join(", "),
        (Ok(()), _) => "yes".into(),
    })
}
