//! The flags that say how a data file is read.

use std::path::Path;

use anyhow::{Result, ensure};
use backfuse_finetune::{
    Source,
    data::{Corpus, SAMPLE, read_text},
};

#[derive(clap::Args)]
pub struct Format {}

impl Format {
    /// The file, or else the built-in sample, in rows of at most `window` tokens.
    pub fn read(&self, source: &Source, path: Option<&Path>, window: usize) -> Result<Corpus> {
        let Some(path) = path else { return Corpus::tokenize(source, SAMPLE.trim_end(), window) };
        let is_records = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"));
        ensure!(!is_records, "{} is JSON Lines, and only plain text is implemented", path.display());
        Corpus::tokenize(source, &read_text(path)?, window)
    }
}
