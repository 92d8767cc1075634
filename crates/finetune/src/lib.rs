//! The parts of the `backfuse` program: a Llama-style model, its files, and a training step.

mod checkpoint;
mod config;
mod lora;
mod model;
mod source;
mod text;
mod train;
mod weights;

pub use config::Config;
pub use lora::Lora;
pub use model::Llama;
pub use source::Source;
pub use text::{Batch, Corpus, SAMPLE, read_text};
pub use train::{StepReport, Trainer, evaluate};
pub use weights::Weights;
