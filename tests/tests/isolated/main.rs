//! The tests that watch or disturb what a whole process shares, and so run one at a time.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/every_op.rs"]
mod every_op;

mod bad_indices;
mod contexts;
mod determinism;
mod endurance;
mod memory;
mod replay;
mod step;
mod vast;

use std::sync::{Mutex, PoisonError};

fn alone_on_every_device(test: impl Fn(common::On) -> backfuse::Result<()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    common::on_every_device(test);
}
