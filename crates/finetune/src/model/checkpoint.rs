//! A model as a transformers checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device, Tensor, safetensors::write_whole};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Config, Model,
    layers::{EMBEDDING, HEAD},
    stored::{Files, split, write_json, write_tensors},
};
use crate::Source;

const CONFIG: &str = "config.json";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// What a checkpoint may have beside its configuration and its weights.
const COPIED: [&str; 9] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

const SHARD_BYTES: usize = 5_000_000_000;

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Model {
    /// A frozen model from a transformers checkpoint, whose configuration is `config`.
    pub fn load(source: &Source, config: Config, dtype: DType, device: Device) -> Result<Model> {
        let load = || {
            let mut files = Files::open(&weight_files(source)?)?;
            // A tied table may be stored under either name, or both.
            let table =
                if config.tied && !files.has(EMBEDDING) && files.has(HEAD) { HEAD } else { EMBEDDING };
            let has_copy = config.tied && table != HEAD && files.has(HEAD);
            ensure!(
                !has_copy || files.are_equal(HEAD, EMBEDDING)?,
                "`tie_word_embeddings` is true, yet `{HEAD}` differs from `{EMBEDDING}`"
            );
            // Older checkpoints store RoPE's frequencies.
            files.ignore(|name| name.ends_with("rotary_emb.inv_freq") || has_copy && name == HEAD);
            let fused_experts = config.layers().any(|layer| files.has(&layer.name()));
            let tensors = config.stored(fused_experts).map(|mut tensor| {
                if tensor.name == EMBEDDING {
                    tensor.pieces[0].name = table.into();
                }
                tensor
            });
            files.load(tensors, dtype, device)
        };
        Ok(Model { weights: load().with_context(|| format!("loading {source}"))?, config, lora: None })
    }

    /// Fetches all that [`Model::save`] takes from `source`, so that no download can fail after training.
    pub fn fetch_description(source: &Source) -> Result<()> {
        COPIED.into_iter().chain([CONFIG]).try_for_each(|file| source.find(file).map(drop))
    }

    /// Writes the adapter for peft, or if there is none a checkpoint for transformers. `source` is where the model
    /// came from. Each file appears whole or not at all, and the configuration appears last.
    pub fn save(&self, source: &Source, folder: &Path) -> Result<()> {
        self.save_in_shards(source, folder, SHARD_BYTES)
    }

    /// As [`Model::save`]. A shard has at most `most_bytes`, unless it is a single tensor.
    pub fn save_in_shards(&self, source: &Source, folder: &Path, most_bytes: usize) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
        if let Some(lora) = &self.lora {
            return lora.save(&self.config, source, folder);
        }
        write_shards(split(&self.weights, self.config.stored(false))?, folder, most_bytes)?;
        self.save_description(source, folder)
    }

    /// Writes what a transformers checkpoint has beside its weights, taking it from `source`.
    fn save_description(&self, source: &Source, folder: &Path) -> Result<()> {
        for file in COPIED {
            if let Some(path) = source.find(file)? {
                let bytes = fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
                write_whole(folder.join(file), [Ok(bytes)])?;
            }
        }
        let mut config: Map<String, Value> = source.json(CONFIG)?;
        let name = match self.weights.get(EMBEDDING)?.dtype() {
            DType::Bf16 => "bfloat16",
            DType::F16 => "float16",
            _ => "float32",
        };
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), name.into())));
        write_json(&folder.join(CONFIG), &config.into())
    }
}

/// A model's single file, or all its shards.
fn weight_files(source: &Source) -> Result<Vec<PathBuf>> {
    if let Some(path) = source.find(SINGLE)? {
        return Ok(vec![path]);
    }
    ensure!(source.find(INDEX)?.is_some(), "it has neither {SINGLE} nor {INDEX}");
    let shard = |name: String| {
        ensure!(
            Path::new(&name).file_name() == Some(name.as_ref()),
            "{INDEX} names `{name}`, which is outside its folder"
        );
        source.get(&name)
    };
    BTreeSet::from_iter(source.json::<ShardIndex>(INDEX)?.weight_map.into_values())
        .into_iter()
        .map(shard)
        .collect()
}

fn write_shards(tensors: Vec<(String, Tensor)>, folder: &Path, most_bytes: usize) -> Result<()> {
    let (mut shards, mut room, mut total_size) = (Vec::<Vec<_>>::new(), 0, 0);
    for (name, tensor) in tensors {
        let bytes = tensor.bytes();
        match shards.last_mut() {
            Some(shard) if bytes <= room => shard.push((name, tensor)),
            _ => {
                shards.push(vec![(name, tensor)]);
                room = most_bytes;
            }
        }
        (room, total_size) = (room.saturating_sub(bytes), total_size + bytes);
    }
    if let [all] = &shards[..] {
        return write_tensors(&folder.join(SINGLE), all);
    }
    let mut weight_map = BTreeMap::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        write_tensors(&folder.join(&file), shard)?;
        weight_map.extend(shard.iter().map(|(name, _)| (name, file.clone())));
    }
    write_json(
        &folder.join(INDEX),
        &json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}),
    )
}
