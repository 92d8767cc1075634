//! Low-rank adapters.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use backfuse::{DType, Device, Linear, LowRank, Var, concat, no_grad};

use super::{Config, Model, Weights, layers::Layer};

/// For each part of each adapted layer, `y += scale * x Aᵀ Bᵀ`.
pub struct Lora {
    /// `<layer>.lora_a` and `<layer>.lora_b`: the parts' A stacked, and their B. Experts have one part.
    pub weights: Weights,
    pub(super) layers: BTreeMap<String, Adapted>,
    /// What an adapter's file states for all layers.
    pub(super) usual: Size,
    /// Whether the scale divides by the rank's root, rather than by the rank.
    pub(super) rank_stabilised: bool,
    /// It acts only in training.
    pub(super) dropout: f64,
}

/// An adapter's output is scaled by its alpha over its rank.
#[derive(Clone, Copy, PartialEq)]
pub struct Size {
    /// The rows of each A.
    pub rank: usize,
    /// peft's `lora_alpha`.
    pub alpha: f64,
}

pub(super) struct Adapted {
    pub layer: Layer,
    pub size: Size,
    /// The numbers of the parts that are left out. Their A and B are zero, so neither ever gets a gradient.
    pub absent: Vec<usize>,
}

/// The names of a layer's A and B.
pub(super) fn names(layer: &str) -> [String; 2] {
    ["a", "b"].map(|matrix| format!("{layer}.lora_{matrix}"))
}

impl Adapted {
    /// The outputs of each part.
    fn parts(&self) -> Vec<usize> {
        match self.layer.experts {
            Some(_) => vec![self.layer.outputs()],
            None => self.layer.parts.iter().map(|&(_, outputs)| outputs).collect(),
        }
    }

    /// The shapes of A and B.
    pub fn shapes(&self) -> [Vec<usize>; 2] {
        let (layer, rank) = (&self.layer, self.size.rank);
        [layer.shape(self.parts().len() * rank, layer.inputs), layer.shape(layer.outputs(), rank)]
    }
}

impl Lora {
    /// An adapter on every linear layer of the blocks but the routers. It changes nothing yet: B is zero, and A has
    /// the variance that peft gives it.
    pub fn new(
        config: &Config,
        size @ Size { rank, .. }: Size,
        seed: u64,
        dtype: DType,
        device: Device,
    ) -> Result<Lora> {
        ensure!(
            (1..=config.width).contains(&rank),
            "the rank is {rank}, expected 1 to the model's width of {}",
            config.width
        );
        let (mut weights, mut layers) = (Weights::default(), BTreeMap::new());
        for (number, layer) in (0..).zip(config.layers().filter(|layer| !layer.is_router())) {
            let (name, std) = (layer.name(), (3.0 * layer.inputs as f32).sqrt().recip());
            let adapted = Adapted { layer, size, absent: Vec::new() };
            let [a, b] = adapted.shapes();
            let a = Var::randn(&a, std, seed.rotate_left(32) ^ number, dtype, device)?;
            weights.0.extend(names(&name).into_iter().zip([a, Var::full(&b, 0.0, dtype, device)?]));
            layers.insert(name, adapted);
        }
        Ok(Lora { weights, layers, usual: size, rank_stabilised: false, dropout: 0.0 })
    }

    /// Fails for an adapter that can only be evaluated.
    pub fn require_trainable(&self) -> Result<()> {
        let dropout = self.dropout;
        ensure!(
            dropout == 0.0,
            "the adapter's `lora_dropout` is {dropout}, and only 0 is implemented for training"
        );
        Ok(())
    }

    fn low_rank(&self, layer: &str) -> Result<Option<LowRank>> {
        let Some(adapted) = self.layers.get(layer) else { return Ok(None) };
        let [a, b] = names(layer).map(|name| self.weights.get(&name).cloned());
        let (a, b, rank) = (a?, b?, adapted.size.rank as f64);
        let scale = adapted.size.alpha / if self.rank_stabilised { rank.sqrt() } else { rank };
        Ok(Some(LowRank { a, b, scale: scale as f32, parts: adapted.parts() }))
    }
}

impl Model {
    /// The layer of this name, such as `model.layers.0.self_attn.qkv_proj`, with its adapter. A loaded adapter may
    /// cover a router too.
    pub(super) fn linear(&self, layer: &str) -> Result<Linear> {
        Ok(Linear {
            weight: self.weights.get(&format!("{layer}.weight"))?.clone(),
            bias: self.weights.0.get(&format!("{layer}.bias")).cloned(),
            adapter: self.lora.as_ref().map_or(Ok(None), |lora| lora.low_rank(layer))?,
        })
    }

    /// The model with its adapter added into its weights, in f32 and one layer at a time.
    pub fn merge(mut self) -> Result<Model> {
        let Some(lora) = self.lora.take() else { return Ok(self) };
        for layer in lora.layers.keys() {
            let name = format!("{layer}.weight");
            if let Some(adapter) = lora.low_rank(layer)? {
                let merged = no_grad(|| merged(self.weights.get(&name)?, &adapter))?;
                self.weights.0.insert(name, merged);
            }
        }
        Ok(self)
    }
}

fn merged(weight: &Var, LowRank { a, b, scale, parts }: &LowRank) -> Result<Var> {
    let (a, b) = (a.cast(DType::F32)?, b.cast(DType::F32)?.scale(*scale)?);
    let rows = weight.shape().len() - 2;
    let (rank, mut first, mut sums) = (b.shape()[rows + 1], 0, Vec::new());
    for (part, &outputs) in parts.iter().enumerate() {
        let change = b.narrow(rows, first, outputs)?.matmul(&a.narrow(rows, part * rank, rank)?)?;
        sums.push(weight.narrow(rows, first, outputs)?.cast(DType::F32)?.add(&change)?.cast(weight.dtype())?);
        first += outputs;
    }
    Ok(concat(&Vec::from_iter(&sums), rows)?)
}
