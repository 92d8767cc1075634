use backfuse_norm::Options as NormOptions;
use backfuse_rope::{HeadNorm, Options, Saved, Tables, backward, forward};
use backfuse_tensor::{Result, Tensor};

use crate::{Var, apply_many};

super::saved_state!(Saved);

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
