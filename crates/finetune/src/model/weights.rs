//! Named tensors, and their safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use backfuse::{DType, Device, Tensor, Var};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::Deserialize;

use crate::Source;

const STORED_AS: [(Dtype, DType); 3] =
    [(Dtype::F32, DType::F32), (Dtype::BF16, DType::Bf16), (Dtype::F16, DType::F16)];

/// Tensors by name.
#[derive(Default)]
pub struct Weights(pub BTreeMap<String, Var>);

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    /// A model's single file, or all its shards.
    pub fn of_model(source: &Source, dtype: DType, device: Device) -> Result<Weights> {
        const INDEX: &str = "model.safetensors.index.json";
        if let Some(path) = source.find("model.safetensors")? {
            return Weights::read(&path, dtype, device);
        }
        ensure!(source.find(INDEX)?.is_some(), "{source} has neither model.safetensors nor {INDEX}");
        let mut weights = Weights::default();
        for shard in source.json::<ShardIndex>(INDEX)?.weight_map.into_values().collect::<BTreeSet<_>>() {
            ensure!(
                Path::new(&shard).file_name() == Some(shard.as_ref()),
                "{INDEX} names `{shard}`, which is outside its folder"
            );
            weights.0.extend(Weights::read(&source.get(&shard)?, dtype, device)?.0);
        }
        Ok(weights)
    }

    /// Every tensor of one file, frozen and rounded to `dtype`.
    pub fn read(path: &Path, dtype: DType, device: Device) -> Result<Weights> {
        let bytes = fs::read(path).with_context(|| format!("reading {}", path.display()))?;
        let file = SafeTensors::deserialize(&bytes)
            .with_context(|| format!("{} is not a whole safetensors file", path.display()))?;
        let load = |(name, view): (&str, TensorView<'_>)| {
            let Some(&(_, stored)) = STORED_AS.iter().find(|(stored, _)| *stored == view.dtype()) else {
                bail!(
                    "`{name}` in {} is {}, and only F32, BF16 and F16 are implemented",
                    path.display(),
                    view.dtype()
                );
            };
            Ok((
                name.to_owned(),
                Var::from(Tensor::from_bytes(view.data(), view.shape(), stored, device)?).cast(dtype)?,
            ))
        };
        file.iter().map(load).collect::<Result<_>>().map(Weights)
    }

    /// Writes one file, which appears whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        let bytes = self.0.values().map(|weight| weight.value().to_bytes()).collect::<Result<Vec<_>, _>>()?;
        let mut views = Vec::new();
        for ((name, weight), bytes) in self.0.iter().zip(&bytes) {
            let (stored, _) = STORED_AS
                .into_iter()
                .find(|&(_, dtype)| dtype == weight.dtype())
                .context("a weight is not a float")?;
            views.push((name, TensorView::new(stored, weight.shape().to_vec(), bytes)?));
        }
        // transformers looks for this tag.
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        safetensors::serialize_to_file(views, Some(metadata), path)
            .with_context(|| format!("writing {}", path.display()))
    }

    /// Fails unless these are exactly the `expected` names and shapes.
    pub fn check(&self, expected: impl Iterator<Item = (String, Vec<usize>)>) -> Result<()> {
        let mut unused: BTreeSet<_> = self.0.keys().collect();
        for (name, shape) in expected {
            let found = self.get(&name)?.shape();
            ensure!(found == shape, "`{name}` has shape {found:?}, but the configuration implies {shape:?}");
            unused.remove(&name);
        }
        unused.first().map_or(Ok(()), |name| bail!("the model has no place for the tensor `{name}`"))
    }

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
}
