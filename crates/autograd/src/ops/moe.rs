use backfuse_matmul::grouped::{self, Groups};
use backfuse_moe::{
    dispatch::{self, Dispatch},
    route,
};
use backfuse_tensor::{Result, Tensor};

use crate::{Var, apply, apply_many};

super::saved_state!(grouped::Saved);
super::saved_state!(route::Saved);
super::saved_state!(dispatch::Saved);

/// For a router's `logits [.., experts]`: each token's weights `[.., top_k]`, and its experts as i32, best first.
pub fn route(logits: &Var, options: route::Options) -> Result<(Var, Tensor)> {
    let [weights, experts] = apply_many(
        "route",
        [logits],
        |ctx, [logits], _| route::forward(ctx, logits, options),
        |ctx, saved, [upstream, _], _| {
            Ok([upstream.map(|upstream| route::backward(ctx, saved, upstream)).transpose()?])
        },
    )?;
    Ok((weights, experts.value().clone()))
}

/// A copy of each token of `x [.., width]` for each of its experts, sorted by expert: `[rows, width]`.
pub fn permute_tokens(x: &Var, dispatch: &Dispatch) -> Result<Var> {
    let kept = dispatch.clone();
    x.linear_map(
        "permute",
        |ctx, x| dispatch::permute(ctx, x, dispatch),
        move |ctx, upstream| dispatch::permute_backward(ctx, &kept, upstream),
    )
}

/// Each group of rows of `x [rows, K]` times its own matrix of `weight [groups, K, N]`.
pub fn grouped_matmul(x: &Var, weight: &Var, groups: Groups<'_>) -> Result<Var> {
    apply(
        "grouped_matmul",
        [x, weight],
        |ctx, [x, weight], needs| grouped::forward(ctx, x, weight, groups, needs),
        |ctx, saved, upstream, _| grouped::backward(ctx, saved, upstream),
    )
}

/// For each token, the sum of its sorted `rows [rows, width]`, each times one of its `weights [.., top_k]`.
pub fn unpermute_tokens(rows: &Var, weights: &Var, dispatch: &Dispatch) -> Result<Var> {
    apply(
        "unpermute",
        [rows, weights],
        |ctx, [rows, weights], needs| dispatch::unpermute(ctx, rows, weights, dispatch, needs),
        |ctx, saved, upstream, _| dispatch::unpermute_backward(ctx, saved, upstream),
    )
}
