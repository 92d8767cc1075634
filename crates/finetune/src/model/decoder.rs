//! The decoder.

use anyhow::Result;
use backfuse::{
    Causal, Chunking, Head, NormOptions, RopeTables, SdpaOptions, Tensor, Var, XentOptions, embedding,
    linear_cross_entropy, rms_norm, rope, sdpa, swiglu,
};

use super::{Config, Lora, Weights};
use crate::data::Batch;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// A Llama-style language model.
pub struct Model {
    /// Its sizes.
    pub config: Config,
    /// Under transformers' names.
    pub weights: Weights,
    /// An adapter on its linear layers.
    pub lora: Option<Lora>,
}

impl Model {
    /// The mean cross entropy of the batch's targets, in f32.
    pub fn loss(&self, batch: &Batch) -> Result<Var> {
        let table = self.weights.get(EMBEDDING)?;
        let upload = |ids| Tensor::from_slice(ids, &batch.shape, table.device());
        let tables = RopeTables::new(
            0..batch.shape[1],
            self.config.head_size,
            self.config.rope_theta,
            table.device(),
        )?;
        let mut x = embedding(table, &upload(&batch.inputs)?)?;
        for layer in (0..self.config.layers).map(|layer| format!("model.layers.{layer}")) {
            x = x.add(&self.attention(
                &self.norm(&x, &format!("{layer}.input_layernorm"))?,
                &layer,
                &tables,
            )?)?;
            x = x.add(&self.mlp(&self.norm(&x, &format!("{layer}.post_attention_layernorm"))?, &layer)?)?;
        }
        let head = if self.config.tied { table } else { self.weights.get(HEAD)? };
        let chunking = Chunking { most_kept: Some(batch.tokens()), ..Chunking::default() };
        let (hidden, head) = (self.norm(&x, "model.norm")?, Head { weight: head, bias: None, chunking });
        Ok(linear_cross_entropy(&hidden, head, &upload(&batch.targets)?, XentOptions::default())?)
    }

    fn attention(&self, x: &Var, layer: &str, tables: &RopeTables) -> Result<Var> {
        let (batch, tokens, Config { heads, key_heads, head_size, .. }) =
            (x.shape()[0], x.shape()[1], &self.config);
        let project = |name: &str, heads: usize| -> Result<Var> {
            Ok(self
                .linear(x, &format!("{layer}.self_attn.{name}"))?
                .reshape(&[batch, tokens, heads, *head_size])?
                .transpose(1, 2)?)
        };
        let (q, k) = rope(&project("q_proj", *heads)?, &project("k_proj", *key_heads)?, tables)?;
        let mixed = sdpa(
            &q,
            &k,
            &project("v_proj", *key_heads)?,
            SdpaOptions { causal: Causal::TopLeft, ..Default::default() },
        )?;
        self.linear(
            &mixed.transpose(1, 2)?.reshape(&[batch, tokens, heads * head_size])?,
            &format!("{layer}.self_attn.o_proj"),
        )
    }

    fn mlp(&self, x: &Var, layer: &str) -> Result<Var> {
        let linear = |x, name| self.linear(x, &format!("{layer}.mlp.{name}"));
        linear(&swiglu(&linear(x, "gate_proj")?, &linear(x, "up_proj")?)?, "down_proj")
    }

    fn norm(&self, x: &Var, name: &str) -> Result<Var> {
        Ok(rms_norm(
            x,
            self.weights.get(&format!("{name}.weight"))?,
            NormOptions { eps: self.config.eps, ..Default::default() },
        )?)
    }

    fn linear(&self, x: &Var, name: &str) -> Result<Var> {
        let y = x.linear(self.weights.get(&format!("{name}.weight"))?)?;
        self.lora.as_ref().map_or(Ok(y.clone()), |lora| lora.adapt(name, x, y))
    }
}
