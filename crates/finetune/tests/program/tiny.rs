//! Small random models that read one character per token. Unless a configuration is given, they are Llamas.

use std::{fs, path::Path};

use backfuse::{DType, Device, Var};
use backfuse_finetune::{
    Source,
    data::SAMPLE,
    model::{Config, Model, Weights},
};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const FAMILIES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen3_moe"];

pub fn config() -> Value {
    config_of("llama")
}

/// For one of [`FAMILIES`].
pub fn config_of(family: &str) -> Value {
    let config = json!({
        "model_type": family, "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256,
        "tie_word_embeddings": true,
    });
    let experts = json!({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": true});
    if family == "qwen3_moe" { with(config, experts) } else { config }
}

/// `settings` with the entries of `changes`.
pub fn with(mut settings: Value, changes: Value) -> Value {
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    settings
}

pub fn model(dtype: DType, device: Device) -> Model {
    model_of(&config(), dtype, device)
}

/// The same weights on every device.
pub fn model_of(config: &Value, dtype: DType, device: Device) -> Model {
    let config = Config::parse(config).unwrap();
    let make = |(seed, (name, shape)): (u64, (String, Vec<usize>))| {
        let on_cpu = if name.ends_with("norm.weight") {
            Var::full(&shape, 1.0, dtype, Device::Cpu)
        } else {
            Var::randn(&shape, 0.02, seed, dtype, Device::Cpu)
        };
        (name, on_cpu.unwrap().value().to_device(device).unwrap().into())
    };
    Model { weights: Weights((0..).zip(config.weights()).map(make).collect()), config, lora: None }
}

pub fn workspace() -> TempDir {
    workspace_of(&config())
}

/// A folder with the checkpoint in `model` and the sample in `text.txt`.
pub fn workspace_of(config: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("model");
    fs::create_dir(&checkpoint).unwrap();
    write_json(&checkpoint.join("config.json"), config);
    model_of(config, DType::F32, Device::Cpu).save(&Source::Folder(checkpoint.clone()), &checkpoint).unwrap();
    let vocabulary: Map<_, _> = (0..=255u8).map(|id| (char::from(id).to_string(), id.into())).collect();
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    write_json(&checkpoint.join("tokenizer.json"), &tokenizer);
    fs::write(folder.path().join("text.txt"), SAMPLE).unwrap();
    folder
}

pub fn write_json(path: &Path, value: &Value) {
    fs::write(path, value.to_string()).unwrap();
}
