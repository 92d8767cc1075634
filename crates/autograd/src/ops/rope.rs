use backfuse_norm::Options as NormOptions;
use backfuse_rope::{HeadNorm, Options, Saved, Tables, backward, forward, packed};
use backfuse_tensor::{Result, Tensor};

use crate::{Var, apply_many, mode::recomputes_cheap};

super::saved_state!(Saved);
super::saved_state!(packed::Saved);

/// Rotates `q` and `k`, both `[batch, heads, tokens, size]` with any numbers of heads, by half rotation.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let q = Var::from_slice(&[1.0f32, 0.0], &[1, 1, 1, 2], Cpu)?;
/// // At position 1, the first pair turns by one radian.
/// let (q, _k) = rope(&q, &q, &RopeTables::new(1..2, 2, 1e4, Cpu)?)?;
/// assert!((q.narrow(3, 0, 1)?.item()? - 1f32.cos()).abs() < 1e-4);
/// assert!((q.narrow(3, 1, 1)?.item()? - 1f32.sin()).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn rope(q: &Var, k: &Var, tables: &Tables) -> Result<(Var, Var)> {
    rope_with(q, k, tables, Options::default())
}

/// [`rope`] with options.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// // A quarter turn, for one token.
/// let [cos, sin] = [0.0f32, 1.0].map(|value| Tensor::from_slice(&[value; 4], &[1, 4], Cpu));
/// let tables = RopeTables { cos: cos?, sin: sin? };
/// let q = Var::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[1, 1, 1, 4], Cpu)?;
/// let options = RopeOptions { pairing: Pairing::Interleaved, ..Default::default() };
/// assert_eq!(rope_with(&q, &q, &tables, options)?.0.value().to_f32_vec()?, [-2.0, 1.0, -4.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn rope_with(q: &Var, k: &Var, tables: &Tables, options: Options) -> Result<(Var, Var)> {
    let absent = q.detach();
    rotate("rope", [q, k, &absent, &absent], None, tables, options)
}

/// An RMSNorm of each head of q and k, each with its weight `[size]`, and then [`rope_with`], in one pass.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let random = |shape: &[usize], seed| Var::randn(shape, 1.0, seed, F32, Cpu);
/// let (q, k, weight) = (random(&[1, 4, 3, 8], 0)?, random(&[1, 2, 3, 8], 1)?, random(&[8], 2)?);
/// let (norm, tables) = (NormOptions::default(), RopeTables::new(0..3, 8, 1e4, Cpu)?);
/// let (fused, _k) = rms_norm_rope([&q, &k], [&weight; 2], norm, &tables, RopeOptions::default())?;
/// let (in_steps, _k) = rope(&rms_norm(&q, &weight, norm)?, &rms_norm(&k, &weight, norm)?, &tables)?;
/// assert!(l1_loss(&fused, &in_steps, Reduction::Mean)?.item()? < 1e-5);
/// # Ok::<(), Error>(())
/// ```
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
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// // 3 tokens, with 4 heads of q and 2 each of k and v.
/// let packed = Var::randn(&[1, 3, 4 + 2 * 2, 8], 1.0, 0, F32, Cpu)?;
/// let tables = RopeTables::new(0..3, 8, 1e4, Cpu)?;
/// let [q, k, v] = split_rope(&packed, 2, None, &tables, RopeOptions::default())?;
/// assert_eq!([q.shape(), k.shape(), v.shape()], [[1, 4, 3, 8], [1, 2, 3, 8], [1, 2, 3, 8]]);
/// # Ok::<(), Error>(())
/// ```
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
