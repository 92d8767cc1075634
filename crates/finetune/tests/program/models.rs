//! Models and adapters by themselves. `test_transformers.py` compares them with transformers and peft.

use std::{collections::BTreeMap, fs, path::Path};

use backfuse::{DType, Device, Var, safetensors};
use backfuse_finetune::{
    Source,
    data::{Batch, SAMPLE},
    model::{Cache, Config, Lora, Model, Weights},
};
use serde_json::{Value, json};

use crate::{
    backfuse, eval,
    tiny::{self, FAMILIES, with},
};

const TINY: &str = "--model model --data text.txt";

fn ids(count: usize) -> Vec<i32> {
    SAMPLE.bytes().take(count).map(i32::from).collect()
}

/// The mean loss of `ids` in one row.
fn loss(model: &Model, ids: &[i32]) -> f32 {
    let count = ids.len() - 1;
    let batch =
        Batch { shape: [1, count], inputs: ids[..count].into(), targets: ids[1..].into(), lengths: None };
    model.loss(&batch).unwrap().item().unwrap()
}

/// A model whose adapter is large enough to decide its results.
fn adapted(config: &Value, device: Device) -> Model {
    let mut model = tiny::model_of(config, DType::F32, device);
    let mut lora = Lora::new(
        &model.config,
        backfuse_finetune::model::Size { rank: 4, alpha: 8.0 },
        0,
        DType::F32,
        device,
    )
    .unwrap();
    for (seed, weight) in (0..).zip(lora.weights.0.values_mut()) {
        *weight = Var::randn(weight.shape(), 0.15, seed, DType::F32, device).unwrap();
    }
    model.lora = Some(lora);
    model
}

/// Each family, and one with a sliding window.
fn configs() -> impl Iterator<Item = Value> {
    let sliding = json!({"use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1});
    FAMILIES.map(tiny::config_of).into_iter().chain([with(tiny::config_of("qwen2"), sliding)])
}

fn on_every_device() -> impl Iterator<Item = Model> {
    let devices = backfuse_tests::devices().unwrap();
    devices.into_iter().flat_map(|device| configs().map(move |config| adapted(&config, device)))
}

fn bytes(weights: &Weights) -> Vec<(&String, Vec<u8>)> {
    weights.0.iter().map(|(name, weight)| (name, weight.value().to_bytes().unwrap())).collect()
}

fn source(folder: &Path, name: &str) -> Source {
    Source::Folder(folder.join(name))
}

#[test]
fn packed_sequences_give_the_loss_that_they_give_apart() {
    let (ids, lengths) = (ids(60), [17, 1, 29]);
    for model in on_every_device() {
        let (mut inputs, mut targets, mut total) = (Vec::new(), Vec::new(), 0.0);
        for (first, length) in (0..).step_by(7).zip(lengths) {
            let sequence = &ids[first..=first + length];
            inputs.extend(&sequence[..length]);
            targets.extend(&sequence[1..]);
            total += loss(&model, sequence) * length as f32;
        }
        inputs.resize(64, 0);
        targets.resize(64, -100);
        let batch = Batch { shape: [2, 32], inputs, targets, lengths: Some(lengths.into()) };
        let (packed, apart) = (model.loss(&batch).unwrap().item().unwrap(), total / batch.tokens() as f32);
        assert!((packed - apart).abs() < 1e-5, "{packed} packed, {apart} apart");
    }
}

#[test]
fn a_cache_changes_no_token() {
    let ids = ids(24);
    for model in on_every_device() {
        let (mut cache, mut read, mut tokens) = (Cache::default(), 0, Vec::new());
        for count in [7, 1, 1, 4, 1, 1, 1, 6, 1, 1] {
            tokens.push(model.next_token(&mut cache, &ids[read..read + count]).unwrap());
            read += count;
            assert_eq!(tokens.last(), Some(&model.next_token(&mut Cache::default(), &ids[..read]).unwrap()));
        }
        assert!(tokens.iter().any(|&token| token != tokens[0]), "{tokens:?}");
        assert!(model.next_token(&mut cache, &[]).is_err());
    }
}

#[test]
fn a_merged_model_has_the_loss_of_the_adapted_one() {
    let ids = ids(40);
    for model in on_every_device() {
        let (before, merged) = (loss(&model, &ids), model.merge().unwrap());
        let after = loss(&merged, &ids);
        assert!(merged.lora.is_none() && (before - after).abs() < 1e-5, "{before} became {after}");
    }
}

#[test]
fn adapters_and_shards_load_as_they_were_saved() {
    for config in configs() {
        let (workspace, device) = (tiny::workspace_of(&config), Device::auto().unwrap());
        let (folder, mut model) = (workspace.path(), adapted(&config, device));
        model.save(&source(folder, "model"), &folder.join("adapter")).unwrap();
        let loaded = Lora::load(&source(folder, "adapter"), &model.config, DType::F32, device).unwrap();
        assert!(bytes(&loaded.weights) == bytes(&model.lora.take().unwrap().weights));

        model.save_in_shards(&source(folder, "model"), &folder.join("shards"), 100_000).unwrap();
        let loaded =
            Model::load(&source(folder, "shards"), model.config.clone(), DType::F32, device).unwrap();
        assert!(bytes(&loaded.weights) == bytes(&model.weights));
        assert!(!folder.join("shards/model.safetensors").exists());
        assert_eq!(eval(folder, "--model shards --data text.txt"), eval(folder, TINY));
    }
}

#[test]
fn a_bad_index_of_shards_is_explained() {
    let workspace = tiny::workspace();
    let checkpoint = workspace.path().join("model");
    fs::rename(checkpoint.join("model.safetensors"), checkpoint.join("a")).unwrap();
    fs::copy(checkpoint.join("a"), checkpoint.join("b")).unwrap();
    for (second, named) in [("../model/b", "outside its folder"), ("b", "two files have"), ("c", "has no c")]
    {
        let index = json!({"weight_map": {"x": "a", "y": second}});
        tiny::write_json(&checkpoint.join("model.safetensors.index.json"), &index);
        let error = backfuse(workspace.path(), &format!("eval {TINY}")).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn a_configuration_that_is_not_implemented_is_refused_by_name() {
    let refusals = [
        ("llama", json!({"model_type": "gemma"}), "model_type"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act"),
        ("llama", json!({"is_causal": false}), "is_causal"),
        ("llama", json!({"attention_dropout": 0.1}), "attention_dropout"),
        ("llama", json!({"sliding_window": 64}), "sliding_window"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "\"dynamic\""),
        ("llama", json!({"rope_scaling": {"rope_type": "llama3"}}), "`rope_scaling`: `factor`"),
        (
            "llama",
            json!({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 5}}),
            "contradicts",
        ),
        ("llama", json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
        ("llama", json!({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 2}}), "mscale"),
        ("llama", json!({"rope_theta": 0}), "theta"),
        ("llama", json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        ("llama", json!({"num_attention_heads": 0}), "num_attention_heads"),
        ("llama", json!({"num_hidden_layers": 4_000_000_000u32}), "num_hidden_layers"),
        ("llama", json!({"vocab_size": "many"}), "vocab_size"),
        ("llama", json!({"vocab_size": 1u64 << 62}), "vocab_size"),
        ("llama", json!({"hidden_size": 1u64 << 62}), "hidden_size"),
        ("llama", json!({"intermediate_size": u64::MAX}), "intermediate_size"),
        ("llama", json!({"head_dim": 33}), "head_dim"),
        ("llama", json!({"pad_token_id": 256}), "pad_token_id"),
        ("qwen2", json!({"layer_types": ["full_attention", "sliding_attention"]}), "layer_types"),
        ("qwen3", json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention"),
        ("qwen3", json!({"layer_types": ["full_attention"]}), "layer_types"),
        ("qwen3_moe", json!({"output_router_logits": true}), "output_router_logits"),
        ("qwen3_moe", json!({"num_experts_per_tok": 5}), "num_experts_per_tok"),
        ("qwen3_moe", json!({"num_local_experts": 1_000_000}), "num_local_experts"),
        ("qwen3_moe", json!({"decoder_sparse_step": 0}), "decoder_sparse_step"),
    ];
    for (family, changes, named) in refusals {
        let error = format!("{:#}", Config::parse(&with(tiny::config_of(family), changes)).unwrap_err());
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn weights_that_do_not_fit_the_configuration_are_named() {
    let untied = with(tiny::config(), json!({"tie_word_embeddings": false}));
    let workspace = tiny::workspace_of(&untied);
    for (changes, named) in [
        (json!({"attention_bias": true}), "q_proj.bias` is missing"),
        (json!({"num_hidden_layers": 4000}), "model.layers.2"),
        (json!({"num_hidden_layers": 1}), "no place for"),
        (json!({"hidden_size": 1 << 30}), "has shape [256, 128]"),
        (json!({"tie_word_embeddings": true}), "differs"),
    ] {
        tiny::write_json(&workspace.path().join("model/config.json"), &with(untied.clone(), changes));
        let error = backfuse(workspace.path(), &format!("eval {TINY}")).unwrap_err();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn an_adapter_that_is_not_implemented_is_refused_by_name() {
    let workspace = tiny::workspace();
    let (folder, model) = (workspace.path(), adapted(&tiny::config(), Device::Cpu));
    model.save(&source(folder, "model"), &folder.join("adapter")).unwrap();
    let saved: Value = source(folder, "adapter").json("adapter_config.json").unwrap();
    for (changes, named) in [
        (json!({"peft_type": "IA3"}), "peft_type"),
        (json!({"use_dora": true}), "use_dora"),
        (json!({"bias": "all"}), "bias"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"init_lora_weights": "pissa"}), "init_lora_weights"),
        (json!({"alpha_pattern": {"q_proj": 1}}), "alpha_pattern"),
        (json!({"a_later_variant": {"on": true}}), "a_later_variant"),
        (json!({"r": 0}), "`r` is 0"),
        (json!({"r": u64::MAX}), "from 1 to 1048576"),
        (json!({"r": 5}), "has shape [4, 128]"),
    ] {
        tiny::write_json(&folder.join("adapter/adapter_config.json"), &with(saved.clone(), changes));
        let error = backfuse(folder, &format!("eval {TINY} --adapter adapter")).unwrap_err();
        assert!(error.contains(named), "{error}");
    }

    tiny::write_json(&folder.join("adapter/adapter_config.json"), &with(saved, json!({"lora_dropout": 0.1})));
    eval(folder, &format!("{TINY} --adapter adapter"));
    let error = backfuse(folder, &format!("finetune {TINY} --init-adapter adapter")).unwrap_err();
    assert!(error.contains("lora_dropout") && !folder.join("runs").exists(), "{error}");
}

#[test]
fn an_adapter_that_is_cut_short_or_meets_an_absurd_model_is_explained() {
    let config = tiny::config_of("qwen3_moe");
    let workspace = tiny::workspace_of(&config);
    let folder = workspace.path();
    adapted(&config, Device::Cpu).save(&source(folder, "model"), &folder.join("adapter")).unwrap();
    let fails = |named: &str| {
        let error = backfuse(folder, &format!("eval {TINY} --adapter adapter")).unwrap_err();
        assert!(error.contains(named), "{error}");
    };
    let absurd = with(config, json!({"num_hidden_layers": 4096, "num_experts": 2048}));
    tiny::write_json(&folder.join("model/config.json"), &absurd);
    fails("but the configuration implies");
    for file in ["adapter_model.safetensors", "adapter_config.json"] {
        std::fs::File::options()
            .write(true)
            .open(folder.join("adapter").join(file))
            .unwrap()
            .set_len(20)
            .unwrap();
        fails(file);
    }
}

#[test]
fn an_adapter_is_saved_with_the_alpha_that_scaled_it() {
    let workspace = tiny::workspace();
    let train = |out: &str, more: &str| {
        backfuse(workspace.path(), &format!("finetune {TINY} --dtype f32 --steps 1 --out {out}{more}"))
            .unwrap();
        let read = |file| {
            serde_json::from_slice::<Value>(&fs::read(workspace.path().join(out).join(file)).unwrap())
                .unwrap()
        };
        [&read("adapter_config.json")["lora_alpha"], &read("log.jsonl")["grad_norm"]]
            .map(|value| value.as_f64().unwrap())
    };
    let ([usual, norm], [given, halved]) = (train("usual", ""), train("given", " --lora-alpha 8"));
    assert_eq!([usual, given, 2.0 * halved], [16.0, 8.0, norm]);
}

#[test]
fn a_tied_table_loads_under_either_name_or_both() {
    let workspace = tiny::workspace();
    let (expected, path) = (eval(workspace.path(), TINY), workspace.path().join("model/model.safetensors"));
    let file = safetensors::File::open(&path).unwrap();
    let read = |name: String| (name.clone(), file.read(&name, Device::Cpu).unwrap());
    let mut tensors = BTreeMap::from_iter(file.names().into_iter().map(read));
    tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    for left_out in ["", "model.embed_tokens.weight"] {
        tensors.remove(left_out);
        safetensors::save(&path, &tensors, &[]).unwrap();
        assert_eq!(eval(workspace.path(), TINY), expected);
    }
}
