//! The loss of logits that the caller holds.
//!
//! Where it can, forward reads the logits once and stores the gradient, and backward hands it over.
//! Otherwise forward only reads, and backward computes the gradient.

use std::sync::atomic::{AtomicBool, Ordering};

use backfuse_elementwise::{aligned_rows, as_matrix, cast, contiguous, mul_as, mul_assign, reshape};
use backfuse_shard::xent::Attributes;
use backfuse_tensor::{Check, Context, DType, Dims, Error, Result, SavedTensor, Tensor};
use parking_lot::Mutex;

use crate::{
    Extras, Options, Returns,
    criterion::{Call, Criterion},
    rows::Pass,
};

const OP: &str = "cross_entropy";

/// What [`backward`] needs.
pub struct Saved {
    criterion: Criterion,
    /// The gradient for an upstream value of 1.
    stored: Mutex<Option<SavedTensor>>,
    /// With their classes last, to compute the gradient from when none is stored.
    logits: Option<SavedTensor>,
    /// What the ranks told each other, so that backward need not ask again.
    gathered: Option<Tensor>,
    spent: AtomicBool,
    class_axis: usize,
}

/// The loss of `logits` against `target`: integer classes, in the logits' shape without the class axis, or
/// float soft labels in the logits' shape. `needs_grad` says whether backward may follow.
pub fn forward(
    ctx: &Context,
    logits: &Tensor,
    target: &Tensor,
    options: &Options,
    returns: Returns,
    needs_grad: bool,
) -> Result<(Tensor, Extras, Saved)> {
    let check = ctx.begin(OP, logits);
    let class_axis = Attributes { axis: options.axis, ..Default::default() }.class_axis(logits.rank());
    let call = class_axis.clone().and_then(|axis| describe(ctx, &check, [logits, target], axis, returns));
    let (criterion, class_axis) = (Criterion::new(ctx, &check, options, call)?, class_axis?);
    let (logits, loss_dtype) =
        (classes_last(logits, class_axis)?, options.loss_dtype.unwrap_or(logits.dtype()));

    let (matrix, results) = (as_matrix(ctx, &logits, 1)?, criterion.empty_results(ctx)?);
    let stores = needs_grad && criterion.can_store_gradient(logits.dtype());
    let gradient = stores.then(|| gradient_buffer(ctx, &matrix, options.overwrite_logits)).transpose()?;
    let softmax = returns.softmax.then(|| ctx.empty(matrix.shape(), loss_dtype)).transpose()?;
    let pass = Pass {
        results: Some(&results),
        gradient: gradient.as_ref(),
        softmax: softmax.as_ref(),
        ..Pass::over(&criterion, &matrix)
    };
    let gathered = pass.run(ctx)?;
    let (loss, extras) = criterion.reduce(ctx, results, loss_dtype)?;

    if needs_grad && options.overwrite_logits {
        // Now, even if the write comes later or never: an op that saved the logits must refuse up front.
        logits.mark_written();
    }
    let recomputes = needs_grad && !(stores && (options.in_place || options.overwrite_logits));
    // The caller's own view is kept unless it may be overwritten, so that no copy of it lingers.
    let logits = recomputes.then(|| if options.overwrite_logits { &matrix } else { &logits }.save());
    let stored = Mutex::new(gradient.as_ref().map(Tensor::save));
    let saved = Saved { criterion, stored, logits, gathered, spent: AtomicBool::new(false), class_axis };
    let softmax = softmax.map(|softmax| saved.in_callers_shape(ctx, &softmax)).transpose()?;
    Ok((loss, Extras { softmax, ..extras }, saved))
}

fn describe(
    ctx: &Context,
    check: &Check,
    [logits, target]: [&Tensor; 2],
    class_axis: usize,
    returns: Returns,
) -> Result<Call> {
    check.float("logits", logits)?;
    let mut token_shape = Dims::from(logits.shape());
    let classes = token_shape.remove(class_axis);
    check.require(classes > 0, "logits", logits, "at least one class")?;
    let labels = if target.dtype().is_float() {
        check.require(
            target.has_shape(logits.shape()),
            "target",
            target,
            "integer classes, or floats in the logits' shape",
        )?;
        // Dense and aligned, so that kernels can cut their rows as they cut the logits'.
        let flat =
            aligned_rows(ctx, &reshape(ctx, &classes_last(target, class_axis)?, &[target.numel()])?, 8)?;
        let flat = if flat.shares_storage(logits) { cast(ctx, &flat, flat.dtype())? } else { flat };
        flat.view(&[target.numel() / classes, classes])?
    } else {
        check.indices("target", target)?;
        check.shape("target", target, &token_shape)?;
        contiguous(ctx, target)?
    };
    Ok(Call {
        labels,
        token_shape,
        classes,
        dtype: logits.dtype(),
        returns,
        temperature: None,
        layer: [0; 5],
    })
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        if self.spent.load(Ordering::Relaxed) {
            return Err(Error::Spent { op: OP });
        }
        let inputs = self.logits.iter().flat_map(|logits| [logits, &self.criterion.labels]);
        inputs.chain(&*self.stored.lock()).try_for_each(|saved| saved.check(OP))
    }

    fn in_callers_shape(&self, ctx: &Context, matrix: &Tensor) -> Result<Tensor> {
        let (tokens, mut order) =
            (&self.criterion.token_shape, Dims::from_iter(0..self.criterion.token_shape.len()));
        order.insert(self.class_axis, tokens.len());
        reshape(ctx, matrix, &[tokens, &matrix.shape()[1..]].concat())?.permute(&order)
    }
}

/// The gradient of the logits. `upstream` has the loss's shape, in any float dtype.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor) -> Result<Tensor> {
    let (check, options) = (ctx.begin("cross_entropy_backward", upstream), &saved.criterion.options);
    saved.criterion.check_upstream(&check, upstream)?;
    saved.check()?;
    if options.in_place && saved.spent.swap(true, Ordering::Relaxed) {
        return Err(Error::Spent { op: OP });
    }
    // With the logits gone, the stored gradient is all that a later backward has.
    let keeps_stored = options.overwrite_logits && !options.in_place;
    let stored = if keeps_stored { saved.stored.lock().clone() } else { saved.stored.lock().take() };
    let gradient = match (stored.map(|stored| stored.get(ctx, OP)).transpose()?, &saved.logits) {
        (Some(stored), _) if keeps_stored => mul_as(ctx, &stored, upstream, stored.dtype())?,
        (Some(stored), _) => mul_assign(ctx, &stored, upstream).map(|()| stored)?,
        (None, Some(logits)) => {
            let (logits, upstream) =
                (as_matrix(ctx, &logits.get(ctx, OP)?, 1)?, cast(ctx, upstream, DType::F32)?);
            let gradient = gradient_buffer(ctx, &logits, options.overwrite_logits && options.in_place)?;
            let (upstream, gathered) = ([Some(&upstream), None], saved.gathered.as_ref());
            Pass { gradient: Some(&gradient), upstream, gathered, ..Pass::over(&saved.criterion, &logits) }
                .run(ctx)?;
            gradient
        }
        (None, None) => {
            return Err(Error::argument(OP, "saved", "from a forward without `needs_grad`", "one with it"));
        }
    };
    saved.in_callers_shape(ctx, &gradient)
}

fn classes_last(tensor: &Tensor, class_axis: usize) -> Result<Tensor> {
    tensor
        .permute(&Dims::from_iter((0..tensor.rank()).filter(|&axis| axis != class_axis).chain([class_axis])))
}

fn gradient_buffer(ctx: &Context, logits: &Tensor, may_overwrite: bool) -> Result<Tensor> {
    if may_overwrite && !logits.may_overlap() { Ok(logits.clone()) } else { ctx.empty_like(logits) }
}
