//! AdamW over parameters that lie side by side in one buffer.

use backfuse_elementwise::{accumulate, add, cast, copy, fill, full};
use backfuse_optim::{Options, State, adamw_and_zero_grad, clip};
use backfuse_tensor::{Context, DType, Error, Result, Tensor};

use crate::Var;

/// Each parameter starts at a multiple of this many bytes, as a fresh allocation on a GPU does.
const ALIGNMENT: usize = 256;

/// AdamW with clipping, whose step takes the same few launches for any number of parameters, and never waits for
/// the device. Weight decay spares vectors, such as norms' weights and biases.
///
/// ```
/// # use backfuse::*;
/// let mut weight = Var::full(&[2, 2], 1.0, DType::Bf16, Device::Cpu)?;
/// let mut optimiser = FlatAdamW::new([&mut weight], Default::default())?;
/// optimiser.largest_norm = 1.0;
/// weight.sum()?.backward()?;
/// assert_eq!(optimiser.step()?.item()?, 2.0);
/// # Ok::<(), Error>(())
/// ```
pub struct FlatAdamW {
    /// May be changed between steps.
    pub options: Options,
    /// Gradients are clipped to this norm, after `grad_scale`. Infinite at first.
    pub largest_norm: f32,
    weights: Tensor,
    grads: Tensor,
    moments: [Tensor; 2],
    master: Option<Tensor>,
    /// Where each parameter starts, and its shape.
    places: Vec<(usize, Vec<usize>)>,
    /// The elements that decay. The vectors follow them.
    decaying: usize,
    /// On the device, so that a step skipped there is not counted.
    steps_taken: Tensor,
}

impl FlatAdamW {
    /// Moves `parameters`, which have one dtype and device, into one buffer. Each is replaced by a trainable view
    /// of it with an f32 main gradient, so **earlier clones are not trained**, and a tied weight is given once.
    pub fn new<'a>(parameters: impl IntoIterator<Item = &'a mut Var>, options: Options) -> Result<FlatAdamW> {
        let mut parameters = Vec::from_iter(parameters);
        let first = parameters
            .first()
            .ok_or_else(|| Error::argument("adamw", "parameters", "empty", "at least one"))?;
        let (ctx, dtype) = (Context::current(first.device())?, first.dtype());
        let check = ctx.begin("adamw", first.value());
        for parameter in &parameters {
            check.float("parameters", parameter.value())?;
            check.dtype("parameters", parameter.value(), dtype)?;
        }

        let (mut places, mut len) = (vec![(0, Vec::new()); parameters.len()], 0usize);
        let [decaying, len] = [false, true].map(|is_vector| {
            for (place, parameter) in places.iter_mut().zip(&parameters) {
                if (parameter.value().rank() <= 1) == is_vector {
                    *place = (len, parameter.shape().to_vec());
                    len = len
                        .saturating_add(parameter.value().numel().next_multiple_of(ALIGNMENT / dtype.size()));
                }
            }
            len
        });
        let weights = full(&ctx, &[len], dtype, 0.0)?;
        // The old weights are let go before the far larger state is made.
        for (place, parameter) in places.iter().zip(&mut parameters) {
            let moved = view(&weights, place)?;
            copy(&ctx, &moved, parameter.value())?;
            **parameter = Var::from(moved).trainable()?;
        }
        let zeros = || full(&ctx, &[len], DType::F32, 0.0);
        let grads = zeros()?;
        for (place, parameter) in places.iter().zip(parameters) {
            parameter.set_main_grad(view(&grads, place)?)?;
        }
        Ok(FlatAdamW {
            options,
            largest_norm: f32::INFINITY,
            moments: [zeros()?, zeros()?],
            master: (dtype != DType::F32).then(|| cast(&ctx, &weights, DType::F32)).transpose()?,
            steps_taken: full(&ctx, &[], DType::F32, 0.0)?,
            weights,
            grads,
            places,
            decaying,
        })
    }

    /// All the main gradients as one f32 vector, with zeros between them: what data-parallel ranks sum.
    pub fn grads(&self) -> &Tensor {
        &self.grads
    }

    /// Clips, updates every parameter, and zeroes the gradients. Returns their norm before clipping. If that is not
    /// finite, the gradients are zeroed and nothing else changes.
    pub fn step(&mut self) -> Result<Tensor> {
        let (ctx, len) = (Context::current(self.weights.device())?, self.weights.numel());
        let clipping = clip(&ctx, &self.grads, &self.options.grad_scale, self.largest_norm)?;
        let step = add(&ctx, &self.steps_taken, &clipping.taken)?.into();
        let decaying = if self.options.weight_decay == 0.0 { len } else { self.decaying };
        for (start, end, weight_decay) in [(0, decaying, self.options.weight_decay), (decaying, len, 0.0)] {
            if start < end {
                let part = |flat: &Tensor| flat.narrow(0, start, end - start);
                let moments = [part(&self.moments[0])?, part(&self.moments[1])?];
                let state = State::from_parts(&ctx, moments, self.master.as_ref().map(part).transpose()?)?;
                let options = Options {
                    weight_decay,
                    grad_scale: clipping.grad_scale.clone().into(),
                    ..self.options.clone()
                };
                adamw_and_zero_grad(
                    &ctx,
                    &part(&self.weights)?,
                    &part(&self.grads)?,
                    &state,
                    &step,
                    &options,
                )?;
            }
        }
        accumulate(&ctx, &self.steps_taken, &clipping.taken).map(|()| clipping.norm)
    }

    /// For each parameter in the order given, f32 views of its master weight, its gradient's running mean and that
    /// of the square. Read them for a checkpoint; to restore one, write them and call [`FlatAdamW::resume`].
    pub fn state(&self) -> Result<Vec<[Tensor; 3]>> {
        let (master, [mean, square]) = (self.master.as_ref().unwrap_or(&self.weights), &self.moments);
        self.places
            .iter()
            .map(|place| Ok([view(master, place)?, view(mean, place)?, view(square, place)?]))
            .collect()
    }

    /// Takes the weights from their masters, and continues as after `steps_taken` updates.
    pub fn resume(&mut self, steps_taken: usize) -> Result<()> {
        let ctx = Context::current(self.weights.device())?;
        self.master.iter().try_for_each(|master| copy(&ctx, &self.weights, master))?;
        fill(&ctx, &self.steps_taken, steps_taken as f32)
    }
}

fn view(flat: &Tensor, (start, shape): &(usize, Vec<usize>)) -> Result<Tensor> {
    flat.narrow(0, *start, shape.iter().product())?.view(shape)
}
