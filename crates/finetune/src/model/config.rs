//! A model's `config.json`.

use anyhow::{Context, Result, bail, ensure};
use backfuse::{RopeFrequencies, RopeScaling, RouteOptions, Window, Yarn};
use serde_json::{Value, json};

use super::settings::Settings;

/// No product of two sizes overflows.
const LARGEST_SIZE: usize = 1 << 30;
const MOST_LAYERS: usize = 4096;
/// The limits of attention and of routing.
const LARGEST_HEAD: usize = 256;
const MOST_EXPERTS: usize = 2048;
const MOST_CHOSEN: usize = 32;

/// What tells one decoder from another.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub blocks: Vec<Block>,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub longest_sequence: usize,
    pub eps: f32,
    pub rope: RopeFrequencies,
    /// Whether the output head is the embedding table.
    pub tied: bool,
    /// The token whose embedding gets no gradient from being looked up.
    pub padding: Option<usize>,
    /// Whether each head of q and k has an RMSNorm.
    pub head_norms: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
}

/// What may differ between a model's blocks.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The keys that a query sees, if not all.
    pub window: Option<Window>,
    /// What stands in for the MLP.
    pub experts: Option<Experts>,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// Each one's inner width.
    pub width: usize,
    /// How a token chooses among them.
    pub route: RouteOptions,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

impl Family {
    fn of(model_type: &Value) -> Result<Family> {
        Ok(match model_type.as_str() {
            Some("llama") => Family::Llama,
            Some("qwen2") => Family::Qwen2,
            Some("qwen3") => Family::Qwen3,
            Some("qwen3_moe") => Family::Qwen3Moe,
            _ => bail!(
                "`model_type` is {model_type}, and only llama, qwen2, qwen3 and qwen3_moe are implemented"
            ),
        })
    }

    /// transformers' values for absent settings: the family's own, and then the common ones.
    fn defaults(self) -> [Value; 2] {
        let own = match self {
            Family::Llama => json!({
                "vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": null,
                "max_position_embeddings": 2048, "sliding_window": null,
            }),
            Family::Qwen2 => json!({}),
            Family::Qwen3 => json!({"head_dim": 128}),
            Family::Qwen3Moe => json!({
                "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
                "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
                "decoder_sparse_step": 1, "norm_topk_prob": false,
            }),
        };
        let common = json!({
            "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-6, "rope_theta": 10000, "tie_word_embeddings": false, "attention_bias": false,
            "mlp_bias": false, "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        });
        [own, common]
    }
}

impl Config {
    /// Reads transformers' form, with its defaults. A setting that changes the model and is not implemented
    /// is refused by name.
    pub fn parse(json: &Value) -> Result<Config> {
        let family = Family::of(&json["model_type"])?;
        let settings = Settings::new(json, &family.defaults())?;
        for (name, implemented) in [
            ("hidden_act", json!("silu")),
            ("is_causal", json!(true)),
            ("attention_dropout", json!(0)),
            ("partial_rotary_factor", json!(1)),
            ("rope_interleaved", json!(false)),
            // It adds a load-balancing term to the loss.
            ("output_router_logits", json!(false)),
            ("per_layer_config", json!({})),
            ("quantization_config", Value::Null),
        ] {
            settings.require(name, &[implemented])?;
        }
        let size = |name| settings.size(name, LARGEST_SIZE);
        let size_or = |name, default| if settings.has(name) { size(name) } else { Ok(default) };
        let (vocabulary, width, heads) =
            (size("vocab_size")?, size("hidden_size")?, size("num_attention_heads")?);
        let (key_heads, head_size) =
            (size_or("num_key_value_heads", heads)?, size_or("head_dim", width / heads)?);
        ensure!(
            heads.is_multiple_of(key_heads),
            "`num_key_value_heads` is {key_heads}, which {heads} attention heads cannot share"
        );
        ensure!(
            (2..=LARGEST_HEAD).contains(&head_size) && head_size.is_multiple_of(2),
            "`head_dim` is {head_size}, expected an even number from 2 to {LARGEST_HEAD}"
        );
        let eps: f32 = settings.get("rms_norm_eps")?;
        ensure!(
            eps.is_finite() && eps >= 0.0,
            "`rms_norm_eps` is {eps}, expected a finite number of at least 0"
        );
        // As in PyTorch, a negative id counts from the end.
        let (padding, ids) = (settings.get::<Option<i64>>("pad_token_id")?, vocabulary as i64);
        if let Some(id) = padding {
            ensure!((-ids..ids).contains(&id), "`pad_token_id` is {id}, but `vocab_size` is {ids}");
        }
        let layers = settings.size("num_hidden_layers", MOST_LAYERS)?;
        let blocks = windows(&settings, family, layers)?.into_iter().zip(experts(&settings, family, layers)?);
        let attention_bias = family != Family::Qwen2 && settings.get("attention_bias")?;
        Ok(Config {
            vocabulary,
            width,
            mlp_width: size("intermediate_size")?,
            blocks: blocks.map(|(window, experts)| Block { window, experts }).collect(),
            heads,
            key_heads,
            head_size,
            longest_sequence: size("max_position_embeddings")?,
            eps,
            rope: rope(&settings, head_size)?,
            tied: settings.get("tie_word_embeddings")?,
            padding: padding.map(|id| id.rem_euclid(ids) as usize),
            head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: family == Family::Llama && settings.get("mlp_bias")?,
        })
    }
}

/// Each block's sliding window.
fn windows(settings: &Settings, family: Family, layers: usize) -> Result<Vec<Option<Window>>> {
    if family == Family::Llama {
        settings.require("sliding_window", &[Value::Null])?;
    }
    let window = (settings.get("use_sliding_window")? && settings.has("sliding_window"))
        .then(|| settings.size("sliding_window", LARGEST_SIZE))
        .transpose()?
        .map(|keys| Window { before: keys - 1, after: 0 });
    // Qwen3-MoE's blocks all slide, or none does.
    let uniform = family == Family::Qwen3Moe;
    let Some(types) = settings.get::<Option<Vec<String>>>("layer_types")? else {
        let first = if uniform || window.is_none() { 0 } else { settings.get("max_window_layers")? };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    ensure!(types.len() == layers, "`layer_types` has {} entries for {layers} layers", types.len());
    let of_type = |name: &String| match name.as_str() {
        "full_attention" if !uniform || window.is_none() => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => bail!(
            "`layer_types` has \"{name}\", which is not implemented or contradicts `use_sliding_window`"
        ),
    };
    types.iter().map(of_type).collect()
}

/// Each block's experts.
fn experts(settings: &Settings, family: Family, layers: usize) -> Result<Vec<Option<Experts>>> {
    let name = if settings.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
    if family != Family::Qwen3Moe || settings.get::<usize>(name)? == 0 {
        return Ok(vec![None; layers]);
    }
    let count = settings.size(name, MOST_EXPERTS)?;
    let top_k = settings.size("num_experts_per_tok", count.min(MOST_CHOSEN))?;
    let route = RouteOptions { top_k, renormalise: settings.get("norm_topk_prob")? };
    let experts = Experts { count, width: settings.size("moe_intermediate_size", LARGEST_SIZE)?, route };
    let dense = settings.get::<Option<Vec<usize>>>("mlp_only_layers")?.unwrap_or_default();
    let step = settings.size("decoder_sparse_step", LARGEST_SIZE)?;
    Ok((0..layers)
        .map(|layer| (!dense.contains(&layer) && (layer + 1) % step == 0).then_some(experts))
        .collect())
}

fn rope(settings: &Settings, head_size: usize) -> Result<RopeFrequencies> {
    // transformers 5 renamed `rope_scaling`, and moved `rope_theta` into it.
    let name = if settings.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" };
    let given = settings.get::<Option<Value>>(name)?.unwrap_or(json!({}));
    settings
        .require("rope_parameters", std::slice::from_ref(&given))
        .context("`rope_scaling` contradicts it")?;
    let frequencies = || {
        let defaults = json!({
            "rope_type": given.get("type").unwrap_or(&json!("default")),
            "rope_theta": settings.get::<Value>("rope_theta")?,
            CONTEXT: settings.get::<Value>("max_position_embeddings")?,
        });
        let rope = Settings::new(&given, &[defaults])?;
        let context = if settings.has(CONTEXT) { settings } else { &rope }.size(CONTEXT, LARGEST_SIZE)?;
        anyhow::Ok(RopeFrequencies::new(head_size, rope.get("rope_theta")?, scaling(&rope, context)?)?)
    };
    frequencies().with_context(|| format!("in `{name}`"))
}

/// The length that a model had before it was stretched.
const CONTEXT: &str = "original_max_position_embeddings";

fn scaling(rope: &Settings, context: usize) -> Result<RopeScaling> {
    let (scaling, read): (_, &[_]) = match rope.get::<String>("rope_type")?.as_str() {
        "default" => (RopeScaling::None, &[]),
        "linear" => (RopeScaling::Linear { factor: rope.get("factor")? }, &["factor"]),
        "llama3" => (
            RopeScaling::Llama3 {
                factor: rope.get("factor")?,
                low_freq_factor: rope.get("low_freq_factor")?,
                high_freq_factor: rope.get("high_freq_factor")?,
                original_max_position_embeddings: context,
            },
            &["factor", "low_freq_factor", "high_freq_factor"],
        ),
        "yarn" => {
            let usual = Yarn::new(rope.get("factor")?, context);
            let or = |name, usual| rope.get::<Option<f64>>(name).map(|given| given.unwrap_or(usual));
            let yarn = Yarn {
                beta_fast: or("beta_fast", usual.beta_fast)?,
                beta_slow: or("beta_slow", usual.beta_slow)?,
                attention_factor: or("attention_factor", usual.attention_factor)?,
                truncate: rope.get::<Option<bool>>("truncate")?.unwrap_or(usual.truncate),
                ..usual
            };
            (RopeScaling::Yarn(yarn), &["factor", "beta_fast", "beta_slow", "attention_factor", "truncate"])
        }
        other => {
            bail!("`rope_type` is \"{other}\", and only default, linear, llama3 and yarn are implemented")
        }
    };
    rope.require("partial_rotary_factor", &[json!(1)])?;
    rope.refuse_others(
        &[&["rope_type", "type", "rope_theta", "partial_rotary_factor", CONTEXT], read].concat(),
    )?;
    Ok(scaling)
}
