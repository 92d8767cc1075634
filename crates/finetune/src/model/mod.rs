//! The decoder, and the files that it is read from and written to.

mod block;
mod checkpoint;
mod config;
mod decoder;
mod inputs;
mod layers;
mod lora;
mod peft;
mod settings;
mod stored;
mod weights;

pub use config::{Block, Config, Experts};
pub use decoder::{Cache, Model, Recompute};
pub(crate) use inputs::{Inputs, Loader};
pub use lora::{Lora, Size};
pub use weights::Weights;
