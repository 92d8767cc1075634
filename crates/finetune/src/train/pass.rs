//! Forward and backward of one micro-batch.

use anyhow::Result;
use backfuse::{BackwardOptions, Context, DType, Replay, Tensor, ops::elementwise::copy};

use crate::{
    data::Batch,
    model::{Inputs, Loader, Model, Recompute},
};

/// What all the micro-batches of a step share. The tensors are single f32 on the device, which keep their addresses
/// from step to step.
pub struct Pass {
    /// The predicted tokens of all micro-batches of all ranks.
    pub divisor: Tensor,
    /// Multiplies the gradients, but not the loss.
    pub loss_scale: Tensor,
    loss: Tensor,
    recompute: Recompute,
    loader: Loader,
    /// For batches of one shape. Packed ones each need other launches for attention.
    replay: Option<(Inputs, Replay)>,
}

impl Pass {
    /// The caller fills in the two numbers.
    pub fn new(ctx: &Context, recompute: Recompute) -> Result<Pass> {
        let number = || ctx.empty(&[], DType::F32);
        Ok(Pass {
            divisor: number()?,
            loss_scale: number()?,
            loss: number()?,
            recompute,
            loader: Loader::default(),
            replay: None,
        })
    }

    /// Queues the addition of the batch's gradients to the main ones. Returns its part of the step's mean loss,
    /// which the next run overwrites.
    pub fn run(&mut self, model: &Model, batch: &Batch) -> Result<Tensor> {
        let (device, inputs) = (self.loss.device(), self.loader.load(model, batch)?);
        let differentiate = |inputs: &Inputs| {
            let loss = model.loss_of(inputs, Some(self.divisor.clone().into()), self.recompute)?;
            loss.backward_with(&self.loss_scale, BackwardOptions::default())?;
            anyhow::Ok(copy(&Context::current(device)?, &self.loss, loss.value())?)
        };
        let last =
            self.replay.take().filter(|(held, _)| batch.lengths.is_none() && held.ids.shape() == batch.shape);
        if batch.lengths.is_some() {
            return differentiate(&inputs).map(|()| self.loss.clone());
        }
        if let Some((held, _)) = &last {
            let ctx = Context::current(device)?;
            copy(&ctx, &held.ids, &inputs.ids).and(copy(&ctx, &held.targets, &inputs.targets))?;
        }
        let (held, replay) = self.replay.insert(last.unwrap_or_else(|| (inputs, Replay::default())));
        replay.run(device, || differentiate(held)).map(|()| self.loss.clone())
    }
}
