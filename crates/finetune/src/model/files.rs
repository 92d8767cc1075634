//! A model as a transformers checkpoint.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device};
use serde_json::Value;

use super::{
    Config, Model, Weights,
    decoder::{EMBEDDING, HEAD},
};
use crate::Source;

impl Model {
    /// A frozen model from a transformers checkpoint, whose configuration is `config`.
    pub fn load(source: &Source, config: Config, dtype: DType, device: Device) -> Result<Model> {
        let mut weights = Weights::of_model(source, dtype, device)?;
        // Older checkpoints store RoPE's frequencies, and some a tied head.
        weights.0.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        if let Some(head) = config.tied.then(|| weights.0.remove(HEAD)).flatten() {
            let table = weights.0.entry(EMBEDDING.into()).or_insert(head.clone());
            ensure!(
                table.value().to_bytes()? == head.value().to_bytes()?,
                "{source} ties its embeddings, yet `{HEAD}` differs from `{EMBEDDING}`"
            );
        }
        weights.check(config.weights()).with_context(|| format!("loading {source}"))?;
        Ok(Model { config, weights, lora: None })
    }

    /// Writes what a transformers checkpoint has beside its weights, taking it from `source`.
    pub fn save_description(source: &Source, dtype: DType, folder: &Path) -> Result<()> {
        let mut config: serde_json::Map<String, Value> = source.json("config.json")?;
        let name = match dtype {
            DType::Bf16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), name.into())));
        fs::write(folder.join("config.json"), format!("{:#}\n", Value::Object(config)))?;
        let files = [
            "tokenizer.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
            "generation_config.json",
            "chat_template.jinja",
        ];
        files.into_iter().try_for_each(|file| source.copy_if_present(file, folder))
    }
}
