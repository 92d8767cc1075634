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
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let logits = Var::from_slice(&[0.0f32, 3.0, 1.0, 3.0], &[1, 4], Cpu)?;
/// let (weights, experts) = route(&logits, RouteOptions::top(2))?;
/// assert_eq!(experts.to_vec::<i32>()?, [1, 3]);
/// assert_eq!(weights.value().to_f32_vec()?, [0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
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
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[10.0f32, 20.0, 30.0], &[3, 1], Cpu)?;
/// let dispatch = Dispatch::new(&Tensor::from_slice(&[1, 0, 1], &[3, 1], Cpu)?, 2)?;
/// assert_eq!(permute_tokens(&x, &dispatch)?.value().to_f32_vec()?, [20.0, 10.0, 30.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn permute_tokens(x: &Var, dispatch: &Dispatch) -> Result<Var> {
    let kept = dispatch.clone();
    x.linear_map(
        "permute",
        |ctx, x| dispatch::permute(ctx, x, dispatch),
        move |ctx, upstream| dispatch::permute_backward(ctx, &kept, upstream),
    )
}

/// Each group of rows of `x [rows, K]` times its own matrix of `weight [groups, K, N]`.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[1.0f32, 2.0, 3.0], &[3, 1], Cpu)?;
/// let weight = Var::from_slice(&[10.0f32, 100.0], &[2, 1, 1], Cpu)?;
/// let counts = Tensor::from_slice(&[1, 2], &[2], Cpu)?;
/// let y = grouped_matmul(&x, &weight, Groups::Counts(&counts))?;
/// assert_eq!(y.value().to_f32_vec()?, [10.0, 200.0, 300.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn grouped_matmul(x: &Var, weight: &Var, groups: Groups<'_>) -> Result<Var> {
    apply(
        "grouped_matmul",
        [x, weight],
        |ctx, [x, weight], needs| grouped::forward(ctx, x, weight, groups, needs),
        |ctx, saved, upstream, _| grouped::backward(ctx, saved, upstream),
    )
}

/// For each token, the sum of its sorted `rows [rows, width]`, each times one of its `weights [.., top_k]`.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// // One token, which chose expert 1 and then expert 0.
/// let dispatch = Dispatch::new(&Tensor::from_slice(&[1, 0], &[1, 2], Cpu)?, 2)?;
/// let weights = Var::from_slice(&[0.75f32, 0.25], &[1, 2], Cpu)?;
/// let rows = Var::from_slice(&[4.0f32, 8.0], &[2, 1], Cpu)?;
/// assert_eq!(unpermute_tokens(&rows, &weights, &dispatch)?.item()?, 7.0);
/// # Ok::<(), Error>(())
/// ```
pub fn unpermute_tokens(rows: &Var, weights: &Var, dispatch: &Dispatch) -> Result<Var> {
    apply(
        "unpermute",
        [rows, weights],
        |ctx, [rows, weights], needs| dispatch::unpermute(ctx, rows, weights, dispatch, needs),
        |ctx, saved, upstream, _| dispatch::unpermute_backward(ctx, saved, upstream),
    )
}
