//! `run.json`: what a run was started with, and how to know its inputs again.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::Path};

use anyhow::{Context as _, Result, bail, ensure};
use backfuse::{
    Context,
    ops::elementwise::{contiguous, reshape},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use crate::model::Weights;

pub(super) const FILE: &str = "run.json";

/// Of this file and of the checkpoint.
pub const VERSION: u64 = 1;

/// The most elements of a tensor that its fingerprint covers. Hashing all of a large model would take a minute.
const SAMPLED: usize = 1 << 16;

/// Values by the name of their flag, without its dashes.
pub type Flags = BTreeMap<String, String>;

/// A run's settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// [`VERSION`].
    pub version: u64,
    /// With their defaults written out, since those may change.
    pub flags: Flags,
    /// Over all micro-batches and ranks.
    pub rows_per_step: usize,
    /// Of what the flags that name files gave.
    pub fingerprints: Flags,
    /// Whether the result has been written.
    pub finished: bool,
}

impl Record {
    /// That of the run in `folder`, if one has been started there.
    pub fn read(folder: &Path) -> Result<Option<Record>> {
        let path = folder.join(FILE);
        let read = || match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => Record::parse(&text?).map(Some),
        };
        read().with_context(|| format!("reading {}", path.display()))
    }

    pub(super) fn parse(text: &str) -> Result<Record> {
        let json: Value = serde_json::from_str(text)?;
        check_version(json["version"].as_u64().context("it has no format version")?)?;
        Ok(Record::deserialize(json)?)
    }

    /// Keeps the value that a flag has come to, given or not, and returns it.
    pub fn settle<T: ToString>(&mut self, flag: &str, value: T) -> T {
        self.flags.insert(flag.into(), value.to_string());
        value
    }

    /// Keeps the fingerprint of what a flag names.
    pub fn note_content(&mut self, flag: &str, fingerprint: u64) {
        self.fingerprints.insert(flag.into(), format!("{fingerprint:016x}"));
    }

    /// Fails unless this run reads what `earlier` read, in steps of the same size.
    pub fn check_continues(&self, earlier: &Record) -> Result<()> {
        let mut flags = self.fingerprints.keys().chain(earlier.fingerprints.keys());
        if let Some(flag) = flags.find(|&flag| self.fingerprints.get(flag) != earlier.fingerprints.get(flag))
        {
            bail!("the content of --{flag} is not what the run was started with");
        }
        ensure!(
            self.rows_per_step == earlier.rows_per_step,
            "--batch times --accumulate times the ranks makes steps of {} sequences, but the run's have {}",
            self.rows_per_step,
            earlier.rows_per_step
        );
        Ok(())
    }
}

pub(super) fn check_version(version: u64) -> Result<()> {
    ensure!(
        version <= VERSION,
        "its format is version {version}, newer than this program's {VERSION}; upgrade backfuse"
    );
    Ok(())
}

/// A hash of a configuration, and of elements from all over each tensor. It is the same on every device.
pub fn fingerprint(config: &Value, weights: &Weights) -> Result<u64> {
    let mut hash = Xxh3::new();
    hash.update(config.to_string().as_bytes());
    for weight in weights.0.values() {
        let (ctx, count) = (Context::current(weight.device())?, weight.value().numel());
        // Odd, so that the sample does not keep to a few columns.
        let stride = count.div_ceil(SAMPLED) | 1;
        let sample = reshape(&ctx, weight.value(), &[count])?.slice(0, 0, count.div_ceil(stride), stride)?;
        hash.update(&contiguous(&ctx, &sample)?.to_bytes()?);
    }
    Ok(hash.digest())
}
