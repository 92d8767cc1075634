use backfuse_rope::{Saved, Tables, backward, forward};
use backfuse_tensor::Result;

use crate::{Gradient, Var, apply_many};

super::saved_state!(Saved);

/// Rotates `q` and `k`, both `[batch, heads, tokens, size]` with any numbers of heads, by half rotation.
pub fn rope(q: &Var, k: &Var, tables: &Tables) -> Result<(Var, Var)> {
    let rotated = apply_many(
        "rope",
        [q, k],
        |ctx, [q, k], _| forward(ctx, q, k, tables),
        |ctx, saved, [q, k], needs| {
            let grads = backward(ctx, saved, [q.filter(|_| needs[0]), k.filter(|_| needs[1])])?;
            Ok(grads.map(|grad| Some(grad.map_or(Gradient::Zero, Gradient::Dense))))
        },
    )?;
    Ok(rotated.into())
}
