//! Cross entropy from logits, with its gradient made in the same pass.
//!
//! Under `Mean` and `Sum`, forward reads the logits once and stores the gradient, and backward hands it
//! over. Under `None`, and in f16, forward only reads and backward computes the gradient: the upstream
//! value must be known first, since f16 would underflow without its loss scale.

mod cpu;
mod cuda;
mod options;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;
pub use options::{Options, Reduction};

use std::sync::atomic::{AtomicBool, Ordering};

use backfuse_elementwise::{as_matrix, cast, contiguous, mul_as, mul_assign, reshape, sum_to};
use backfuse_tensor::{Backend, Context, DType, Dims, Error, Result, SavedTensor, Scalar, Tensor};
use parking_lot::Mutex;

const OP: &str = "cross_entropy";

/// What [`backward`] needs.
pub struct Saved {
    /// The gradient for an upstream value of 1.
    stored: Mutex<Option<SavedTensor>>,
    /// The logits and targets, to compute the gradient from when none is stored.
    inputs: Option<[SavedTensor; 2]>,
    spent: AtomicBool,
    shape: Dims,
    divisor: Scalar,
    options: Options,
}

/// One pass over the logits, which yields row losses, a gradient, or both.
struct Pass<'a> {
    /// `[rows, classes]`, with dense rows.
    logits: &'a Tensor,
    /// Contiguous.
    target: &'a Tensor,
    ignore_index: i64,
    divisor: &'a Scalar,
    /// f32, one a row.
    losses: Option<&'a Tensor>,
    /// May be `logits` itself.
    gradient: Option<&'a Tensor>,
    /// f32, one a row or one for all.
    upstream: Option<&'a Tensor>,
}

/// The loss of `logits [.., classes]` against `target [..]`. `needs_grad` says whether backward may follow.
pub fn forward(
    ctx: &Context,
    logits: &Tensor,
    target: &Tensor,
    options: &Options,
    needs_grad: bool,
) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(OP, logits);
    check.float("logits", logits)?;
    let (row_shape, classes) = check.last_axis("logits", logits)?;
    check.require((1..1 << 30).contains(&classes), "logits", logits, "from 1 to 2^30 classes")?;
    check.indices("target", target)?;
    check.shape("target", target, row_shape)?;
    let loss_dtype = options.check(&check, logits.dtype())?;

    let (matrix, target) = (as_matrix(ctx, logits, 1)?, contiguous(ctx, target)?);
    let divisor = divisor(ctx, &target, classes, options)?;
    let stores = needs_grad && options.reduction != Reduction::None && logits.dtype() != DType::F16;
    let gradient = stores.then(|| gradient_buffer(ctx, &matrix, options.overwrite_logits)).transpose()?;
    let losses = ctx.empty(row_shape, DType::F32)?;
    let (ignore_index, gradient_ref) = (options.ignore_index, gradient.as_ref());
    Pass {
        logits: &matrix,
        target: &target,
        ignore_index,
        divisor: &divisor,
        losses: Some(&losses),
        gradient: gradient_ref,
        upstream: None,
    }
    .run(ctx)?;
    let loss = match options.reduction {
        Reduction::None if loss_dtype == DType::F32 => losses,
        Reduction::None => cast(ctx, &losses, loss_dtype)?,
        Reduction::Mean | Reduction::Sum => sum_to(ctx, &losses, &[], loss_dtype)?,
    };

    if needs_grad && options.overwrite_logits {
        // Now, even if the write comes later or never: an op that saved the logits must refuse up front.
        logits.mark_written();
    }
    let recomputes = needs_grad && !(stores && (options.in_place || options.overwrite_logits));
    // The caller's own view is kept unless it may be overwritten, so that no copy of it lingers.
    let kept_logits = if options.overwrite_logits { &matrix } else { logits };
    let saved = Saved {
        stored: Mutex::new(gradient.as_ref().map(Tensor::save)),
        inputs: recomputes.then(|| [kept_logits.save(), target.save()]),
        spent: AtomicBool::new(false),
        shape: logits.shape().into(),
        divisor,
        options: options.clone(),
    };
    Ok((loss, saved))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        if self.spent.load(Ordering::Relaxed) {
            return Err(Error::Spent { op: OP });
        }
        self.inputs.iter().flatten().chain(&*self.stored.lock()).try_for_each(|saved| saved.check(OP))
    }
}

/// The gradient of the logits. `upstream` has the loss's shape, in any float dtype.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<Tensor> {
    let (check, options) = (ctx.begin("cross_entropy_backward", upstream), &saved.options);
    let row_shape = &saved.shape[..saved.shape.len() - 1];
    check.float("upstream", upstream)?;
    check.shape("upstream", upstream, if options.reduction == Reduction::None { row_shape } else { &[] })?;
    saved.check()?;
    if options.in_place && saved.spent.swap(true, Ordering::Relaxed) {
        return Err(Error::Spent { op: OP });
    }
    // With the logits gone, the stored gradient is all that a later backward has.
    let keeps_stored = options.overwrite_logits && !options.in_place;
    let stored = if keeps_stored { saved.stored.lock().clone() } else { saved.stored.lock().take() };
    let gradient = match (stored.map(|stored| stored.get(ctx, OP)).transpose()?, &saved.inputs) {
        (Some(stored), _) if keeps_stored => mul_as(ctx, &stored, upstream, stored.dtype())?,
        (Some(stored), _) => mul_assign(ctx, &stored, upstream).map(|()| stored)?,
        (None, Some([logits, target])) => {
            let (logits, target) = (as_matrix(ctx, &logits.get(ctx, OP)?, 1)?, target.get(ctx, OP)?);
            let gradient = gradient_buffer(ctx, &logits, options.overwrite_logits && options.in_place)?;
            let upstream = cast(ctx, upstream, DType::F32)?;
            let (ignore_index, divisor) = (options.ignore_index, &saved.divisor);
            Pass {
                logits: &logits,
                target: &target,
                ignore_index,
                divisor,
                losses: None,
                gradient: Some(&gradient),
                upstream: Some(&upstream),
            }
            .run(ctx)?;
            gradient
        }
        (None, None) => {
            return Err(Error::argument(OP, "saved", "from a forward without `needs_grad`", "one with it"));
        }
    };
    reshape(ctx, &gradient, &saved.shape)
}

/// What each row's loss is divided by. On the CPU this also checks the targets, before anything is written.
fn divisor(ctx: &Context, target: &Tensor, classes: usize, options: &Options) -> Result<Scalar> {
    let counts = options.divisor.is_none() && options.reduction == Reduction::Mean;
    let kept = match ctx.backend() {
        Backend::Cpu => Some(Scalar::Host(cpu::count_kept(target, classes, options.ignore_index)? as f32)),
        Backend::Cuda(stream) => counts
            .then(|| cuda::count_kept(ctx, stream, target, options.ignore_index))
            .transpose()?
            .map(Scalar::Device),
    };
    Ok(match &options.divisor {
        // Copied, since the caller may reuse the tensor before backward.
        Some(Scalar::Device(divisor)) => Scalar::Device(cast(ctx, divisor, DType::F32)?),
        Some(divisor) => divisor.clone(),
        None => kept.filter(|_| counts).unwrap_or(Scalar::Host(1.0)),
    })
}

fn gradient_buffer(ctx: &Context, logits: &Tensor, may_overwrite: bool) -> Result<Tensor> {
    if may_overwrite && !logits.may_overlap() { Ok(logits.clone()) } else { ctx.empty_like(logits) }
}

impl Pass<'_> {
    fn run(&self, ctx: &Context) -> Result<()> {
        match ctx.backend() {
            _ if self.logits.numel() == 0 => Ok(()),
            Backend::Cpu => cpu::run(ctx, self),
            Backend::Cuda(stream) => cuda::run(stream, self),
        }
    }
}
