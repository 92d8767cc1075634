use backfuse_sdpa::{Masking, Options, Saved, backward, forward_with};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// Attention of `q [batch, heads, queries, size]` over `k [batch, key_heads, keys, size]` and
/// `v [batch, key_heads, keys, value_size]`.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// // With equal scores, each query takes the mean of the values that it sees.
/// let zeros = Var::full(&[1, 1, 2, 8], 0.0, F32, Cpu)?;
/// let v = Var::from_slice(&[2.0f32, 4.0], &[1, 1, 2, 1], Cpu)?;
/// let options = SdpaOptions { causal: Causal::TopLeft, ..Default::default() };
/// assert_eq!(sdpa(&zeros, &zeros, &v, options)?.value().to_f32_vec()?, [2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn sdpa(q: &Var, k: &Var, v: &Var, options: Options) -> Result<Var> {
    sdpa_with(q, k, v, Masking::default(), options)
}

/// As [`sdpa`], with a mask or packed sequences.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// // With equal scores, each query takes the mean of the values that it sees.
/// let zeros = Var::full(&[1, 1, 3, 8], 0.0, F32, Cpu)?;
/// let v = Var::from_slice(&[2.0f32, 4.0, 9.0], &[1, 1, 3, 1], Cpu)?;
/// let sequences = Sequences::new(&[0, 2, 3], Cpu)?;
/// let masking = Masking { sequences: Some(&sequences), ..Default::default() };
/// let y = sdpa_with(&zeros, &zeros, &v, masking, SdpaOptions::default())?;
/// assert_eq!(y.value().to_f32_vec()?, [3.0, 3.0, 9.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn sdpa_with(q: &Var, k: &Var, v: &Var, masking: Masking<'_>, options: Options) -> Result<Var> {
    apply(
        "sdpa",
        [q, k, v],
        |ctx, inputs, needs| forward_with(ctx, inputs, masking, options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}
