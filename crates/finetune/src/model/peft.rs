//! An adapter in peft's format.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use backfuse::{DType, Device};
use serde_json::{Value, json};

use super::{
    Config, Lora,
    layers::Layer,
    lora::{Adapted, Size, names},
    settings::Settings,
    stored::{Files, Piece, Stored, split, write_json, write_tensors},
};
use crate::Source;

const SETTINGS: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";

/// What peft puts before a module's name.
const ROOT: &str = "base_model.model";

/// The key under which peft gives the experts' fused gate and up layer a rank and an alpha of its own.
const GATE_UP_PATTERN: &str = r".*\.gate_up_proj";

/// The settings that [`Options::parse`] reads.
const READ: [&str; 10] = [
    "peft_type",
    "task_type",
    "bias",
    "init_lora_weights",
    "r",
    "lora_alpha",
    "use_rslora",
    "lora_dropout",
    "rank_pattern",
    "alpha_pattern",
];

/// The settings that change nothing in a saved adapter, or that only say which tensors it has.
const HARMLESS: [&str; 14] = [
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "target_modules",
    "target_parameters",
];

/// What `adapter_config.json` says.
struct Options {
    usual: Size,
    gate_up: Size,
    rank_stabilised: bool,
    dropout: f64,
}

/// How a file holds a layer's adapter.
#[derive(Clone, Copy)]
enum Form {
    /// An A and a B for each part, of each expert if there are any.
    Parts,
    /// One A and one B for all experts. peft wraps the experts' module once for each adapted weight, so that the
    /// first of two is `nested`.
    Experts { nested: bool },
}

impl Options {
    fn parse(json: &Value) -> Result<Options> {
        let defaults = json!({"r": 8, "lora_alpha": 8, "use_rslora": false, "lora_dropout": 0});
        let settings = Settings::new(json, &[defaults])?;
        settings.require("peft_type", &[json!("LORA")])?;
        settings.require("task_type", &[json!("CAUSAL_LM")])?;
        settings.require("bias", &[json!("none")])?;
        // Most other ways to start an adapter also change the model's own weights.
        let plain_starts = [json!(true), json!(false), json!("gaussian"), json!("orthogonal"), json!("eva")];
        settings.require("init_lora_weights", &plain_starts)?;
        settings.refuse_others(&[&READ[..], &HARMLESS].concat())?;

        let pattern = |name: &str, usual: &str| {
            let given = settings.get::<Option<Value>>(name)?.unwrap_or(json!({}));
            let pattern = Settings::new(&given, &[json!({GATE_UP_PATTERN: settings.get::<Value>(usual)?})])?;
            pattern
                .refuse_others(&[GATE_UP_PATTERN])
                .with_context(|| format!("in `{name}`"))
                .map(|()| pattern)
        };
        let most = 1 << 20;
        Ok(Options {
            usual: Size { rank: settings.size("r", most)?, alpha: settings.get("lora_alpha")? },
            gate_up: Size {
                rank: pattern("rank_pattern", "r")?.size(GATE_UP_PATTERN, most)?,
                alpha: pattern("alpha_pattern", "lora_alpha")?.get(GATE_UP_PATTERN)?,
            },
            rank_stabilised: settings.get("use_rslora")?,
            dropout: settings.get("lora_dropout")?,
        })
    }

    /// How `files` adapt `layer`, if they do.
    fn find(&self, layer: Layer, files: &Files) -> Option<(Adapted, Form)> {
        // A configuration may claim millions of experts, whose names would take long to look up.
        if !files.has_any(&format!("{ROOT}.{}.", layer.parent)) {
            return None;
        }
        let has = |module: &str| file_names(module).iter().any(|name| files.has(name));
        let present = BTreeSet::from_iter(
            layer.modules().filter(|(module, ..)| has(module)).map(|(_, _, part, _)| part),
        );
        let (parts, mut size) = (layer.parts.len(), self.usual);
        if !present.is_empty() {
            // Experts have one part in memory, so gate's B and up's lie on the diagonal of one of twice the rank.
            if layer.experts.is_some() {
                let growth = if self.rank_stabilised { (parts as f64).sqrt() } else { parts as f64 };
                size = Size { rank: size.rank * parts, alpha: size.alpha * growth };
            }
            let absent = (0..parts).filter(|part| !present.contains(part)).collect();
            return Some((Adapted { layer, size, absent }, Form::Parts));
        }
        layer.experts?;
        let [a, b] = file_names(&layer.parent).map(|name| files.shape(&name));
        let nested = parts > 1 && has(&format!("{}.base_layer", layer.parent));
        // Only its shape tells which weight a lone wrapper belongs to.
        let is_outer = matches!((a, b), (Some([_, inputs]), Some([outputs, _])) if (*inputs, *outputs) == (layer.inputs, layer.outputs()));
        let size = if parts > 1 { self.gate_up } else { size };
        (nested || is_outer)
            .then_some((Adapted { layer, size, absent: Vec::new() }, Form::Experts { nested }))
    }
}

/// The names of a module's A and B.
fn file_names(module: &str) -> [String; 2] {
    ["A", "B"].map(|matrix| format!("{ROOT}.{module}.lora_{matrix}.weight"))
}

/// A layer's A and B.
fn stored(adapted: &Adapted, form: Form) -> [Stored; 2] {
    let (Adapted { layer, size: Size { rank, .. }, absent }, [a_shape, b_shape]) =
        (adapted, adapted.shapes());
    let (a_pieces, b_pieces) = match form {
        Form::Parts => {
            let rank = if layer.experts.is_some() { rank / layer.parts.len() } else { *rank };
            let pieces = |(module, expert, part, rows): (String, Option<usize>, usize, _)| {
                let ([a, b], own) = (file_names(&module), part * rank..(part + 1) * rank);
                let columns = if expert.is_some() { own.clone() } else { 0..rank };
                (Piece::block(a, expert, [own, 0..layer.inputs]), Piece::block(b, expert, [rows, columns]))
            };
            layer.modules().filter(|(_, _, part, _)| !absent.contains(part)).map(pieces).unzip()
        }
        // A is `[experts * rank, inputs]`, and B is `[outputs, rank * experts]`.
        Form::Experts { nested } => {
            let [a, b] = file_names(&format!("{}{}", layer.parent, if nested { ".base_layer" } else { "" }));
            let ranks = a_shape[0] * rank;
            (
                vec![Piece { shape: vec![ranks, layer.inputs], ..Piece::whole(a, &a_shape) }],
                vec![Piece {
                    shape: vec![layer.outputs(), ranks],
                    rotated: true,
                    ..Piece::whole(b, &b_shape)
                }],
            )
        }
    };
    let [a, b] = names(&layer.name());
    [
        Stored { name: a, shape: a_shape, pieces: a_pieces },
        Stored { name: b, shape: b_shape, pieces: b_pieces },
    ]
}

impl Lora {
    /// Reads an adapter for a model of `config`. It may cover only some layers, or some parts of a fused one.
    pub fn load(source: &Source, config: &Config, dtype: DType, device: Device) -> Result<Lora> {
        let load = || {
            let options = Options::parse(&source.json(SETTINGS)?)?;
            let files = Files::open(&[source.get(TENSORS)?])?;
            let found = Vec::from_iter(config.layers().filter_map(|layer| options.find(layer, &files)));
            let weights =
                files.load(found.iter().flat_map(|(adapted, form)| stored(adapted, *form)), dtype, device)?;
            ensure!(!found.is_empty(), "it adapts nothing");
            Ok(Lora {
                weights,
                layers: found.into_iter().map(|(adapted, _)| (adapted.layer.name(), adapted)).collect(),
                usual: options.usual,
                rank_stabilised: options.rank_stabilised,
                dropout: options.dropout,
            })
        };
        load().with_context(|| format!("loading the adapter {source}"))
    }

    /// Writes the adapter's two files into `folder`.
    pub(super) fn save(&self, config: &Config, base_model: &Source, folder: &Path) -> Result<()> {
        let form = |layer: &Layer| match layer.experts {
            None => Form::Parts,
            Some(_) => Form::Experts {
                nested: layer.parts.len() > 1
                    && self.layers.contains_key(&format!("{}.down_proj", layer.parent)),
            },
        };
        let tensors = self.layers.values().flat_map(|adapted| stored(adapted, form(&adapted.layer)));
        write_tensors(&folder.join(TENSORS), &split(&self.weights, tensors)?)?;

        let mut settings = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model.to_string(),
            "r": self.usual.rank,
            "lora_alpha": self.usual.alpha,
            "lora_dropout": self.dropout,
            "use_rslora": self.rank_stabilised,
            "target_modules": self.targets(config, false),
        });
        let parameters = self.targets(config, true);
        if !parameters.is_empty() {
            settings["target_parameters"] = json!(parameters);
        }
        if let Some(Adapted { size, .. }) = self.layers.values().find(|adapted| adapted.size != self.usual) {
            settings["rank_pattern"] = json!({GATE_UP_PATTERN: size.rank});
            settings["alpha_pattern"] = json!({GATE_UP_PATTERN: size.alpha});
        }
        write_json(&folder.join(SETTINGS), &settings)
    }

    /// peft's names for the adapted modules, or else `parameters`: one for all blocks, or else one for each.
    fn targets(&self, config: &Config, parameters: bool) -> Vec<String> {
        // In a model with experts, peft 0.21 takes any module named `down_proj` or the like to mean theirs.
        let has_experts = config.blocks.iter().any(|block| block.experts.is_some());
        let is_parameter = |layer: &Layer| has_experts && !layer.parent.ends_with("self_attn");
        let (suffix, depth) = if parameters { (".weight", 4) } else { ("", 5) };
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for layer in config.layers().filter(|layer| is_parameter(layer) == parameters) {
            let targets = match layer.experts {
                Some(_) => vec![layer.name()],
                None => layer.modules().map(|(module, ..)| module + suffix).collect(),
            };
            for (part, target) in targets.into_iter().enumerate() {
                let is_absent = |adapted: &Adapted| layer.experts.is_none() && adapted.absent.contains(&part);
                let is_adapted = self.layers.get(&layer.name()).is_some_and(|adapted| !is_absent(adapted));
                let kind = target.splitn(depth, '.').last().unwrap_or_default();
                kinds.entry(kind.to_owned()).or_default().push(is_adapted.then_some(target));
            }
        }
        let shortest =
            |(kind, targets): (String, Vec<Option<String>>)| match targets.iter().all(Option::is_some) {
                true => vec![kind],
                false => targets.into_iter().flatten().collect(),
            };
        kinds.into_iter().flat_map(shortest).collect()
    }
}
