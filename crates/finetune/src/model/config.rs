//! A model's `config.json`.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

/// The sizes of a Llama-style decoder.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub longest_sequence: usize,
    pub eps: f32,
    pub rope_theta: f64,
    /// Whether the output head is the embedding table.
    pub tied: bool,
}

#[derive(Deserialize)]
struct Fields {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: Option<u32>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
}

impl Config {
    /// Reads transformers' form, with its defaults. A setting that changes the model and is not implemented
    /// is refused by name.
    pub fn parse(json: &Value) -> Result<Config> {
        ensure!(
            json["model_type"] == "llama",
            "`model_type` is {}, and only \"llama\" is implemented",
            json["model_type"]
        );
        require_defaults(
            json,
            &[
                ("hidden_act", json!("silu")),
                ("attention_bias", json!(false)),
                ("mlp_bias", json!(false)),
                ("attention_dropout", json!(0.0)),
                ("partial_rotary_factor", json!(1.0)),
                ("rope_interleaved", json!(false)),
                ("rope_scaling/type", json!("default")),
                ("rope_scaling/rope_type", json!("default")),
                ("rope_parameters/rope_type", json!("default")),
                ("rope_parameters/partial_rotary_factor", json!(1.0)),
                ("quantization_config", Value::Null),
            ],
        )?;
        let fields = Fields::deserialize(json)?;
        let (width, heads) = (fields.hidden_size, fields.num_attention_heads);
        let key_heads = fields.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(key_heads),
            "{heads} attention heads cannot share {key_heads} key-value heads"
        );
        let theta = [&json["rope_parameters"]["rope_theta"], &json["rope_theta"]]
            .into_iter()
            .find(|theta| !theta.is_null());
        Ok(Config {
            vocabulary: fields.vocab_size as usize,
            width: width as usize,
            mlp_width: fields.intermediate_size as usize,
            layers: fields.num_hidden_layers as usize,
            heads: heads as usize,
            key_heads: key_heads as usize,
            head_size: fields.head_dim.unwrap_or(width / heads) as usize,
            longest_sequence: fields.max_position_embeddings.unwrap_or(2048) as usize,
            eps: fields.rms_norm_eps.unwrap_or(1e-6),
            rope_theta: theta.map_or(Ok(10_000.0), f64::deserialize)?,
            tied: fields.tie_word_embeddings.unwrap_or(false),
        })
    }

    /// The name and `[outputs, inputs]` of each linear layer in the decoder's blocks.
    pub fn linear_layers(&self) -> impl Iterator<Item = (String, [usize; 2])> {
        let (width, queries, keys) =
            (self.width, self.heads * self.head_size, self.key_heads * self.head_size);
        let block = [
            ("self_attn.q_proj", [queries, width]),
            ("self_attn.k_proj", [keys, width]),
            ("self_attn.v_proj", [keys, width]),
            ("self_attn.o_proj", [width, queries]),
            ("mlp.gate_proj", [self.mlp_width, width]),
            ("mlp.up_proj", [self.mlp_width, width]),
            ("mlp.down_proj", [width, self.mlp_width]),
        ];
        (0..self.layers)
            .flat_map(move |layer| block.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)))
    }

    /// The name and shape of every weight.
    pub fn weights(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let tables = ["model.embed_tokens", "lm_head"].into_iter().take(if self.tied { 1 } else { 2 });
        let norms = (0..self.layers).flat_map(|layer| {
            ["input", "post_attention"].map(|place| format!("model.layers.{layer}.{place}_layernorm"))
        });
        (tables.map(|name| (name.to_owned(), vec![self.vocabulary, self.width])))
            .chain(self.linear_layers().map(|(name, shape)| (name, shape.into())))
            .chain(norms.chain(["model.norm".into()]).map(|name| (name, vec![self.width])))
            .map(|(name, shape)| (name + ".weight", shape))
    }
}

/// Fails unless each setting, named by its path, is absent or has the given value.
pub(crate) fn require_defaults(json: &Value, settings: &[(&str, Value)]) -> Result<()> {
    for (path, implemented) in settings {
        let given = json.pointer(&format!("/{path}")).unwrap_or(&Value::Null);
        let same_number = given.is_number() && given.as_f64() == implemented.as_f64();
        ensure!(
            given.is_null() || given == implemented || same_number,
            "`{path}` is {given}, and only {implemented} is implemented"
        );
    }
    Ok(())
}
