//! The decoder.

use anyhow::{Result, ensure};
use backfuse::{
    Causal, Chunking, Dispatch, EmbeddingOptions, Groups, Head, Masking, NormOptions, RopeTables,
    SdpaOptions, Sequences, Tensor, Var, Window, XentOptions, concat, embedding_with, grouped_matmul,
    linear_cross_entropy, no_grad, permute_tokens, rms_norm, rms_norm_rope, rope, route, sdpa_with,
    swiglu_packed, unpermute_tokens,
};

use super::{
    Config, Experts, Lora, Weights,
    layers::{EMBEDDING, HEAD},
    lora::{Linear, LowRank},
};
use crate::data::Batch;

/// A Llama, Qwen2, Qwen3 or Qwen3-MoE language model.
pub struct Model {
    /// Its sizes.
    pub config: Config,
    /// Under transformers' names, but with q, k and v in one layer, and gate and up in another.
    pub weights: Weights,
    /// An adapter on its linear layers.
    pub lora: Option<Lora>,
}

/// The keys and values of the tokens that a model has read.
#[derive(Default)]
pub struct Cache {
    tokens: usize,
    blocks: Vec<Option<[Var; 2]>>,
}

/// Where a pass's tokens stand.
struct Places {
    tables: RopeTables,
    sequences: Option<Sequences>,
}

impl Model {
    /// The mean cross entropy of the batch's targets, in f32.
    pub fn loss(&self, batch: &Batch) -> Result<Var> {
        let device = self.head()?.device();
        let shape = if batch.lengths.is_some() { [1, batch.inputs.len()] } else { batch.shape };
        let (mut positions, mut offsets) = (Vec::new(), vec![0]);
        for &length in batch.lengths.as_deref().unwrap_or(&shape[1..]) {
            positions.extend(0..length);
            offsets.push(positions.len());
        }
        positions.resize(shape[1], 0);
        let places = Places {
            tables: RopeTables::at(positions.into_iter(), &shape[1..], &self.config.rope, device)?,
            sequences: batch.lengths.is_some().then(|| Sequences::new(&offsets, device)).transpose()?,
        };
        let upload = |ids| Tensor::from_slice(ids, &shape, device);
        let hidden = self.hidden(&upload(&batch.inputs)?, &places, None)?;
        let chunking = Chunking { most_kept: Some(batch.tokens()), ..Chunking::default() };
        let head = Head { weight: self.head()?, bias: None, chunking };
        Ok(linear_cross_entropy(&hidden, head, &upload(&batch.targets)?, XentOptions::default())?)
    }

    /// The likeliest token after those in `cache` and `new_tokens`, which are added to it.
    pub fn next_token(&self, cache: &mut Cache, new_tokens: &[i32]) -> Result<i32> {
        let (head, count) = (self.head()?, new_tokens.len());
        ensure!(count > 0, "there is no token to continue from");
        let positions = cache.tokens..cache.tokens + count;
        let places = Places {
            tables: RopeTables::at(positions, &[count], &self.config.rope, head.device())?,
            sequences: None,
        };
        cache.blocks.resize(self.config.blocks.len(), None);
        let logits = no_grad(|| {
            let ids = Tensor::from_slice(new_tokens, &[1, count], head.device())?;
            let last = self.hidden(&ids, &places, Some(cache))?.narrow(1, count - 1, 1)?;
            anyhow::Ok(last.linear(head)?.value().to_f32_vec()?)
        })?;
        cache.tokens += count;
        ensure!(logits.iter().all(|logit| logit.is_finite()), "a logit is not finite in {}", head.dtype());
        Ok((0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as i32)
    }

    fn head(&self) -> Result<&Var> {
        self.weights.get(if self.config.tied { EMBEDDING } else { HEAD })
    }

    /// What the head reads, `[batch, tokens, width]`.
    fn hidden(&self, ids: &Tensor, places: &Places, mut cache: Option<&mut Cache>) -> Result<Var> {
        let options = EmbeddingOptions { padding_index: self.config.padding };
        let mut x = embedding_with(self.weights.get(EMBEDDING)?, ids, options)?;
        for (number, block) in self.config.blocks.iter().enumerate() {
            let name = |part| format!("model.layers.{number}.{part}");
            let (normed, past) = (
                self.norm(&x, &name("input_layernorm"))?,
                cache.as_mut().map(|cache| &mut cache.blocks[number]),
            );
            x = x.add(&self.attention(&normed, &name("self_attn"), block.window, places, past)?)?;
            let normed = self.norm(&x, &name("post_attention_layernorm"))?;
            x = x.add(&match block.experts {
                Some(experts) => self.experts(&normed, &name("mlp"), experts)?,
                None => self.mlp(&normed, &name("mlp"), None)?,
            })?;
        }
        self.norm(&x, "model.norm")
    }

    fn attention(
        &self,
        x: &Var,
        name: &str,
        window: Option<Window>,
        places: &Places,
        past: Option<&mut Option<[Var; 2]>>,
    ) -> Result<Var> {
        let (batch, tokens, Config { heads, key_heads, head_size, .. }) =
            (x.shape()[0], x.shape()[1], &self.config);
        let qkv = self.project(x, &format!("{name}.qkv_proj"), None)?;
        let qkv = qkv.reshape(&[batch, tokens, heads + 2 * key_heads, *head_size])?.transpose(1, 2)?;
        let (q, k) = (qkv.narrow(1, 0, *heads)?, qkv.narrow(1, *heads, *key_heads)?);
        let mut v = qkv.narrow(1, heads + key_heads, *key_heads)?;
        let (q, mut k) = if self.config.head_norms {
            let [q_norm, k_norm] =
                ["q", "k"].map(|head| self.weights.get(&format!("{name}.{head}_norm.weight")));
            rms_norm_rope(
                [&q, &k],
                [q_norm?, k_norm?],
                self.norm_options(),
                &places.tables,
                Default::default(),
            )?
        } else {
            rope(&q, &k, &places.tables)?
        };
        if let Some(past) = past {
            if let Some([keys, values]) = past {
                (k, v) = (concat(&[keys, &k], 2)?, concat(&[values, &v], 2)?);
            }
            *past = Some([k.clone(), v.clone()]);
        }
        let masking = Masking { sequences: places.sequences.as_ref(), ..Default::default() };
        let options = SdpaOptions { causal: Causal::BottomRight, window, ..Default::default() };
        let mixed = sdpa_with(&q, &k, &v, masking, options)?.transpose(1, 2)?;
        self.project(&mixed.reshape(&[batch, tokens, heads * head_size])?, &format!("{name}.o_proj"), None)
    }

    fn experts(&self, x: &Var, name: &str, experts: Experts) -> Result<Var> {
        let (weights, chosen) = route(&self.project(x, &format!("{name}.gate"), None)?, experts.route)?;
        let dispatch = Dispatch::new(&chosen, experts.count)?;
        let groups = Some(Groups::Offsets(&dispatch.offsets));
        let rows = self.mlp(&permute_tokens(x, &dispatch)?, &format!("{name}.experts"), groups)?;
        Ok(unpermute_tokens(&rows, &weights, &dispatch)?)
    }

    fn mlp(&self, x: &Var, name: &str, groups: Option<Groups<'_>>) -> Result<Var> {
        let gate_up = self.project(x, &format!("{name}.gate_up_proj"), groups)?;
        self.project(&swiglu_packed(&gate_up)?, &format!("{name}.down_proj"), groups)
    }

    fn norm(&self, x: &Var, name: &str) -> Result<Var> {
        Ok(rms_norm(x, self.weights.get(&format!("{name}.weight"))?, self.norm_options())?)
    }

    fn norm_options(&self) -> NormOptions {
        NormOptions { eps: self.config.eps, ..Default::default() }
    }

    fn project(&self, x: &Var, layer: &str, groups: Option<Groups<'_>>) -> Result<Var> {
        let Linear { weight, bias, adapter } = self.linear(layer)?;
        let product = |x: &Var, weight: &Var| match groups {
            Some(groups) => grouped_matmul(x, &weight.transpose(1, 2)?, groups),
            None => x.linear(weight),
        };
        let y = bias.iter().try_fold(product(x, &weight)?, |y, bias| y.add(bias))?;
        let Some(LowRank { a, b, scale, parts }) = adapter else { return Ok(y) };
        let (low, last, rows) = (product(x, &a)?.scale(scale)?, x.shape().len() - 1, b.shape().len() - 2);
        let (rank, mut first, mut changes) = (b.shape()[rows + 1], 0, Vec::new());
        for (part, outputs) in parts.into_iter().enumerate() {
            changes.push(product(&low.narrow(last, part * rank, rank)?, &b.narrow(rows, first, outputs)?)?);
            first += outputs;
        }
        Ok(y.add(&concat(&Vec::from_iter(&changes), last)?)?)
    }
}
