use backfuse_matmul::{
    grouped::Groups,
    linear::{self, ForParameters, Layer},
};
use backfuse_swiglu::{Input, Options, linear as gated, mlp};
use backfuse_tensor::{Context, Result, Tensor};

use super::{leaves::Leaves, or_zero};
use crate::{SavedState, Var, apply};

super::saved_state!(linear::Saved);
super::saved_state!(gated::Saved);
super::saved_state!(mlp::Saved);

/// A weight, with a bias and a LoRA adapter if wanted. Parameters that have a main gradient get theirs added
/// there by the matrix products themselves.
pub type Linear = Layer<Var>;

/// A LoRA adapter of a [`Linear`].
pub type LowRank = linear::LowRank<Var>;

impl Var {
    /// `self [.., in] · weight [out, in]ᵀ`: a linear layer without a bias.
    ///
    /// ```
    /// # use backfuse::{Device::Cpu, *};
    /// let x = Var::from_slice(&[1.0f32, 2.0], &[2], Cpu)?;
    /// let weight = Var::from_slice(&[1.0f32, 0.0, 1.0, 1.0], &[2, 2], Cpu)?;
    /// assert_eq!(x.linear(&weight)?.value().to_f32_vec()?, [1.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn linear(&self, weight: &Var) -> Result<Var> {
        self.linear_with(&weight.clone().into(), None)
    }

    /// `layer` of `self [.., in]`. Given `groups`, `self` is `[rows, in]` and each group has a layer of its own.
    ///
    /// ```
    /// # use backfuse::{DType::F32, Device::Cpu, *};
    /// let ones = |shape: &[usize]| Var::full(shape, 1.0, F32, Cpu);
    /// let adapter = LowRank { a: ones(&[1, 4])?, b: ones(&[2, 1])?, scale: 0.5, parts: vec![2] };
    /// let layer = Linear { weight: ones(&[2, 4])?, bias: Some(ones(&[2])?), adapter: Some(adapter) };
    /// // 4 from the weight, 1 from the bias, and 2 from the adapter.
    /// assert_eq!(ones(&[4])?.linear_with(&layer, None)?.value().to_f32_vec()?, [7.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn linear_with(&self, layer: &Linear, groups: Option<Groups<'_>>) -> Result<Var> {
        apply_layers(
            "linear",
            [self],
            [layer],
            |ctx, [layer], needs| linear::forward(ctx, self.value(), layer, groups, needs),
            |ctx, saved, upstream, [main_grads]| {
                linear::backward(ctx, saved, upstream, main_grads).map(|(x, layer)| ([x], [layer]))
            },
        )
    }
}

/// [`glu`](crate::glu), then a linear layer with a `weight [out, width]`. What passes between them is not saved:
/// backward writes it again in the pass that gives the input's gradients.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let gate = Var::full(&[4], 1.0, F32, Cpu)?;
/// let up = Var::full(&[4], 2.0, F32, Cpu)?;
/// let down = Var::full(&[1, 4], 1.0, F32, Cpu)?;
/// let y = glu_linear(GluInput::Separate(&gate, &up), &down, GluOptions::SWIGLU)?;
/// assert!((y.item()? - swiglu(&gate, &up)?.linear(&down)?.item()?).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn glu_linear(input: Input<&Var>, weight: &Var, options: Options) -> Result<Var> {
    glu_linear_with(input, &weight.clone().into(), None, options)
}

/// [`glu_linear`], with any layer that [`Var::linear_with`] takes.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let ones = |shape: &[usize]| Var::full(shape, 1.0, F32, Cpu);
/// let (packed, down) = (ones(&[8])?, Linear { bias: Some(ones(&[1])?), ..ones(&[1, 4])?.into() });
/// let y = glu_linear_with(GluInput::Packed(&packed), &down, None, GluOptions::SWIGLU)?;
/// assert!((y.item()? - swiglu_packed(&packed)?.linear_with(&down, None)?.item()?).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn glu_linear_with(
    input: Input<&Var>,
    layer: &Linear,
    groups: Option<Groups<'_>>,
    options: Options,
) -> Result<Var> {
    let (&first, second) = input.parts();
    let second = second.map_or_else(|| first.detach(), |&second| second.clone());
    let input = input.with([first.value(), second.value()]);
    apply_layers(
        "glu_linear",
        [first, &second],
        [layer],
        |ctx, [layer], needs| gated::forward_with(ctx, input, layer, groups, options, needs),
        |ctx, saved, upstream, [main_grads]| {
            gated::backward_with(ctx, saved, upstream, main_grads).map(|(input, layer)| (input, [layer]))
        },
    )
}

/// A whole SwiGLU layer: [`glu_linear_with`] of `down`, after a `gate_up` layer whose outputs are the gate and then
/// `up`. On Hopper, that layer's product applies the activation itself.
///
/// ```
/// # use backfuse::{DType::F32, Device::Cpu, *};
/// let random = |shape: &[usize], seed| Var::randn(shape, 0.5, seed, F32, Cpu);
/// let (x, gate_up, down) = (random(&[4], 0)?, random(&[2 * 8, 4], 1)?, random(&[1, 8], 2)?);
/// let in_steps = swiglu_packed(&x.linear(&gate_up)?)?.linear(&down)?;
/// let y = swiglu_mlp(&x, [&gate_up.into(), &down.into()], None)?;
/// assert!((y.item()? - in_steps.item()?).abs() < 1e-4);
/// # Ok::<(), Error>(())
/// ```
pub fn swiglu_mlp(x: &Var, [gate_up, down]: [&Linear; 2], groups: Option<Groups<'_>>) -> Result<Var> {
    apply_layers(
        "swiglu_mlp",
        [x],
        [gate_up, down],
        |ctx, layers, needs| mlp::forward(ctx, x.value(), layers, groups, needs),
        |ctx, saved, upstream, main_grads| {
            mlp::backward(ctx, saved, upstream, main_grads).map(|(x, layers)| ([x], layers))
        },
    )
}

/// Of an op's own inputs, and of each layer's parameters.
type Gradients<const X: usize, const L: usize> = ([Option<Tensor>; X], [ForParameters<Tensor>; L]);

/// [`apply`] for an op whose `I` inputs are its `own`, and then the parameters of its `layers`. `backward` is given
/// their main gradients.
fn apply_layers<S: SavedState, const X: usize, const L: usize, const I: usize>(
    op: &'static str,
    own: [&Var; X],
    layers: [&Linear; L],
    forward: impl FnOnce(&Context, [&Layer<Tensor>; L], [bool; I]) -> Result<(Tensor, S)>,
    backward: impl Fn(&Context, &S, &Tensor, [ForParameters<&Tensor>; L]) -> Result<Gradients<X, L>>
    + Send
    + Sync
    + 'static,
) -> Result<Var> {
    const { assert!(I == X + 4 * L, "a layer has four parameters") };
    let (absent, parameters) = (own[0].detach(), layers.map(Layer::parameters));
    let leaves = parameters.map(Leaves::of);
    let mut inputs = own.map(Some).into_iter().chain(parameters.into_iter().flatten());
    let values = layers.map(|layer| layer.map(|parameter| parameter.value().clone()));
    apply(
        op,
        std::array::from_fn(|_| inputs.next().flatten().unwrap_or(&absent)),
        |ctx, _, needs| forward(ctx, values.each_ref(), needs),
        move |ctx, saved, upstream, _| {
            let main_grads = leaves.each_ref().map(Leaves::main_grads);
            let main_grads = main_grads.each_ref().map(|layer| layer.each_ref().map(Option::as_ref));
            let (own, parameters) = backward(ctx, saved, upstream, main_grads)?;
            let mut grads = own.into_iter().chain(parameters.into_iter().flatten());
            Ok(or_zero(std::array::from_fn(|_| grads.next().flatten())))
        },
    )
}
