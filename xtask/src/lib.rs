//! What `cargo xtask` shares with the program in `devices/`, to which it hands the tasks that run backfuse.

#![expect(missing_docs, reason = "for this workspace alone")]

pub mod candle;
pub mod stand_in;
pub mod tools;
