//! How ranks reach each other: through files, since they may be threads or processes.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{PARAMETER, REMOTE, SYSTEM_CALL, TIMED_OUT};
use crate::error::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// One rank's seat in a folder. The last rank to leave removes the folder.
pub struct Meeting {
    folder: PathBuf,
    rank: u32,
    pub ranks: u32,
    rounds: AtomicU64,
}

fn system_error(error: std::io::Error) -> Error {
    Error::new(SYSTEM_CALL, error.to_string())
}

impl Meeting {
    pub fn join(folder: PathBuf, rank: u32, ranks: u32) -> Result<Self> {
        fs::create_dir_all(&folder).map_err(system_error)?;
        fs::File::create_new(folder.join(format!("seat-{rank}"))).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::misuse(PARAMETER, format!("rank {rank} is taken")),
            _ => system_error(error),
        })?;
        Ok(Self { folder, rank, ranks, rounds: AtomicU64::new(0) })
    }

    /// Takes the next turn. Every rank must make the same exchange in it.
    pub fn next_round(&self) -> u64 {
        self.rounds.fetch_add(1, Relaxed)
    }

    /// Sends `message` to all, and returns every rank's in order.
    pub fn exchange(&self, round: u64, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        // Each reader gets a link of its own to remove, which appears only once the file is whole.
        let draft = self.letter(round, self.rank, self.rank).with_extension("draft");
        fs::write(&draft, message).map_err(system_error)?;
        let post = |reader| fs::hard_link(&draft, self.letter(round, self.rank, reader));
        (0..self.ranks).try_for_each(post).and_then(|()| fs::remove_file(&draft)).map_err(system_error)?;
        (0..self.ranks).map(|writer| self.receive(round, writer)).collect()
    }

    fn letter(&self, round: u64, writer: u32, reader: u32) -> PathBuf {
        self.folder.join(format!("{round}-from-{writer}-to-{reader}"))
    }

    fn farewell(&self, rank: u32) -> PathBuf {
        self.folder.join(format!("left-{rank}"))
    }

    fn is_seated(&self, rank: u32) -> bool {
        self.folder.join(format!("seat-{rank}")).exists()
    }

    fn receive(&self, round: u64, writer: u32) -> Result<Vec<u8>> {
        let (letter, start) = (self.letter(round, writer, self.rank), Instant::now());
        loop {
            // Looked at first, because a rank may write and leave between the two looks.
            let has_left = self.farewell(writer).exists();
            match fs::read(&letter) {
                Ok(message) => return fs::remove_file(&letter).map(|()| message).map_err(system_error),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(system_error(error)),
                _ if has_left => return Err(Error::new(REMOTE, format!("rank {writer} has left"))),
                _ if start.elapsed() > PATIENCE => {
                    return Err(Error::new(TIMED_OUT, format!("rank {writer} was silent for {PATIENCE:?}")));
                }
                _ => std::thread::sleep((start.elapsed() / 4).min(LONGEST_PAUSE)),
            }
        }
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        let _ = fs::write(self.farewell(self.rank), []);
        if (0..self.ranks).all(|rank| self.farewell(rank).exists() || !self.is_seated(rank)) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}
