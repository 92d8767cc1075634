//! The subcommands, and what they share.

pub mod eval;
pub mod finetune;

use std::{num::NonZeroUsize, path::Path};

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device};
use backfuse_finetune::{Config, Corpus, Llama, Source, read_text};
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

/// A model with the data for it.
struct Setup {
    source: Source,
    device: Device,
    model: Llama,
    corpus: Corpus,
}

impl Setup {
    /// Does the quick checks before the slow load. `seq_len` is what the user asked for, and the default.
    fn new(
        model: &str,
        text: &str,
        seq_len: (Option<NonZeroUsize>, usize),
        dtype: DType,
        device: Option<Device>,
    ) -> Result<Setup> {
        let device = device.map_or_else(Device::auto, |device| device.describe().map(|_| device))?;
        let source = Source::new(model)?;
        let config = Config::parse(&source.json("config.json")?)
            .with_context(|| format!("reading config.json of {source}"))?;
        let window = seq_len.0.map_or(seq_len.1.min(config.longest_sequence), usize::from);
        ensure!(
            window <= config.longest_sequence,
            "--seq-len is {window}, but {source} reads at most {} tokens",
            config.longest_sequence
        );
        let corpus = Corpus::tokenize(&source, text, window)?;
        Ok(Setup { model: Llama::load(&source, config, dtype, device)?, source, device, corpus })
    }
}

fn read_data(path: &Path) -> Result<String> {
    // Training on its braces and quotes would look like success.
    let is_records = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"));
    ensure!(!is_records, "{} is JSON Lines, and only plain text is implemented", path.display());
    read_text(path)
}

/// Drawn only on a terminal.
fn progress_bar(len: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg} ({eta} left)").expect("a valid template");
    ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}
