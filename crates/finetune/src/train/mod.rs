//! Training steps and evaluation.

mod evaluate;
mod pass;
mod report;

pub use evaluate::evaluate;
pub use report::{Pending, Requests, StepReport};

pub use crate::model::Recompute;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use backfuse::{
    AdamWOptions, Context, DType, Device, FlatAdamW, Tensor, Var,
    ops::elementwise::{fill, full},
    shard::Collectives,
};

use self::{pass::Pass, report::Tally};
use crate::{data::Batch, model::Model};

/// Small f16 gradients would underflow unless the loss were scaled up. An overflow halves this.
const FIRST_F16_LOSS_SCALE: f32 = 4096.0;

/// How to train. The defaults are those of transformers' Trainer.
#[derive(Clone)]
pub struct Options {
    /// Spares norms' weights and biases.
    pub weight_decay: f32,
    /// Gradients are clipped to this norm.
    pub largest_norm: f32,
    /// What backward computes again.
    pub recompute: Recompute,
    /// The data-parallel ranks, which all start from the same weights.
    pub group: Option<Arc<dyn Collectives>>,
}

impl Default for Options {
    fn default() -> Options {
        Options { weight_decay: 0.0, largest_norm: 1.0, recompute: Recompute::None, group: None }
    }
}

/// AdamW over a model's adapter, or over all its weights if it has none. Gradients are summed in f32.
pub struct Trainer {
    /// The model.
    pub model: Model,
    /// What this rank asks of all, in the reports of the steps to come.
    pub requests: Requests,
    /// Of the trained weights, in the optimiser's order.
    names: Vec<String>,
    optimiser: FlatAdamW,
    group: Option<Arc<dyn Collectives>>,
    pass: Pass,
    tally: Tally,
    lr: Tensor,
    loss_scale: f32,
}

impl Trainer {
    /// Unfreezes what is to be trained.
    pub fn new(mut model: Model, options: Options) -> Result<Trainer> {
        let Options { weight_decay, largest_norm, recompute, group } = options;
        let trained = trained(&mut model);
        let is_f16 = trained.values().any(|weight| weight.dtype() == DType::F16);
        let mut optimiser =
            FlatAdamW::new(trained.values_mut(), AdamWOptions { weight_decay, ..Default::default() })?;
        let device = optimiser.grads().device();
        // The blocks that the weights came in would hardly be used again.
        device.release_idle_memory()?;
        let number = || full(&Context::current(device)?, &[], DType::F32, 0.0);
        let lr = number()?;
        (optimiser.options.lr, optimiser.largest_norm) = (lr.clone().into(), largest_norm);
        Ok(Trainer {
            names: trained.keys().cloned().collect(),
            model,
            requests: Requests::default(),
            optimiser,
            group,
            pass: Pass::new(&Context::current(device)?, recompute)?,
            tally: Tally::new(device)?,
            lr,
            loss_scale: if is_f16 { FIRST_F16_LOSS_SCALE } else { 1.0 },
        })
    }

    /// Queues one update from the mean loss over all `batches`. Every rank is given the same ones, and runs its
    /// share. If the gradient is not finite, the weights stay as they were. Only f16 waits for the device.
    pub fn step(&mut self, batches: &[Batch], lr: f32) -> Result<Pending> {
        loop {
            let pending = self.attempt(batches, lr)?;
            let overflowed = |report: StepReport| report.loss.is_finite() && !report.grad_norm.is_finite();
            if self.loss_scale <= 1.0 || !overflowed(pending.read()?) {
                return Ok(pending);
            }
            self.loss_scale /= 2.0;
        }
    }

    fn attempt(&mut self, batches: &[Batch], lr: f32) -> Result<Pending> {
        let (ctx, (rank, ranks)) = (Context::current(self.device())?, self.place());
        // Counted on the host, which has every rank's batches, so that no rank waits for another's count.
        let predicted = batches.iter().map(Batch::tokens).sum::<usize>().max(1);
        fill(&ctx, &self.pass.divisor, predicted as f32)?;
        fill(&ctx, &self.pass.loss_scale, self.loss_scale)?;
        fill(&ctx, &self.lr, lr)?;
        self.optimiser.options.grad_scale = self.loss_scale.recip().into();
        self.tally.start(&ctx, self.requests)?;
        for batch in batches.iter().skip(rank).step_by(ranks) {
            self.tally.add_loss(&ctx, &self.pass.run(&self.model, batch)?)?;
        }
        if let Some(group) = &self.group {
            group.all_reduce_in_place(&ctx, self.optimiser.grads())?;
            group.all_reduce_in_place(&ctx, &self.tally.numbers)?;
        }
        self.tally.finish(&ctx, &self.optimiser.step()?)
    }

    /// Whether a step has ended by the time [`Trainer::step`] returns, so that queueing the next gains nothing.
    pub fn waits(&self) -> bool {
        self.device() == Device::Cpu || self.loss_scale > 1.0
    }

    /// The trained model, frozen again, without its gradients and the optimiser's state.
    pub fn into_model(mut self) -> Model {
        trained(&mut self.model).values_mut().for_each(|weight| *weight = weight.detach());
        self.model
    }

    /// Where the model is.
    pub fn device(&self) -> Device {
        self.lr.device()
    }

    /// What multiplies the loss before backward; 1 but in f16.
    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    /// The optimiser's own f32 tensors by name: `master/`, `mean/` and `mean_square/` before each trained weight's.
    pub fn state(&self) -> Result<Vec<(String, Tensor)>> {
        let named = |(name, parts): (&String, [Tensor; 3])| {
            ["master", "mean", "mean_square"].map(|part| format!("{part}/{name}")).into_iter().zip(parts)
        };
        Ok(self.names.iter().zip(self.optimiser.state()?).flat_map(named).collect())
    }

    /// Continues from what has been written into [`Trainer::state`].
    pub fn resume(&mut self, steps_taken: usize, loss_scale: f32) -> Result<()> {
        self.loss_scale = loss_scale;
        Ok(self.optimiser.resume(steps_taken)?)
    }

    /// This rank, and the number of ranks.
    pub fn place(&self) -> (usize, usize) {
        self.group.as_ref().map_or((0, 1), |group| (group.rank(), group.size()))
    }
}

fn trained(model: &mut Model) -> &mut BTreeMap<String, Var> {
    &mut model.lora.as_mut().map_or(&mut model.weights, |lora| &mut lora.weights).0
}
