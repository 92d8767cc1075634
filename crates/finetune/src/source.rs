//! Where a model's files come from.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, bail};
use hf_hub::{
    HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;

/// A folder, or a repository on the Hugging Face hub.
pub enum Source {
    /// A local folder.
    Folder(PathBuf),
    /// A repository.
    Hub(Repository),
}

/// A repository on the hub.
pub struct Repository {
    client: HFClientSync,
    owner: String,
    name: String,
    /// The hub is asked about each file once, so that a run needs no network after its start.
    found: Mutex<BTreeMap<String, Option<PathBuf>>>,
}

impl Source {
    /// The folder `name` if there is one, and otherwise the repository.
    pub fn new(name: &str) -> Result<Source> {
        let is_id = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        match name.split_once('/') {
            _ if Path::new(name).is_dir() => Ok(Source::Folder(name.into())),
            Some((owner, name)) if is_id(owner) && is_id(name) => Ok(Source::Hub(Repository {
                client: HFClientSync::new()?,
                owner: owner.into(),
                name: name.into(),
                found: Mutex::default(),
            })),
            _ => {
                bail!("`{name}` is neither a folder nor a Hugging Face id such as HuggingFaceTB/SmolLM2-135M")
            }
        }
    }

    /// A local path to the file, downloaded if need be; `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            Source::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Source::Hub(repository) => repository.find(file).with_context(|| {
                format!("`{self}` is not a folder here, and its {file} could not be downloaded")
            }),
        }
    }

    /// As [`Source::find`], for a file that must be there.
    pub fn get(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("{self} has no {file}"))
    }

    /// A JSON file's content.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        serde_json::from_str(&crate::data::read_text(&self.get(file)?)?)
            .with_context(|| format!("reading {file} of {self}"))
    }
}

impl Repository {
    fn find(&self, file: &str) -> Result<Option<PathBuf>, HFError> {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(path) = found.get(file) {
            return Ok(path.clone());
        }
        let repository = self.client.model(&self.owner, &self.name);
        let path = match repository.download_file().filename(file).progress(Download::new(file)).send() {
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => None,
            answer => Some(answer?),
        };
        found.insert(file.into(), path.clone());
        Ok(path)
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Source::Folder(folder) => folder.display().fmt(f),
            Source::Hub(Repository { owner, name, .. }) => write!(f, "{owner}/{name}"),
        }
    }
}

struct Download(ProgressBar);

impl Download {
    fn new(file: &str) -> Download {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}").expect("a valid template");
        Download(
            ProgressBar::new(0)
                .with_style(style)
                .with_message(file.to_owned())
                .with_finish(ProgressFinish::AndClear),
        )
    }
}

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.0.set_length(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => {
                self.0.set_position(*bytes_completed)
            }
            _ => {}
        }
    }
}
