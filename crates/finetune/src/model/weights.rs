//! Named tensors.

use std::{collections::BTreeMap, path::Path};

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

    /// Makes every tensor a trainable leaf, and returns them.
    pub fn unfreeze(&mut self) -> Result<Vec<Var>> {
        for weight in self.0.values_mut() {
            *weight = weight.detach().trainable()?;
        }
        Ok(self.0.values().cloned().collect())
    }

    /// Writes one file, which appears whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        let tensors = self.0.iter().map(|(name, weight)| (name.clone(), weight.value().clone()));
        super::stored::write_tensors(path, &Vec::from_iter(tensors))
    }
}
