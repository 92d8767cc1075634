//! `log.jsonl`, whose lock also keeps other processes out of the run.

use std::{
    fs::{File, TryLockError},
    io::{ErrorKind, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

pub(super) const FILE: &str = "log.jsonl";

/// One step's line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Counts from 1.
    pub step: usize,
    /// From before the step's update.
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The step's learning rate.
    pub lr: f64,
    /// All that the model read, on all ranks.
    pub tokens_per_s: f64,
    /// The most that tensors have held on the first rank's device.
    pub peak_bytes: usize,
    /// On the held-out data, after the step's update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
}

pub(super) struct Log {
    path: PathBuf,
    file: File,
    pub entries: Vec<Entry>,
}

impl Log {
    /// Opens or creates it, and changes nothing in it. The lock ends with this process, however that ends.
    pub fn lock(folder: &Path) -> Result<Log> {
        let path = folder.join(FILE);
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("opening {}", path.display()))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another process is training in {}", folder.display()),
            // Some clusters' file systems have no locks.
            Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
                Err(error).with_context(|| format!("locking {}", path.display()))
            }
            _ => Ok(Log { path, file, entries: Vec::new() }),
        }
    }

    /// Reads the lines up to `step`, and drops those that follow, since their steps will be taken again.
    pub fn rewind(&mut self, step: usize) -> Result<()> {
        let (mut bytes, mut kept) = (Vec::new(), 0);
        self.file.read_to_end(&mut bytes).with_context(|| format!("reading {}", self.path.display()))?;
        for line in bytes.split_inclusive(|&byte| byte == b'\n').take(step) {
            match serde_json::from_slice::<Entry>(line) {
                Ok(entry) if entry.step <= step && line.ends_with(b"\n") => self.entries.push(entry),
                _ => break,
            }
            kept += line.len() as u64;
        }
        self.file.set_len(kept).with_context(|| self.writing())
    }

    pub fn append(&mut self, entry: Entry) -> Result<()> {
        self.entries.push(entry);
        self.file
            .write_all((serde_json::to_string(&entry)? + "\n").as_bytes())
            .with_context(|| self.writing())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().with_context(|| self.writing())
    }

    fn writing(&self) -> String {
        format!("writing {}", self.path.display())
    }
}
