//! One block of the decoder.

use backfuse::{
    Causal, Dispatch, Groups, Linear, Masking, NormOptions, Result, SdpaOptions, Var, add_rms_norm, concat,
    permute_tokens, route, sdpa_with, split_rope, swiglu_mlp, unpermute_tokens,
};

use super::{Block, Config, Experts, Model, inputs::Places};

/// The keys and values of earlier tokens.
pub type Past = Option<[Var; 2]>;

pub struct BlockWeights {
    /// Before attention, and before the MLP.
    norms: [Var; 2],
    head_norms: Option<[Var; 2]>,
    qkv: Linear,
    output: Linear,
    router: Option<(Linear, Experts)>,
    /// Gate and up, and down.
    mlp: [Linear; 2],
    /// Query heads, key heads, and their size.
    heads: [usize; 3],
    norm: NormOptions,
    attention: SdpaOptions,
}

impl BlockWeights {
    pub fn of(model: &Model, number: usize) -> anyhow::Result<BlockWeights> {
        let (config, Block { window, experts }) = (&model.config, model.config.blocks[number]);
        let linear = |name: &str| model.linear(&format!("model.layers.{number}.{name}"));
        let norm = |name: &str| model.weights.get(&format!("model.layers.{number}.{name}.weight")).cloned();
        let head_norms = || anyhow::Ok([norm("self_attn.q_norm")?, norm("self_attn.k_norm")?]);
        let mlp = if experts.is_some() { "mlp.experts" } else { "mlp" };
        Ok(BlockWeights {
            norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
            head_norms: config.head_norms.then(head_norms).transpose()?,
            qkv: linear("self_attn.qkv_proj")?,
            output: linear("self_attn.o_proj")?,
            router: experts.map(|_| linear("mlp.gate")).transpose()?.zip(experts),
            mlp: [linear(&format!("{mlp}.gate_up_proj"))?, linear(&format!("{mlp}.down_proj"))?],
            heads: [config.heads, config.key_heads, config.head_size],
            norm: config.norm(),
            attention: SdpaOptions { causal: Causal::BottomRight, window, ..Default::default() },
        })
    }

    /// The state between blocks is a pair whose sum is the hidden state, so that the next norm does the adding.
    pub fn forward(
        &self,
        [x, residual]: [&Var; 2],
        places: &Places,
        past: Option<&mut Past>,
    ) -> Result<[Var; 2]> {
        let (x, residual) = add_rms_norm(x, residual, &self.norms[0], self.norm)?;
        let (x, residual) =
            add_rms_norm(&self.attend(&x, places, past)?, &residual, &self.norms[1], self.norm)?;
        let mlp = self.mlp.each_ref();
        let Some((router, experts)) = &self.router else { return Ok([swiglu_mlp(&x, mlp, None)?, residual]) };
        let (weights, chosen) = route(&x.linear_with(router, None)?, experts.route)?;
        let dispatch = Dispatch::new(&chosen, experts.count)?;
        let rows =
            swiglu_mlp(&permute_tokens(&x, &dispatch)?, mlp, Some(Groups::Offsets(&dispatch.offsets)))?;
        Ok([unpermute_tokens(&rows, &weights, &dispatch)?, residual])
    }

    fn attend(&self, x: &Var, places: &Places, past: Option<&mut Past>) -> Result<Var> {
        let (batch, tokens, [heads, key_heads, size]) = (x.shape()[0], x.shape()[1], self.heads);
        let qkv = x.linear_with(&self.qkv, None)?.reshape(&[batch, tokens, heads + 2 * key_heads, size])?;
        let norm = self.head_norms.as_ref().map(|weights| (weights.each_ref(), self.norm));
        let [q, mut k, mut v] = split_rope(&qkv, key_heads, norm, &places.tables, Default::default())?;
        if let Some(past) = past {
            if let Some([keys, values]) = past {
                (k, v) = (concat(&[keys, &k], 2)?, concat(&[values, &v], 2)?);
            }
            *past = Some([k.clone(), v.clone()]);
        }
        let masking = Masking { sequences: places.sequences.as_ref(), ..Default::default() };
        let mixed = sdpa_with(&q, &k, &v, masking, self.attention)?.transpose(1, 2)?;
        mixed.reshape(&[batch, tokens, heads * size])?.linear_with(&self.output, None)
    }
}

impl Config {
    pub(super) fn norm(&self) -> NormOptions {
        NormOptions { eps: self.eps, ..Default::default() }
    }
}
