use backfuse_sdpa::{Masking, Options, Saved, backward, forward_with};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// Attention of `q [batch, heads, queries, size]` over `k [batch, key_heads, keys, size]` and
/// `v [batch, key_heads, keys, value_size]`.
pub fn sdpa(q: &Var, k: &Var, v: &Var, options: Options) -> Result<Var> {
    sdpa_with(q, k, v, Masking::default(), options)
}

/// As [`sdpa`], with a mask or packed sequences.
pub fn sdpa_with(q: &Var, k: &Var, v: &Var, masking: Masking<'_>, options: Options) -> Result<Var> {
    apply(
        "sdpa",
        [q, k, v],
        |ctx, inputs, needs| forward_with(ctx, inputs, masking, options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}
