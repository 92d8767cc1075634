//! Named tensors.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use backfuse::Var;

/// Tensors by name.
#[derive(Default)]
pub struct Weights(pub BTreeMap<String, Var>);

impl Weights {
    /// One tensor.
    pub fn get(&self, name: &str) -> Result<&Var> {
        self.0.get(name).with_context(|| format!("the tensor `{name}` is missing"))
    }
}
