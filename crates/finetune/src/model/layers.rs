//! The weights that a configuration implies: fused in memory, and apart in transformers' files.

use std::ops::Range;

use super::{
    Config,
    stored::{Piece, Stored},
};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

/// A linear layer of a block. Those of transformers that share an input are one here, with their rows stacked.
#[derive(Clone)]
pub struct Layer {
    /// Such as `model.layers.0.self_attn`.
    pub parent: String,
    /// Such as `qkv_proj`.
    pub leaf: &'static str,
    /// The name and the outputs of each of transformers' layers.
    pub parts: Vec<(&'static str, usize)>,
    pub inputs: usize,
    pub bias: bool,
    /// The length of the first axis, if there is a matrix for each expert.
    pub experts: Option<usize>,
}

impl Layer {
    pub fn name(&self) -> String {
        format!("{}.{}", self.parent, self.leaf)
    }

    pub fn is_router(&self) -> bool {
        self.leaf == "gate"
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|(_, outputs)| outputs).sum()
    }

    /// The shape of a matrix, or of one for each expert.
    pub fn shape(&self, rows: usize, columns: usize) -> Vec<usize> {
        self.experts.into_iter().chain([rows, columns]).collect()
    }

    /// Each part of each expert: its module in a checkpoint, its expert, its number and its rows.
    pub fn modules(&self) -> impl Iterator<Item = (String, Option<usize>, usize, Range<usize>)> {
        let experts = (0..self.experts.unwrap_or(1)).map(|expert| self.experts.and(Some(expert)));
        experts.flat_map(move |expert| {
            let parent = expert.map_or(self.parent.clone(), |expert| format!("{}.{expert}", self.parent));
            self.parts.iter().enumerate().scan(0, move |end, (number, (part, outputs))| {
                *end += outputs;
                Some((format!("{parent}.{part}"), expert, number, *end - outputs..*end))
            })
        })
    }

    /// Its weight, and its bias if it has one.
    fn stored(self, fused_experts: bool) -> impl Iterator<Item = Stored> {
        let tensor = |suffix: &str, columns: Option<usize>| {
            let shape = Vec::from_iter(self.experts.into_iter().chain([self.outputs()]).chain(columns));
            let piece = |(module, expert, _, rows)| {
                Piece::block(
                    format!("{module}.{suffix}"),
                    expert,
                    std::iter::once(rows).chain(columns.map(|all| 0..all)),
                )
            };
            let pieces = match fused_experts && self.experts.is_some() {
                true => vec![Piece::whole(self.name(), &shape)],
                false => self.modules().map(piece).collect(),
            };
            Stored { name: format!("{}.{suffix}", self.name()), shape, pieces }
        };
        std::iter::once(tensor("weight", Some(self.inputs))).chain(self.bias.then(|| tensor("bias", None)))
    }
}

impl Config {
    /// The name and shape of every weight in memory.
    pub fn weights(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        self.stored(false).map(|tensor| (tensor.name, tensor.shape))
    }

    /// Every weight. A checkpoint has each expert's matrices apart, unless it has `fused_experts`.
    pub(super) fn stored(&self, fused_experts: bool) -> impl Iterator<Item = Stored> {
        let tables = [EMBEDDING, HEAD].into_iter().take(if self.tied { 1 } else { 2 });
        let norms = [
            ("input_layernorm", self.width),
            ("post_attention_layernorm", self.width),
            ("self_attn.q_norm", self.head_size),
            ("self_attn.k_norm", self.head_size),
        ];
        let norms = (0..self.blocks.len()).flat_map(move |block| {
            let norms = norms.into_iter().take(if self.head_norms { 4 } else { 2 });
            norms.map(move |(norm, width)| (format!("model.layers.{block}.{norm}.weight"), vec![width]))
        });
        (tables.map(|name| (name.to_owned(), vec![self.vocabulary, self.width])))
            .chain(norms)
            .chain([("model.norm.weight".into(), vec![self.width])])
            .map(|(name, shape)| Stored { pieces: vec![Piece::whole(name.clone(), &shape)], name, shape })
            .chain(self.layers().flat_map(move |layer| layer.stored(fused_experts)))
    }

    /// The linear layers of all blocks, with their routers.
    pub(super) fn layers(&self) -> impl Iterator<Item = Layer> {
        let (width, queries, keys) =
            (self.width, self.heads * self.head_size, self.key_heads * self.head_size);
        self.blocks.iter().enumerate().flat_map(move |(number, block)| {
            let layer = |parent: &str, leaf, parts: &[_], inputs, bias| {
                let parent = format!("model.layers.{number}.{parent}");
                Layer { parent, leaf, parts: parts.into(), inputs, bias, experts: None }
            };
            let qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
            let attention = [
                layer("self_attn", "qkv_proj", &qkv, width, self.qkv_bias),
                layer("self_attn", "o_proj", &[("o_proj", width)], queries, self.output_bias),
            ];
            let (parent, inner) =
                block.experts.map_or(("mlp", self.mlp_width), |experts| ("mlp.experts", experts.width));
            let mlp = [
                layer(
                    parent,
                    "gate_up_proj",
                    &[("gate_proj", inner), ("up_proj", inner)],
                    width,
                    self.mlp_bias,
                ),
                layer(parent, "down_proj", &[("down_proj", width)], inner, self.mlp_bias),
            ];
            let experts = block.experts.map(|experts| experts.count);
            let router = experts.map(|count| layer("mlp", "gate", &[("gate", count)], width, false));
            attention.into_iter().chain(router).chain(mlp.map(|layer| Layer { experts, ..layer }))
        })
    }
}
