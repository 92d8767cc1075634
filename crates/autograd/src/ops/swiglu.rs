use backfuse_swiglu::{Input, Options, Saved, backward, forward};
use backfuse_tensor::Result;

use crate::{Var, apply};

super::saved_state!(Saved);

/// `silu(gate) * up`.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let gate = Var::full(&[1], 1.0, F32, Cpu)?;
/// let up = Var::full(&[1], 2.0, F32, Cpu)?;
/// // silu(1) is 0.73106.
/// assert!((swiglu(&gate, &up)?.item()? - 0.73106 * 2.0).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn swiglu(gate: &Var, up: &Var) -> Result<Var> {
    glu(Input::Separate(gate, up), Options::SWIGLU)
}

/// [`swiglu`] of the two halves of the last axis, gate first.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let packed = Var::from_slice(&[1.0f32, 2.0], &[2], Cpu)?;
/// // silu(1) is 0.73106.
/// assert!((swiglu_packed(&packed)?.item()? - 0.73106 * 2.0).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn swiglu_packed(packed: &Var) -> Result<Var> {
    glu(Input::Packed(packed), Options::SWIGLU)
}

/// `gelu(gate) * up`, with GELU in its tanh form.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let gate = Var::full(&[1], 1.0, F32, Cpu)?;
/// let up = Var::full(&[1], 2.0, F32, Cpu)?;
/// // gelu(1) is 0.84119.
/// assert!((geglu(&gate, &up)?.item()? - 0.84119 * 2.0).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn geglu(gate: &Var, up: &Var) -> Result<Var> {
    glu(Input::Separate(gate, up), Options::GEGLU)
}

/// Any gated activation.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let pairs = Var::from_slice(&[50.0f32, 50.0], &[2], Cpu)?;
/// // GPT-OSS holds both below 7, and adds 1 to `up`.
/// let y = glu(GluInput::Interleaved(&pairs), GluOptions::GPT_OSS)?;
/// assert!((y.item()? - 7.0 * 8.0).abs() < 1e-3);
/// # Ok::<(), Error>(())
/// ```
pub fn glu(input: Input<&Var>, options: Options) -> Result<Var> {
    let (&first, second) = input.parts();
    apply(
        "swiglu",
        [first, second.unwrap_or(&&first.detach())],
        |ctx, parts, needs| forward(ctx, input.with(parts), options, needs),
        |ctx, saved, upstream, _| backward(ctx, saved, upstream),
    )
}
