//! All that a loss needs but the logits, checked and prepared once for every pass over them.

use backfuse_elementwise::{Function, cast, div, sum_to};
use backfuse_tensor::{Check, Context, DType, Dims, Result, SavedTensor, Scalar, Tensor};

use crate::{Extras, Options, Reduction, Returns, classes::Classes, tokens};

/// What a member of the family has found out about its arguments.
pub(crate) struct Call {
    /// Contiguous: a class for each token, or `[tokens, classes]` of floats.
    pub labels: Tensor,
    pub token_shape: Dims,
    /// This rank's.
    pub classes: usize,
    /// The logits'.
    pub dtype: DType,
    pub returns: Returns,
    /// If set, it divides the logits, and the results are log-probabilities and entropies.
    pub temperature: Option<f32>,
    /// The fused loss's sizes and choices, on which the sequence of its collectives depends.
    pub layer: [usize; 5],
}

pub(crate) struct Criterion {
    pub op: &'static str,
    /// With its own contiguous f32 copy of `weight`.
    pub options: Options,
    pub returns: Returns,
    pub temperature: Option<f32>,
    pub labels: SavedTensor,
    pub token_shape: Dims,
    pub classes: Classes,
    /// What the cross entropy is divided by, and the z-loss.
    pub divisors: [Scalar; 2],
    /// The number of tokens that are not ignored, if anything needed it.
    pub kept: Option<Scalar>,
}

/// One number for each token, contiguous.
pub(crate) struct Results {
    pub losses: Tensor,
    pub z_losses: Option<Tensor>,
    pub hits: Option<Tensor>,
    pub entropies: Option<Tensor>,
    pub predicted: Option<Tensor>,
}

impl Criterion {
    /// On the CPU this also checks the targets, before anything is written.
    pub fn new(ctx: &Context, check: &Check, options: &Options, call: Result<Call>) -> Result<Criterion> {
        let call = call.and_then(|call| {
            let tokens = call.token_shape.iter().product::<usize>();
            check.option(
                tokens < 1 << 31,
                "target",
                format_args!("of {tokens} tokens"),
                "fewer than 2^31",
            )?;
            options.check(check, call.returns, call.dtype, call.labels.dtype().is_float()).map(|()| call)
        });
        let (op, mut options) = (check.op(), options.clone());
        let (Call { labels, token_shape, returns, temperature, .. }, classes) =
            Classes::agree(ctx, op, &options, call)?;
        // Tensors are copied, since the caller may reuse them before backward.
        if let Some(weight) = &mut options.weight {
            check.shape("weight", weight, &[classes.all])?;
            *weight = cast(ctx, weight, DType::F32)?;
        }
        if let Some(Scalar::Device(divisor)) = &mut options.divisor {
            *divisor = cast(ctx, divisor, DType::F32)?;
        }

        let is_mean = options.divisor.is_none() && options.reduction == Reduction::Mean;
        let tally = match labels.dtype().is_float() {
            true => Some([0, 1].map(|_| Scalar::Host(labels.shape()[0] as f32))),
            false => {
                tokens::tally(ctx, op, &labels, classes.all, &options, is_mean || returns.token_accuracy)?
            }
        };
        let divisors = match (&tally, &options.divisor) {
            // The logarithm of a probability is minus its cross entropy.
            _ if temperature.is_some() => [(-1.0).into(), 1.0.into()],
            (Some(tally), _) if is_mean => tally.clone(),
            (_, divisor) => [0, 1].map(|_| divisor.clone().unwrap_or(1.0.into())),
        };
        let (labels, kept) = (labels.save(), tally.map(|[_, kept]| kept));
        Ok(Criterion { op, options, returns, temperature, labels, token_shape, classes, divisors, kept })
    }

    pub fn tokens(&self) -> usize {
        self.token_shape.iter().product()
    }

    /// The part of a label that smoothing gives to every class.
    pub fn even_share(&self) -> f32 {
        self.options.label_smoothing / self.classes.all as f32
    }

    /// One over the temperature.
    pub fn sharpness(&self) -> f32 {
        self.temperature.map_or(1.0, f32::recip)
    }

    pub fn predicts(&self) -> bool {
        self.returns.token_accuracy || self.returns.predicted_tokens
    }

    /// Whether forward can make the gradient. With an upstream value for each token it would not help, and
    /// f16 would underflow without its loss scale.
    pub fn can_store_gradient(&self, logits: DType) -> bool {
        self.options.reduction != Reduction::None && logits != DType::F16
    }

    /// Requires a float tensor of the loss's shape.
    pub fn check_upstream(&self, check: &Check, upstream: &Tensor) -> Result<()> {
        check.float("upstream", upstream)?;
        check.shape(
            "upstream",
            upstream,
            if self.options.reduction == Reduction::None { &self.token_shape } else { &[] },
        )
    }

    pub fn empty_results(&self, ctx: &Context) -> Result<Results> {
        let empty = |wanted: bool, dtype| wanted.then(|| ctx.empty(&self.token_shape, dtype)).transpose();
        Ok(Results {
            losses: ctx.empty(&self.token_shape, DType::F32)?,
            z_losses: empty(self.returns.z_loss, DType::F32)?,
            hits: empty(self.returns.token_accuracy, DType::F32)?,
            entropies: empty(self.temperature.is_some(), DType::F32)?,
            predicted: empty(self.returns.predicted_tokens, DType::I64)?,
        })
    }

    /// The loss in `dtype`, and the extras but the softmax.
    pub fn reduce(&self, ctx: &Context, results: Results, dtype: DType) -> Result<(Tensor, Extras)> {
        let is_reduced = self.options.reduction != Reduction::None;
        let reduce = |values: Tensor| match is_reduced {
            true => sum_to(ctx, &values, &[], dtype),
            false if dtype == DType::F32 => Ok(values),
            false => cast(ctx, &values, dtype),
        };
        let accuracy = |hits: Tensor| match &self.kept {
            Some(kept) if is_reduced => {
                let kept = match kept {
                    Scalar::Host(kept) => backfuse_elementwise::full(ctx, &[], DType::F32, *kept)?,
                    Scalar::Device(kept) => kept.view(&[])?,
                };
                div(
                    ctx,
                    &sum_to(ctx, &hits, &[], DType::F32)?,
                    &Function::Clamp(1.0, f32::INFINITY).forward(ctx, &kept)?,
                )
            }
            _ => Ok(hits),
        };
        let extras = Extras {
            z_loss: results.z_losses.map(reduce).transpose()?,
            token_accuracy: results.hits.map(accuracy).transpose()?,
            predicted_tokens: results.predicted,
            softmax: None,
        };
        Ok((reduce(results.losses)?, extras))
    }
}
