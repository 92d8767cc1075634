//! Where a model's files come from.

use std::{
    fs,
    path::{Path, PathBuf},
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
    /// The client, and the repository's owner and name.
    Hub(HFClientSync, String, String),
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
            Some((owner, repository)) if is_id(owner) && is_id(repository) => {
                Ok(Source::Hub(HFClientSync::new()?, owner.into(), repository.into()))
            }
            _ => {
                bail!("`{name}` is neither a folder nor a Hugging Face id such as HuggingFaceTB/SmolLM2-135M")
            }
        }
    }

    /// A local path to the file, downloaded if need be; `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            Source::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Source::Hub(client, owner, name) => match client
                .model(owner, name)
                .download_file()
                .filename(file)
                .progress(Download::new(file))
                .send()
            {
                Ok(path) => Ok(Some(path)),
                Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
                Err(error) => Err(error).with_context(|| {
                    format!("`{self}` is not a folder here, and its {file} could not be downloaded")
                }),
            },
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

    /// Copies the file into `folder`, if the model has it.
    pub fn copy_if_present(&self, file: &str, folder: &Path) -> Result<()> {
        self.find(file)?.map_or(Ok(()), |path| Ok(fs::write(folder.join(file), fs::read(path)?)?))
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Source::Folder(folder) => folder.display().fmt(f),
            Source::Hub(_, owner, name) => write!(f, "{owner}/{name}"),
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
