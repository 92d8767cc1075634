//! RoPE on the result of one product for q, k and v. Backward gives one gradient, laid out as that result is.

use backfuse_elementwise::{copy, fill};
use backfuse_tensor::{Context, DType, Dims, Result, Tensor, dims};

use crate::{HeadNorm, Options, Tables, differentiate};

/// What [`backward`] needs.
pub struct Saved {
    rope: crate::Saved,
    parts: Parts,
    dtype: DType,
    needs_input: bool,
}

#[derive(Clone)]
struct Parts {
    shape: Dims,
    heads: [usize; 2],
    tokens_first: bool,
}

impl Parts {
    /// q, k and v.
    fn of(&self, packed: &Tensor) -> Result<[Tensor; 3]> {
        let [heads, key_heads] = self.heads;
        let part = |first, count| {
            let part = packed.narrow(2, first, count)?;
            if self.tokens_first { Ok(part) } else { part.transpose(1, 2) }
        };
        Ok([part(0, heads)?, part(heads, key_heads)?, part(heads + key_heads, key_heads)?])
    }
}

/// Splits `packed [batch, tokens, heads + 2 · key_heads, size]` into q, k and v, and rotates q and k as
/// [`crate::forward`] does. v is a view. `needs` says which gradients are wanted: those of `packed` and of the norm's
/// weights.
pub fn forward(
    ctx: &Context,
    packed: &Tensor,
    key_heads: usize,
    norm: Option<HeadNorm<'_>>,
    tables: &Tables,
    options: Options,
    [needs_input, q_weight, k_weight]: [bool; 3],
) -> Result<([Tensor; 3], Saved)> {
    let check = ctx.begin("split_rope", packed);
    let [_, _, all, _] = check.axes("packed", packed, "[batch, tokens, heads + 2 * key_heads, size]")?;
    check.option(
        key_heads <= all / 2,
        "key_heads",
        key_heads,
        format_args!("at most half of the {all} heads"),
    )?;
    let heads = [all - 2 * key_heads, key_heads];
    let parts = Parts { shape: dims(packed.shape()), heads, tokens_first: options.tokens_first };
    let ([q, k, v], needs) = (parts.of(packed)?, [needs_input, needs_input, q_weight, k_weight]);
    let ([q, k], rope) =
        crate::forward(ctx, [&q, &k], norm, tables, Options { in_place: false, ..options }, needs)?;
    Ok(([q, k, v], Saved { rope, parts, dtype: packed.dtype(), needs_input }))
}

/// Has later ops keep, in place of the `rotated` q and k that [`forward`] gave, the way to compute them from `packed`.
#[doc(hidden)]
pub fn make_recomputable(
    rotated: [&Tensor; 2],
    packed: &Tensor,
    norm: Option<HeadNorm<'_>>,
    tables: &Tables,
    options: Options,
    saved: &Saved,
) {
    let weights = norm.iter().flat_map(|norm| norm.weights);
    let inputs = Vec::from_iter([packed, &tables.cos, &tables.sin].into_iter().chain(weights).cloned());
    let (norm, options) = (norm.map(|norm| norm.options), Options { in_place: false, ..options });
    for (which, rotated) in rotated.into_iter().enumerate() {
        let parts = saved.parts.clone();
        rotated.recompute_with(&inputs, move |ctx, inputs| {
            let (mut heads, tables) =
                (parts.of(&inputs[0])?, Tables { cos: inputs[1].clone(), sin: inputs[2].clone() });
            heads[1 - which] = heads[1 - which].narrow(if parts.tokens_first { 2 } else { 1 }, 0, 0)?;
            let norm = norm.map(|options| HeadNorm { weights: [&inputs[3], &inputs[4]], options });
            let (rotated, _) =
                crate::forward(ctx, [&heads[0], &heads[1]], norm, &tables, options, [false; 4])?;
            Ok(rotated[which].clone())
        });
    }
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.rope.check()
    }
}

/// The gradients that [`forward`] was told are wanted, from those of q, k and v. `None` stands for zero on both sides.
pub fn backward(ctx: &Context, saved: &Saved, upstream: [Option<&Tensor>; 3]) -> Result<[Option<Tensor>; 3]> {
    let grad = saved.needs_input.then(|| ctx.empty(&saved.parts.shape, saved.dtype)).transpose()?;
    let places = grad.as_ref().map(|grad| saved.parts.of(grad)).transpose()?;
    let into = [0, 1].map(|which| places.as_ref().map(|places| &places[which]));
    let [q, k, q_weight, k_weight] =
        differentiate(ctx, &saved.rope, [upstream[0], upstream[1]], [false; 2], into)?;
    for (place, part) in places.iter().flatten().zip([q.as_ref(), k.as_ref(), upstream[2]]) {
        match part {
            None => fill(ctx, place, 0.0)?,
            Some(part) if part.shares_storage(place) => {}
            Some(part) => ctx
                .begin("split_rope", part)
                .like("upstream", part, place)
                .and_then(|()| copy(ctx, place, part))?,
        }
    }
    Ok([grad, q_weight, k_weight])
}
