//! The decoder: embedding, blocks and head.

use anyhow::{Result, ensure};
use backfuse::{
    Chunking, Device, EmbeddingOptions, Head, RopeTables, Scalar, Tensor, Var, XentOptions, add_rms_norm,
    checkpoint, embedding_with, linear_cross_entropy, no_grad, recompute_cheap,
};

use super::{
    Config, Inputs, Loader, Lora, Weights,
    block::{BlockWeights, Past},
    inputs::Places,
    layers::{EMBEDDING, HEAD},
};
use crate::data::Batch;

/// For the loss, where time counts for more than memory. With its logits in one chunk, a trained head's gradient needs
/// no sum of its own.
const ROOMY_SCRATCH: usize = 5 << 30;

/// A Llama, Qwen2, Qwen3 or Qwen3-MoE language model.
pub struct Model {
    /// Its sizes.
    pub config: Config,
    /// Under transformers' names, but with q, k and v in one layer, and gate and up in another.
    pub weights: Weights,
    /// An adapter on its linear layers.
    pub lora: Option<Lora>,
}

/// What backward computes again, so that forward need not keep it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Recompute {
    /// Only the gated activation, which costs next to nothing
    #[default]
    None,
    /// Norms and RoPE too
    Cheap,
    /// Each layer from its input: activation checkpointing
    Layers,
}

/// The keys and values of the tokens that a model has read.
#[derive(Default)]
pub struct Cache {
    tokens: usize,
    blocks: Vec<Past>,
}

impl Model {
    /// The mean cross entropy of the batch's targets, in f32.
    pub fn loss(&self, batch: &Batch) -> Result<Var> {
        self.loss_of(&Loader::default().load(self, batch)?, None, Recompute::None)
    }

    /// The sum of the targets' cross entropies over `divisor`, which by default is their number.
    pub(crate) fn loss_of(
        &self,
        inputs: &Inputs,
        divisor: Option<Scalar>,
        recompute: Recompute,
    ) -> Result<Var> {
        let hidden = self.hidden(&inputs.ids, |block, _, [x, residual]| match recompute {
            Recompute::None => block.forward([x, residual], &inputs.places, None),
            Recompute::Cheap => recompute_cheap(|| block.forward([x, residual], &inputs.places, None)),
            Recompute::Layers => {
                let places = inputs.places.clone();
                checkpoint([x, residual], move |state| block.forward(state, &places, None))
            }
        })?;
        let weight = self.head()?;
        let is_roomy = recompute == Recompute::None
            && weight.requires_grad()
            && weight.device() != Device::Cpu
            && hidden.requires_grad();
        let chunking = Chunking {
            most_kept: inputs.most_kept,
            scratch_bytes: is_roomy.then_some(ROOMY_SCRATCH),
            ..Chunking::default()
        };
        let head = Head { weight, bias: None, chunking };
        Ok(linear_cross_entropy(
            &hidden,
            head,
            &inputs.targets,
            XentOptions { divisor, ..Default::default() },
        )?)
    }

    /// The likeliest token after those in `cache` and `new_tokens`, which are added to it.
    pub fn next_token(&self, cache: &mut Cache, new_tokens: &[i32]) -> Result<i32> {
        let (head, count) = (self.head()?, new_tokens.len());
        ensure!(count > 0, "there is no token to continue from");
        let places = Places { tables: self.tables(cache.tokens..cache.tokens + count)?, sequences: None };
        cache.blocks.resize(self.config.blocks.len(), None);
        let logits = no_grad(|| {
            let ids = Tensor::from_slice(new_tokens, &[1, count], head.device())?;
            let hidden = self.hidden(&ids, |block, number, state| {
                block.forward(state, &places, Some(&mut cache.blocks[number]))
            })?;
            anyhow::Ok(hidden.narrow(1, count - 1, 1)?.linear(head)?.value().to_f32_vec()?)
        })?;
        cache.tokens += count;
        ensure!(logits.iter().all(|logit| logit.is_finite()), "a logit is not finite in {}", head.dtype());
        Ok((0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as i32)
    }

    /// RoPE's tables for these positions.
    pub(super) fn tables(&self, positions: std::ops::Range<usize>) -> Result<RopeTables> {
        Ok(RopeTables::at(positions.clone(), &[positions.len()], &self.config.rope, self.head()?.device())?)
    }

    fn head(&self) -> Result<&Var> {
        self.weights.get(if self.config.tied { EMBEDDING } else { HEAD })
    }

    /// What the head reads, `[batch, tokens, width]`. `run` is given each block, its number and its inputs.
    fn hidden(
        &self,
        ids: &Tensor,
        mut run: impl FnMut(BlockWeights, usize, [&Var; 2]) -> backfuse::Result<[Var; 2]>,
    ) -> Result<Var> {
        let options = EmbeddingOptions { padding_index: self.config.padding };
        let mut x = embedding_with(self.weights.get(EMBEDDING)?, ids, options)?;
        let mut residual = Var::full(x.shape(), 0.0, x.dtype(), x.device())?;
        for number in 0..self.config.blocks.len() {
            [x, residual] = run(BlockWeights::of(self, number)?, number, [&x, &residual])?;
        }
        Ok(add_rms_norm(&x, &residual, self.weights.get("model.norm.weight")?, self.config.norm())?.0)
    }
}
