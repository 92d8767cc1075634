//! A run's folder. Its files are written in such an order that the run can continue wherever the process ends.

use std::{
    fs::{self, DirEntry, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use backfuse::safetensors::write_whole;

use super::{
    chart, checkpoint,
    log::{self, Entry, Log},
    record::{self, Record},
};
use crate::train::Trainer;

/// The subfolder for a model with the adapter merged in.
pub const MERGED: &str = "merged";

/// A folder that this process alone writes to.
pub struct Folder {
    path: PathBuf,
    log: Log,
}

impl Folder {
    /// Fails if a new run in `path` could overwrite anything. One that ended before it had a record left nothing
    /// of worth.
    pub fn require_unused(path: &Path) -> Result<()> {
        let shown = path.display();
        ensure!(
            !path.join(record::FILE).exists(),
            "{shown} is not an empty folder: it holds a run. Add --resume to continue it, or choose another --out"
        );
        let is_worthless = |entry: DirEntry| {
            let is_empty_log =
                entry.file_name() == log::FILE && entry.metadata().is_ok_and(|file| file.len() == 0);
            is_empty_log || is_partial(&entry)
        };
        ensure!(
            !path.exists()
                || fs::read_dir(path)
                    .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_worthless))),
            "{shown} is not an empty folder; choose another --out, so that nothing is overwritten"
        );
        Ok(())
    }

    /// Claims `path`, or else the first free `runs/N`, for a new run.
    pub fn create(path: Option<&Path>) -> Result<Folder> {
        let made =
            path.map_or_else(make_first_free, |path| fs::create_dir_all(path).map(|()| path.to_owned()));
        let path =
            made.with_context(|| format!("starting a run in {}", path.unwrap_or("runs".as_ref()).display()))?;
        let folder = Folder::open(&path)?;
        // Another process may have come first.
        Folder::require_unused(&path).map(|()| folder)
    }

    /// Claims the folder of an earlier run.
    pub fn open(path: &Path) -> Result<Folder> {
        Ok(Folder { path: path.to_owned(), log: Log::lock(path)? })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The steps so far, with those from before the run was resumed.
    pub fn entries(&self) -> &[Entry] {
        &self.log.entries
    }

    /// Makes ready for the step after `step`.
    pub fn start(&mut self, record: &Record, step: usize) -> Result<()> {
        // What a killed process was writing may be as large as a checkpoint.
        visit_files(&self.path, &|file| {
            if is_partial(file) { fs::remove_file(file.path()) } else { Ok(()) }
        })?;
        self.write_record(record)?;
        self.log.rewind(step)
    }

    pub(super) fn log(&mut self, entry: Entry) -> Result<()> {
        self.log.append(entry)
    }

    pub(super) fn save_checkpoint(&self, trainer: &Trainer, step: usize, record: &Record) -> Result<()> {
        // First, so that the log never lacks a step that will not be taken again.
        self.log.sync()?;
        checkpoint::save(&self.path, trainer, step, record)
    }

    pub(super) fn draw(&self) -> Result<()> {
        self.write("loss.svg", &chart::draw(self.entries())?)
    }

    /// Says that the result has been written, once it is on the disk.
    pub fn finish(&self, record: &Record) -> Result<()> {
        visit_files(&self.path, &|file| File::open(file.path())?.sync_all())?;
        self.write_record(&Record { finished: true, ..record.clone() })
    }

    fn write_record(&self, record: &Record) -> Result<()> {
        self.write(record::FILE, &(serde_json::to_string_pretty(record)? + "\n"))
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(write_whole(self.path.join(name), [Ok(text)])?)
    }
}

fn make_first_free() -> io::Result<PathBuf> {
    fs::create_dir_all("runs")?;
    let mut number = 1;
    loop {
        let path = Path::new("runs").join(number.to_string());
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            made => return made.map(|()| path),
        }
    }
}

/// Whether it is what an interrupted [`write_whole`] left.
fn is_partial(entry: &DirEntry) -> bool {
    entry
        .file_name()
        .to_str()
        .is_some_and(|name| name.starts_with('.') && name.contains('~') && name.ends_with(".partial"))
}

fn visit_files(run: &Path, visit: &dyn Fn(&DirEntry) -> io::Result<()>) -> Result<()> {
    for folder in [run, &run.join(MERGED)].into_iter().filter(|folder| folder.is_dir()) {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                visit(&entry).with_context(|| format!("writing {}", entry.path().display()))?;
            }
        }
    }
    Ok(())
}
