//! What a step saw, and how that reaches the host without holding up the device.

use anyhow::{Result, ensure};
use backfuse::{
    Context, DType, Device, Tensor,
    ops::elementwise::{accumulate, copy, fill, full, realize},
};

/// What a step saw before it updated the weights. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct StepReport {
    /// The mean over the step's predicted tokens.
    pub loss: f32,
    /// Over all trained weights, before clipping.
    pub grad_norm: f32,
    /// What any rank asked for.
    pub requests: Requests,
}

/// Wishes that all ranks must act on after the same step. They travel with its loss.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requests {
    /// For a checkpoint.
    pub save: bool,
    /// For the run to stop.
    pub stop: bool,
}

/// The report of a step that may still be running.
#[must_use = "a loss that is not finite shows only in the report"]
pub struct Pending {
    stream: Context,
    numbers: Tensor,
}

impl Pending {
    /// Waits for this step, but not for the next. Fails if its loss or gradient was not finite.
    pub fn wait(self) -> Result<StepReport> {
        let report @ StepReport { loss, grad_norm, .. } = self.read()?;
        ensure!(
            loss.is_finite() && grad_norm.is_finite(),
            "the loss is {loss} and the gradient's norm {grad_norm}; try a lower --lr or another --dtype"
        );
        Ok(report)
    }

    pub(super) fn read(&self) -> Result<StepReport> {
        let numbers = self.stream.scope(|| self.numbers.to_vec::<f32>())?;
        let requests = Requests { save: numbers[SAVE] > 0.0, stop: numbers[STOP] > 0.0 };
        Ok(StepReport { loss: numbers[LOSS], grad_norm: numbers[NORM], requests })
    }
}

const LOSS: usize = 0;
const SAVE: usize = 1;
const STOP: usize = 2;
const NORM: usize = 3;

/// A report in the making, on the device.
pub(super) struct Tally {
    /// Ranks sum these.
    pub numbers: Tensor,
    /// They take turns, since reading on one stream would also wait for the next step's copy.
    streams: [Context; 2],
}

impl Tally {
    pub fn new(device: Device) -> Result<Tally> {
        let numbers = full(&Context::current(device)?, &[NORM + 1], DType::F32, 0.0)?;
        Ok(Tally { numbers, streams: [Context::with_new_stream(device)?, Context::with_new_stream(device)?] })
    }

    pub fn start(&self, ctx: &Context, requests: Requests) -> Result<()> {
        fill(ctx, &self.numbers, 0.0)?;
        let mut asked =
            [(SAVE, requests.save), (STOP, requests.stop)].into_iter().filter(|&(_, is_asked)| is_asked);
        Ok(asked.try_for_each(|(at, _)| fill(ctx, &self.numbers.narrow(0, at, 1)?, 1.0))?)
    }

    pub fn add_loss(&self, ctx: &Context, loss: &Tensor) -> Result<()> {
        Ok(accumulate(ctx, &self.numbers.narrow(0, LOSS, 1)?, loss)?)
    }

    pub fn finish(&mut self, ctx: &Context, grad_norm: &Tensor) -> Result<Pending> {
        copy(ctx, &self.numbers.narrow(0, NORM, 1)?, grad_norm)?;
        self.streams.reverse();
        let stream = self.streams[0].clone();
        Ok(Pending { numbers: realize(&stream, &self.numbers)?, stream })
    }
}
