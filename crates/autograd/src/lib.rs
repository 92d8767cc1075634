//! The autograd engine, and one short file for each op that puts it in the graph.

mod adamw;
mod checkpoint;
mod engine;
mod flat_adamw;
mod graph;
mod leaf;
mod mode;
mod ops;
mod record;
mod sum;
mod var;

pub use adamw::AdamW;
pub use checkpoint::checkpoint;
pub use engine::BackwardOptions;
pub use flat_adamw::FlatAdamW;
pub use graph::{Gradient, live_nodes};
pub use mode::{enable_grad, no_grad, recompute_cheap};
pub use ops::*;
pub use record::{SavedState, apply, apply_many, apply_without_backward};
pub use var::Var;
