use backfuse_sdpa::{Causal, Options, Sequences, backward, forward_with};
use candle_core::{Device, Result, Tensor};

use super::width;
use crate::{
    Wrap,
    call::{
        Call,
        Input::{Constant, Differentiable},
    },
    device,
};

/// Attention of `q [batch, heads, queries, size]` over `k [batch, key_heads, keys, size]` and
/// `v [batch, key_heads, keys, value_size]`, as `candle_nn::ops::sdpa`.
///
/// As there, `mask` is added to the scores, `do_causal` lets the last query see the last key, and a `softcapping`
/// of 1 means none. The result lies in memory token by token, so merging its heads needs no copy.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let causal = if do_causal { Causal::BottomRight } else { Causal::No };
    let softcap = (softcapping != 1.0).then_some(softcapping);
    let options = Options { causal, scale: Some(scale), softcap, ..Options::default() };
    sdpa_with(q, k, v, Masking { mask, sequences: None }, options)
}

/// What says which keys a query sees, on top of the options.
#[derive(Clone, Copy, Debug, Default)]
pub struct Masking<'a> {
    /// Floats that broadcast to `[batch, heads, queries, keys]`, and are added to the scores.
    pub mask: Option<&'a Tensor>,
    /// From [`sequences`]. Splits a batch of one, and the options apply within each part.
    pub sequences: Option<&'a Sequences>,
}

/// Packed sequences, of which number `i` has the tokens `offsets[i]..offsets[i + 1]`. The offsets start at 0.
pub fn sequences(offsets: &[usize], device: &Device) -> Result<Sequences> {
    let ctx = device::context("sequences", device).wrap()?;
    ctx.scope(|| Sequences::new(offsets, ctx.device())).wrap()
}

/// [`sdpa`] with options.
pub fn sdpa_with(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    masking: Masking<'_>,
    options: Options,
) -> Result<Tensor> {
    let (Masking { mask, sequences }, absent) = (masking, q.detach());
    let inputs = [
        Differentiable("q", q),
        Differentiable("k", k),
        Differentiable("v", v),
        Constant("mask", mask.unwrap_or(&absent)),
    ];
    let (len, needs) =
        ((q.elem_count() / width(q).max(1)).saturating_mul(width(v)), [q, k, v].map(Tensor::track_op));
    let (call, (out, saved)) = Call::forward("sdpa", inputs, len, |ctx, [q, k, v, given]| {
        forward_with(
            ctx,
            [q, k, v],
            backfuse_sdpa::Masking { mask: mask.and(Some(given)), sequences, ..Default::default() },
            options,
            needs,
        )
    })?;
    call.output(out, [q, k, v], move |ctx, upstream| backward(ctx, &saved, upstream))
}
