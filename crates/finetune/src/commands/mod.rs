//! The subcommands, and what they share.

mod data;
pub mod eval;
pub mod finetune;
pub mod generate;
mod trained;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device};
use backfuse_finetune::{
    Source,
    model::{Config, Model},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn devices() -> Result<()> {
    let describe = |device: Device| {
        println!("{device:<8} {}", device.describe().unwrap_or_else(|error| error.to_string()))
    };
    // One maker's broken driver must not hide the other's devices.
    let all = Device::all().unwrap_or_else(|_| vec![Device::Cpu, Device::Cuda(0)]);
    all.iter().copied().for_each(describe);
    if !all.contains(&Device::Ascend(0)) {
        describe(Device::Ascend(0));
    }
    backfuse::ascend::findings().iter().for_each(|finding| println!("{:<8} {finding}", ""));
    Ok(())
}

/// A model whose weights have yet to be read, so that the quick checks come before the slow load.
struct Setup {
    source: Source,
    device: Device,
    config: Config,
}

impl Setup {
    fn new(model: &str, device: Option<Device>) -> Result<Setup> {
        let device = device.map_or_else(Device::auto, |device| device.describe().map(|_| device))?;
        let source = Source::new(model)?;
        let config = Config::parse(&source.json("config.json")?)
            .with_context(|| format!("reading config.json of {source}"))?;
        Ok(Setup { source, device, config })
    }

    /// The tokens that the model reads at once.
    fn window(&self, seq_len: Option<NonZeroUsize>, default: usize) -> Result<usize> {
        let (Setup { source, .. }, most) = (self, self.config.longest_sequence);
        let window = seq_len.map_or(default.min(most), usize::from);
        ensure!(window <= most, "--seq-len is {window}, but {source} reads at most {most} tokens");
        Ok(window)
    }

    fn load(&self, dtype: DType) -> Result<Model> {
        Model::load(&self.source, self.config.clone(), dtype, self.device)
    }
}

/// Drawn only on a terminal.
fn progress_bar(len: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg} ({eta} left)").expect("a valid template");
    ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
