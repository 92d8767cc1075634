//! The decoder, and the files that it is read from and written to.

mod config;
mod decoder;
mod files;
mod lora;
mod weights;

pub use config::Config;
pub use decoder::Model;
pub use lora::Lora;
pub use weights::Weights;
