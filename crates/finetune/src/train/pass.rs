//! Forward and backward of one micro-batch.

use anyhow::Result;
use backfuse::{
    BackwardOptions, Context, DType, Tensor,
    ops::elementwise::{div, full, mul},
};

use crate::{data::Batch, model::Model};

/// What backward computes again, so that forward need not keep it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Recompute {
    /// Nothing
    #[default]
    None,
    /// Activations that take no matrix product
    Cheap,
    /// Each layer from its input: activation checkpointing
    Layers,
}

/// What all the micro-batches of a step share. The tensors are single f32 on the device, which keep their addresses
/// from step to step.
pub struct Pass {
    /// What backward computes again.
    pub recompute: Recompute,
    /// The predicted tokens of all micro-batches of all ranks.
    pub divisor: Tensor,
    /// Multiplies the gradients, but not the loss.
    pub loss_scale: Tensor,
}

impl Pass {
    /// Queues the addition of the batch's gradients to the main ones. Returns its part of the step's mean loss.
    pub fn run(&mut self, model: &Model, batch: &Batch) -> Result<Tensor> {
        let (ctx, loss) = (Context::current(self.divisor.device())?, model.loss(batch)?);
        let share = div(&ctx, &full(&ctx, &[], DType::F32, batch.tokens() as f32)?, &self.divisor)?;
        loss.backward_with(&mul(&ctx, &share, &self.loss_scale)?, BackwardOptions::default())?;
        Ok(mul(&ctx, loss.value(), &share)?)
    }
}
