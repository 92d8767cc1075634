//! The AdamW update, in one pass, with f32 state and f32 master weights for 16-bit parameters.
//!
//! ```
//! use backfuse_optim::{Options, State, adamw};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let weight = Tensor::from_slice(&[1.0f32], &[1], Cpu)?;
//! let grad = Tensor::from_slice(&[5.0f32], &[1], Cpu)?;
//! let state = State::new(&ctx, &weight)?;
//! let options = Options { lr: 0.1.into(), weight_decay: 0.0, ..Options::default() };
//! adamw(&ctx, &weight, &grad, &state, &1.0.into(), &options)?;
//! // The first step is as long as the learning rate, whatever the gradient.
//! assert!((weight.item()? - 0.9).abs() < 1e-4);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod clip;
mod cpu;
mod cuda;
pub mod reference;

pub use clip::{Clipping, clip};
#[doc(hidden)]
pub use cuda::programs as cuda_programs;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{cast, copy, fill, full};
use backfuse_tensor::{Backend, Context, DType, Result, Scalar, Tensor};

/// The options of AdamW. The defaults are PyTorch's.
#[derive(Clone, Debug)]
pub struct Options {
    /// The learning rate.
    pub lr: Scalar,
    /// The decay of the gradient's running mean, and of its square's.
    pub betas: [f64; 2],
    /// Added to the root of the mean square.
    pub eps: f32,
    /// Each step shrinks the weights by `lr` times this.
    pub weight_decay: f32,
    /// Multiplies the gradient first, for clipping or for undoing a loss scale. One on the device that is not finite
    /// skips the update.
    pub grad_scale: Scalar,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            lr: 1e-3.into(),
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: 0.01,
            grad_scale: 1.0.into(),
        }
    }
}

/// What AdamW keeps for one parameter, all in f32.
pub struct State {
    mean: Tensor,
    mean_square: Tensor,
    master: Option<Tensor>,
}

impl State {
    /// The state before the first step.
    pub fn new(ctx: &Context, parameter: &Tensor) -> Result<State> {
        ctx.begin("adamw", parameter).float("parameter", parameter)?;
        let zeros = || full(ctx, parameter.shape(), DType::F32, 0.0);
        let master =
            (parameter.dtype() != DType::F32).then(|| cast(ctx, parameter, DType::F32)).transpose()?;
        Ok(State { mean: zeros()?, mean_square: zeros()?, master })
    }

    /// A state that the caller keeps, in dense f32 tensors of one shape. Only a 16-bit parameter has a `master`.
    pub fn from_parts(
        ctx: &Context,
        [mean, mean_square]: [Tensor; 2],
        master: Option<Tensor>,
    ) -> Result<State> {
        let (check, parts) =
            (ctx.begin("adamw", &mean), Vec::from_iter([&mean, &mean_square].into_iter().chain(&master)));
        for (index, part) in parts.iter().enumerate() {
            check.dtype("state", part, DType::F32)?;
            check.shape("state", part, mean.shape())?;
            let is_apart = !parts[..index].iter().any(|other| other.shares_storage(part));
            check.require(is_flat(part) && is_apart, "state", part, "dense and aligned memory of its own")?;
        }
        Ok(State { mean, mean_square, master })
    }
}

fn is_flat(tensor: &Tensor) -> bool {
    tensor.is_contiguous()
        && (tensor.numel() == 0
            || tensor.view(&[tensor.numel()]).is_ok_and(|flat| flat.has_aligned_rows(cuda::PACK)))
}

/// Updates `parameter` in place; `step` counts from 1. Where the caller has overwritten a 16-bit parameter,
/// its master weight follows. Does nothing while the device has an unreported bad index.
pub fn adamw(
    ctx: &Context,
    parameter: &Tensor,
    grad: &Tensor,
    state: &State,
    step: &Scalar,
    options: &Options,
) -> Result<()> {
    update(ctx, [parameter, grad], state, step, options, false)
}

/// As [`adamw`], and zeroes `grad` in the same pass, even if the update is skipped.
pub fn adamw_and_zero_grad(
    ctx: &Context,
    parameter: &Tensor,
    grad: &Tensor,
    state: &State,
    step: &Scalar,
    options: &Options,
) -> Result<()> {
    update(ctx, [parameter, grad], state, step, options, true)
}

/// One launch, over dense and aligned tensors of one length.
struct Pass<'a> {
    weights: &'a Tensor,
    grad: &'a Tensor,
    state: &'a State,
    step: &'a Scalar,
    options: &'a Options,
    zero_grad: bool,
}

fn update(
    ctx: &Context,
    [parameter, grad]: [&Tensor; 2],
    state: &State,
    step: &Scalar,
    options: &Options,
    zero_grad: bool,
) -> Result<()> {
    let check = ctx.begin("adamw", parameter);
    check.float("parameter", parameter)?;
    check.writable("parameter", parameter)?;
    check.float("grad", grad)?;
    check.shape("grad", grad, parameter.shape())?;
    if zero_grad {
        check.writable("grad", grad)?;
    }
    check.shape("state", &state.mean, parameter.shape())?;
    check.require(
        state.master.is_some() == (parameter.dtype() != DType::F32),
        "parameter",
        parameter,
        "the dtype that its state was made for",
    )?;
    for (name, scalar) in [("lr", &options.lr), ("grad_scale", &options.grad_scale), ("step", step)] {
        scalar.check(&check, name)?;
    }
    if let Scalar::Host(step) = step {
        check.option(*step >= 1.0, "step", step, "at least 1")?;
    }
    let Options { betas, eps, weight_decay, .. } = *options;
    check.option(
        betas.iter().all(|beta| (0.0..1.0).contains(beta)),
        "betas",
        format_args!("{betas:?}"),
        "each in 0..1",
    )?;
    check.option(eps.is_finite() && eps > 0.0, "eps", eps, "a finite number above 0")?;
    Scalar::Host(weight_decay).check(&check, "weight_decay")?;

    let weights = if is_flat(parameter) { parameter } else { &cast(ctx, parameter, parameter.dtype())? };
    let is_direct = is_flat(grad) && !grad.shares_storage(weights);
    let flat = if is_direct { grad } else { &cast(ctx, grad, grad.dtype())? };
    let pass = Pass { weights, grad: flat, state, step, options, zero_grad };
    match ctx.backend() {
        Backend::Cpu => cpu::adamw(pass)?,
        Backend::Cuda(stream) => cuda::adamw(stream, pass)?,
        Backend::Ascend(stream) => ascend::adamw(Queue::new(ctx, stream), pass)?,
    }
    if zero_grad && !is_direct {
        fill(ctx, grad, 0.0)?;
    }
    if is_flat(parameter) { Ok(()) } else { copy(ctx, parameter, weights) }
}
