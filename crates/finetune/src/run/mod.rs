//! A training run: its loop, its files, and the ranks that share it.

mod chart;
mod checkpoint;
mod folder;
mod log;
mod ranks;
mod record;
mod schedule;
mod signals;
mod steps;

pub use checkpoint::restore;
pub use folder::{Folder, MERGED};
pub use log::Entry;
pub use ranks::Ranks;
pub use record::{Flags, Record, VERSION, fingerprint};
pub use schedule::{Decay, Interval, Schedule};
pub use signals::{STOPPED, catch_signals};
pub use steps::{Plan, Run};
