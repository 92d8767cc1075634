//! Training steps and evaluation.

use anyhow::{Result, bail};
use backfuse::{
    AdamW, AdamWOptions, BackwardOptions, Context, DType, Tensor, Var, no_grad, ops::elementwise,
};

use crate::{
    data::{Batch, Corpus},
    model::Model,
};

/// Gradients are clipped to this norm, as transformers' Trainer does by default.
const LARGEST_GRAD_NORM: f32 = 1.0;

/// Small f16 gradients would underflow unless the loss were scaled up. An overflow halves this.
const FIRST_F16_LOSS_SCALE: f32 = 4096.0;

/// The tokens that one forward pass of an evaluation takes, unless a single window is longer.
const EVALUATED_AT_ONCE: usize = 2048;

/// AdamW over a model's adapter, or over all its weights if it has none. Gradients are summed in f32.
pub struct Trainer {
    /// The model.
    pub model: Model,
    parameters: Vec<Var>,
    optimiser: AdamW,
    loss_scale: f32,
}

/// What a step saw before it updated the weights.
#[derive(Clone, Copy, Debug)]
pub struct StepReport {
    /// The batch's mean loss.
    pub loss: f32,
    /// Over all trained weights, before clipping.
    pub grad_norm: f32,
}

impl Trainer {
    /// Unfreezes what is to be trained.
    pub fn new(mut model: Model, lr: f32) -> Result<Trainer> {
        let parameters =
            model.lora.as_mut().map_or(&mut model.weights, |lora| &mut lora.weights).unfreeze()?;
        for parameter in &parameters {
            parameter.set_main_grad(
                Var::full(parameter.shape(), 0.0, DType::F32, parameter.device())?.value().clone(),
            )?;
        }
        let optimiser =
            AdamW::new(&parameters, AdamWOptions { lr: lr.into(), weight_decay: 0.0, ..Default::default() })?;
        let loss_scale = if parameters[0].dtype() == DType::F16 { FIRST_F16_LOSS_SCALE } else { 1.0 };
        Ok(Trainer { model, parameters, optimiser, loss_scale })
    }

    /// One update. If the loss or the gradient is not finite, it fails and the weights stay as they were.
    pub fn step(&mut self, batch: &Batch) -> Result<StepReport> {
        loop {
            let report @ StepReport { loss, grad_norm } = self.differentiate(batch)?;
            if loss.is_finite() && grad_norm.is_finite() {
                self.optimiser.options.grad_scale =
                    ((LARGEST_GRAD_NORM / grad_norm).min(1.0) / self.loss_scale).into();
                self.optimiser.step()?;
                return Ok(report);
            }
            if !loss.is_finite() || self.loss_scale <= 1.0 {
                bail!(
                    "the loss is {loss} and the gradient's norm {grad_norm}; try a lower --lr or another --dtype"
                );
            }
            self.loss_scale /= 2.0;
        }
    }

    fn differentiate(&self, batch: &Batch) -> Result<StepReport> {
        self.optimiser.zero_grad()?;
        let loss = self.model.loss(batch)?;
        let ctx = Context::current(loss.device())?;
        loss.backward_with(
            &Tensor::from_slice(&[self.loss_scale], &[], loss.device())?,
            BackwardOptions::default(),
        )?;
        let squares = elementwise::full(&ctx, &[], DType::F32, 0.0)?;
        for grad in self.parameters.iter().filter_map(Var::grad) {
            elementwise::accumulate(&ctx, &squares, &elementwise::sum_of_squares(&ctx, &grad)?)?;
        }
        Ok(StepReport { loss: loss.item()?, grad_norm: squares.item()?.sqrt() / self.loss_scale })
    }
}

/// The mean loss over the corpus's predicted tokens, and their number. `progress` is told how many windows
/// each pass took.
pub fn evaluate(model: &Model, corpus: &Corpus, mut progress: impl FnMut(usize)) -> Result<(f64, usize)> {
    let per_batch = (EVALUATED_AT_ONCE / corpus.batch(0..0).shape[1]).max(1);
    let (mut total, mut tokens) = (0.0, 0);
    for first in (0..corpus.rows()).step_by(per_batch) {
        let batch = corpus.batch(first..corpus.rows().min(first + per_batch));
        total += f64::from(no_grad(|| model.loss(&batch))?.item()?) * batch.tokens() as f64;
        tokens += batch.tokens();
        progress(batch.shape[0]);
    }
    Ok((total / tokens as f64, tokens))
}
