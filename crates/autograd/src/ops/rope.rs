use backfuse_norm::Options as NormOptions;
use backfuse_rope::{HeadNorm, Options, Saved, Tables, backward, forward, packed};
use backfuse_tensor::{Result, Tensor};

use crate::{Var, apply_many, mode::recomputes_cheap};

super::saved_state!(Saved);
super::saved_state!(packed::Saved);

/// Rotates `q` and `k`, both `[batch, heads, tokens, size]` with any numbers of heads, by half rotation.
pub fn rope(q: &Var, k: &Var, tables: &Tables) -> Result<(Var, Var)> {
    rope_with(q, k, tables, Options::default())
}

/// [`rope`] with options.
pub fn rope_with(q: &Var, k: &Var, tables: &Tables, options: Options) -> Result<(Var, Var)> {
    let absent = q.detach();
    rotate("rope", [q, k, &absent, &absent], None, tables, options)
}

/// An RMSNorm of each head of q and k, each with its weight `[size]`, and then [`rope_with`], in one pass.
pub fn rms_norm_rope(
    [q, k]: [&Var; 2],
    [q_weight, k_weight]: [&Var; 2],
    norm: NormOptions,
    tables: &Tables,
    options: Options,
) -> Result<(Var, Var)> {
    rotate("rms_norm_rope", [q, k, q_weight, k_weight], Some(norm), tables, options)
}

/// q, k and v from `packed [batch, tokens, heads + 2 · key_heads, size]`, the result of one product. q and k pass
/// through [`rope_with`], or [`rms_norm_rope`] given a `norm`. Their gradients are written side by side, for one
/// product again.
pub fn split_rope(
    packed: &Var,
    key_heads: usize,
    norm: Option<([&Var; 2], NormOptions)>,
    tables: &Tables,
    options: Options,
) -> Result<[Var; 3]> {
    let absent = packed.detach();
    let [q_weight, k_weight] = norm.map_or([&absent; 2], |(weights, _)| weights);
    apply_many(
        "split_rope",
        [packed, q_weight, k_weight],
        |ctx, [packed, q_weight, k_weight], needs| {
            let norm = norm.map(|(_, options)| HeadNorm { weights: [q_weight, k_weight], options });
            let (parts, saved) = packed::forward(ctx, packed, key_heads, norm, tables, options, needs)?;
            if recomputes_cheap() {
                packed::make_recomputable([&parts[0], &parts[1]], packed, norm, tables, options, &saved);
            }
            Ok((parts, saved))
        },
        |ctx, saved, upstream, _| packed::backward(ctx, saved, upstream).map(super::or_zero),
    )
}

fn rotate(
    op: &'static str,
    inputs: [&Var; 4],
    norm: Option<NormOptions>,
    tables: &Tables,
    options: Options,
) -> Result<(Var, Var)> {
    let rotated = apply_many(
        op,
        inputs,
        |ctx, [q, k, q_weight, k_weight], needs| {
            let norm = norm.map(|options| HeadNorm { weights: [q_weight, k_weight], options });
            forward(ctx, [q, k], norm, tables, options, needs)
        },
        |ctx, saved, upstream, _| {
            // The engine drops its handle next, so nothing can see such a gradient change.
            let given_up = upstream.map(|upstream| upstream.is_some_and(Tensor::is_exclusive));
            backward(ctx, saved, upstream, given_up).map(super::or_zero)
        },
    )?;
    Ok(rotated.into())
}
