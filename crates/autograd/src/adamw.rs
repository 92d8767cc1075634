//! AdamW over trainable leaves.

use std::collections::HashSet;

use backfuse_elementwise::{accumulate, full};
use backfuse_optim::{Options, State, adamw};
use backfuse_tensor::{Context, DType, Error, Result, Tensor};

use crate::Var;

/// The AdamW optimiser, with f32 master weights for 16-bit parameters.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let weight = Var::from_slice(&[1.0f32], &[1], Cpu)?.trainable()?;
/// let options = AdamWOptions { lr: 0.1.into(), weight_decay: 0.0, ..Default::default() };
/// let mut optimiser = AdamW::new(&[weight.clone()], options)?;
/// weight.mul(&weight)?.backward()?;
/// optimiser.step()?;
/// assert!((weight.item()? - 0.9).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub struct AdamW {
    /// May be changed between steps.
    pub options: Options,
    parameters: Vec<(Var, State)>,
    /// The number of each parameter's next step. On the device, so that a step skipped there is not counted.
    steps: Tensor,
    one: Tensor,
}

impl AdamW {
    /// `parameters` are distinct trainable leaves on one device.
    pub fn new(parameters: &[Var], options: Options) -> Result<AdamW> {
        let first = parameters
            .first()
            .ok_or_else(|| Error::argument("adamw", "parameters", "empty", "at least one"))?;
        let (ctx, mut seen) = (Context::current(first.device())?, HashSet::new());
        let with_state = |parameter: &Var| match seen.insert(std::ptr::from_ref(parameter.leaf("adamw")?)) {
            true => Ok((parameter.clone(), State::new(&ctx, parameter.value())?)),
            false => Err(Error::argument(
                "adamw",
                "parameters",
                format_args!("listing {parameter:?} twice"),
                "a tied weight once",
            )),
        };
        Ok(AdamW {
            options,
            parameters: parameters.iter().map(with_state).collect::<Result<_>>()?,
            steps: full(&ctx, &[parameters.len()], DType::F32, 1.0)?,
            one: full(&ctx, &[], DType::F32, 1.0)?,
        })
    }

    /// Updates, in place, every parameter that has a gradient.
    pub fn step(&mut self) -> Result<()> {
        let ctx = Context::current(self.steps.device())?;
        let mut updated = Vec::new();
        for (index, (parameter, state)) in self.parameters.iter().enumerate() {
            if let Some(grad) = parameter.grad() {
                adamw(
                    &ctx,
                    parameter.value(),
                    &grad,
                    state,
                    &self.steps.narrow(0, index, 1)?.into(),
                    &self.options,
                )?;
                updated.push(index);
            }
        }
        updated
            .chunk_by(|a, b| a + 1 == *b)
            .try_for_each(|run| accumulate(&ctx, &self.steps.narrow(0, run[0], run.len())?, &self.one))
    }

    /// Calls [`Var::zero_grad`] on every parameter.
    pub fn zero_grad(&self) -> Result<()> {
        self.parameters.iter().try_for_each(|(parameter, _)| parameter.zero_grad())
    }
}
