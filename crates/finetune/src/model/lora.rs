//! Low-rank adapters, in peft's format.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device, Var};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Config, Weights, config::require_defaults};
use crate::Source;

const SETTINGS: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";

/// For each adapted layer, `y += scale * x Aᵀ Bᵀ`.
pub struct Lora {
    /// Under peft's names.
    pub weights: Weights,
    settings: Settings,
}

#[derive(Deserialize)]
struct Settings {
    r: usize,
    lora_alpha: f32,
    #[serde(default)]
    use_rslora: bool,
}

/// The names of a layer's A and B.
fn names(layer: &str) -> [String; 2] {
    ["A", "B"].map(|matrix| format!("base_model.model.{layer}.lora_{matrix}.weight"))
}

fn shapes(
    rank: usize,
    (layer, [outputs, inputs]): (String, [usize; 2]),
) -> impl Iterator<Item = (String, Vec<usize>)> {
    names(&layer).into_iter().zip([vec![rank, inputs], vec![outputs, rank]])
}

impl Lora {
    /// An adapter on every linear layer of the blocks that changes nothing yet: B is zero, and A has the
    /// variance that peft gives it.
    pub fn new(config: &Config, rank: usize, seed: u64, dtype: DType, device: Device) -> Result<Lora> {
        ensure!(rank <= config.width, "a rank of {rank} is above the model's width of {}", config.width);
        let mut weights = Weights::default();
        for (index, (name, shape)) in config.linear_layers().flat_map(|layer| shapes(rank, layer)).enumerate()
        {
            let weight = match index % 2 {
                0 => Var::randn(
                    &shape,
                    (3.0 * shape[1] as f32).sqrt().recip(),
                    seed.rotate_left(32) ^ index as u64,
                    dtype,
                    device,
                ),
                _ => Var::full(&shape, 0.0, dtype, device),
            };
            weights.0.insert(name, weight?);
        }
        Ok(Lora { weights, settings: Settings { r: rank, lora_alpha: 2.0 * rank as f32, use_rslora: false } })
    }

    /// Reads an adapter for a model of `config`. It may cover only some of the layers.
    pub fn load(source: &Source, config: &Config, dtype: DType, device: Device) -> Result<Lora> {
        let json: Value = source.json(SETTINGS)?;
        let plain = [
            ("peft_type", json!("LORA")),
            ("use_dora", json!(false)),
            ("fan_in_fan_out", json!(false)),
            ("rank_pattern", json!({})),
            ("alpha_pattern", json!({})),
            ("layer_replication", Value::Null),
            ("alora_invocation_tokens", Value::Null),
        ];
        let load = || {
            require_defaults(&json, &plain)?;
            let (settings, weights) =
                (Settings::deserialize(&json)?, Weights::read(&source.get(TENSORS)?, dtype, device)?);
            ensure!(settings.r > 0 && !weights.0.is_empty(), "it adapts nothing");
            let adapted =
                config.linear_layers().filter(|(layer, _)| weights.0.contains_key(&names(layer)[0]));
            weights.check(adapted.flat_map(|layer| shapes(settings.r, layer)))?;
            Ok(Lora { weights, settings })
        };
        load().with_context(|| format!("loading the adapter {source}"))
    }

    /// Writes an adapter that covers every linear layer of the blocks into `folder`.
    pub fn save(&self, base_model: &Source, folder: &Path) -> Result<()> {
        let settings = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model.to_string(),
            "r": self.settings.r,
            "lora_alpha": self.settings.lora_alpha,
            "use_rslora": self.settings.use_rslora,
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        });
        self.weights.write(&folder.join(TENSORS))?;
        Ok(fs::write(folder.join(SETTINGS), format!("{settings:#}\n"))?)
    }

    /// `y`, the output of `layer` for `x`, with the adapter's part added.
    pub(crate) fn adapt(&self, layer: &str, x: &Var, y: Var) -> Result<Var> {
        let [Some(a), Some(b)] = names(layer).map(|name| self.weights.0.get(&name)) else { return Ok(y) };
        let Settings { r, lora_alpha, use_rslora } = self.settings;
        let scale = lora_alpha / if use_rslora { (r as f32).sqrt() } else { r as f32 };
        Ok(y.add(&x.linear(a)?.scale(scale)?.linear(b)?)?)
    }
}
