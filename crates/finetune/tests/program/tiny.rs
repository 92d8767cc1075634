//! A small random Llama that reads one character per token.

use std::{fs, path::Path};

use backfuse::{DType, Device, Var};
use backfuse_finetune::{
    data::SAMPLE,
    model::{Config, Model, Weights},
};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub fn config() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": true,
    })
}

/// The same weights on every device.
pub fn model(dtype: DType, device: Device) -> Model {
    let config = Config::parse(&config()).unwrap();
    let make = |(seed, (name, shape)): (u64, (String, Vec<usize>))| {
        let on_cpu = if shape.len() == 1 {
            Var::full(&shape, 1.0, dtype, Device::Cpu)
        } else {
            Var::randn(&shape, 0.02, seed, dtype, Device::Cpu)
        };
        (name, on_cpu.unwrap().value().to_device(device).unwrap().into())
    };
    Model { weights: Weights((0..).zip(config.weights()).map(make).collect()), config, lora: None }
}

/// A folder with the checkpoint in `model` and the sample in `text.txt`.
pub fn workspace() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("model");
    fs::create_dir(&checkpoint).unwrap();
    model(DType::F32, Device::Cpu).weights.write(&checkpoint.join("model.safetensors")).unwrap();
    write_json(&checkpoint.join("config.json"), &config());
    let vocabulary: Map<_, _> = (0..=255u8).map(|id| (char::from(id).to_string(), id.into())).collect();
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});
    write_json(&checkpoint.join("tokenizer.json"), &tokenizer);
    fs::write(folder.path().join("text.txt"), SAMPLE).unwrap();
    folder
}

pub fn write_json(path: &Path, value: &Value) {
    fs::write(path, value.to_string()).unwrap();
}
