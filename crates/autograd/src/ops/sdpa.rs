use backfuse_sdpa::{Options, Saved, backward, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// Attention of `q [batch, heads, queries, size]` over `k` and `v`, both `[batch, key_heads, keys, size]`.
pub fn sdpa(q: &Var, k: &Var, v: &Var, options: Options) -> Result<Var> {
    apply(
        "sdpa",
        [q, k, v],
        |ctx, inputs, needs| forward(ctx, inputs, options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}
