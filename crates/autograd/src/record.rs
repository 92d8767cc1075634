//! Putting an op into the graph. Built-in and user-defined ops go through the same calls.

use std::sync::Arc;

use backfuse_tensor::{Context, Error, Result, SavedTensor, Tensor};
use parking_lot::Mutex;

use crate::{
    Var,
    graph::{Backward, Edge, Form, Gradient, Inputs, Kind, Node},
    mode::is_recording,
};

/// What an op's forward keeps for its backward. Tensors belong in it as [`SavedTensor`]s.
pub trait SavedState: Send + Sync + 'static {
    /// Fails if backward would refuse. The engine asks every op before it changes any gradient.
    fn check(&self, op: &'static str) -> Result<()>;
}

impl SavedState for () {
    fn check(&self, _: &'static str) -> Result<()> {
        Ok(())
    }
}

impl SavedState for SavedTensor {
    fn check(&self, op: &'static str) -> Result<()> {
        SavedTensor::check(self, op)
    }
}

impl<T: SavedState> SavedState for Option<T> {
    fn check(&self, op: &'static str) -> Result<()> {
        self.iter().try_for_each(|saved| saved.check(op))
    }
}

impl<T: SavedState, const N: usize> SavedState for [T; N] {
    fn check(&self, op: &'static str) -> Result<()> {
        self.iter().try_for_each(|saved| saved.check(op))
    }
}

impl<A: SavedState, B: SavedState> SavedState for (A, B) {
    fn check(&self, op: &'static str) -> Result<()> {
        self.0.check(op).and_then(|()| self.1.check(op))
    }
}

/// Runs an op with one output, and records it if an input is tracked.
///
/// Both closures are told which inputs need a gradient. `backward` must give one for each of those;
/// the engine checks that, and its shape, dtype and device.
///
/// ```
/// # use backfuse::{ops::elementwise::{mul, scale}, *};
/// fn square(x: &Var) -> Result<Var> {
///     apply(
///         "square",
///         [x],
///         |ctx, [x], _| Ok((mul(ctx, x, x)?, x.save())),
///         |ctx, x, upstream, _| Ok([Some(scale(ctx, &mul(ctx, upstream, &x.get(ctx, "square")?)?, 2.0)?)]),
///     )
/// }
///
/// let x = Var::from_slice(&[3.0f32], &[], Device::Cpu)?.trainable()?;
/// square(&x)?.backward()?;
/// assert_eq!(x.grad().unwrap().item()?, 6.0);
/// # Result::<()>::Ok(())
/// ```
#[inline]
pub fn apply<S: SavedState, G: Into<Gradient>, const I: usize>(
    op: &'static str,
    inputs: [&Var; I],
    forward: impl FnOnce(&Context, [&Tensor; I], [bool; I]) -> Result<(Tensor, S)>,
    backward: impl Fn(&Context, &S, &Tensor, [bool; I]) -> Result<[Option<G>; I]> + Send + Sync + 'static,
) -> Result<Var> {
    let [output] = apply_many(
        op,
        inputs,
        |ctx, inputs, needs| forward(ctx, inputs, needs).map(|(output, saved)| ([output], saved)),
        move |ctx, saved, [upstream], needs| {
            backward(ctx, saved, upstream.expect("the only output was used"), needs)
        },
    )?;
    Ok(output)
}

/// As [`apply`], for several outputs. `backward` gets `None` for an output that was not used.
#[inline]
pub fn apply_many<S: SavedState, G: Into<Gradient>, const I: usize, const O: usize>(
    op: &'static str,
    inputs: [&Var; I],
    forward: impl FnOnce(&Context, [&Tensor; I], [bool; I]) -> Result<([Tensor; O], S)>,
    backward: impl Fn(&Context, &S, [Option<&Tensor>; O], [bool; I]) -> Result<[Option<G>; I]>
    + Send
    + Sync
    + 'static,
) -> Result<[Var; O]> {
    const { assert!(I > 0 && O > 0, "an op has an input and an output") };
    let Some(edges) = edges(op, &inputs)? else {
        return run(inputs, |ctx, values| Ok(forward(ctx, values, [false; I])?.0.map(Var::from)));
    };
    let needs = inputs.map(Var::requires_grad);
    let (outputs, saved) = run(inputs, |ctx, values| forward(ctx, values, needs))?;
    Ok(link(op, &inputs, edges, outputs, Arc::new(Recorded::<_, _, I, O> { saved, backward, needs })))
}

/// The edges to `inputs`, if the op is to be recorded.
#[inline(always)]
pub(crate) fn edges(op: &'static str, inputs: &[&Var]) -> Result<Option<Inputs>> {
    if is_recorded(inputs) { checked_edges(op, inputs).map(Some) } else { Ok(None) }
}

/// To be taken before forward, which may overwrite an input.
#[inline(always)]
pub(crate) fn checked_edges(op: &'static str, inputs: &[&Var]) -> Result<Inputs> {
    let mut edges = Inputs::new();
    for input in inputs {
        edges.push(input.checked_edge(op)?.cloned());
    }
    Ok(edges)
}

#[inline(always)]
fn is_recorded(inputs: &[&Var]) -> bool {
    inputs.iter().any(|input| input.requires_grad()) && is_recording()
}

/// Makes an op's node, and its tracked outputs.
#[inline(always)]
pub(crate) fn link<const O: usize>(
    op: &'static str,
    inputs: &[&Var],
    edges: Inputs,
    outputs: [Tensor; O],
    backward: Arc<dyn Backward>,
) -> [Var; O] {
    let mut forms = smallvec::SmallVec::new();
    outputs.iter().for_each(|output| forms.push(Form::of(output)));
    let node = Node::new(op, edges, forms, Kind::Op(Mutex::new(Some(backward))));
    let mut edges = std::iter::repeat_n(node, O).enumerate().map(|(output, node)| Edge { node, output });
    outputs.map(
        #[inline(always)]
        |value| Var::produced(value, edges.next(), inputs),
    )
}

/// Runs an op that has no gradient. It refuses a tracked input, which would otherwise stop learning unseen.
pub fn apply_without_backward<const I: usize>(
    op: &'static str,
    inputs: [&Var; I],
    forward: impl FnOnce(&Context, [&Tensor; I]) -> Result<Tensor>,
) -> Result<Var> {
    const { assert!(I > 0, "an op has an input") };
    if is_recorded(&inputs) {
        return Err(Error::NoBackward { op });
    }
    run(inputs, forward).map(Var::from)
}

#[inline]
fn run<T, const I: usize>(
    inputs: [&Var; I],
    forward: impl FnOnce(&Context, [&Tensor; I]) -> Result<T>,
) -> Result<T> {
    forward(&Context::current(inputs[0].device())?, inputs.map(Var::value))
}

struct Recorded<S, B, const I: usize, const O: usize> {
    saved: S,
    backward: B,
    needs: [bool; I],
}

impl<S: SavedState, G: Into<Gradient>, B, const I: usize, const O: usize> Backward for Recorded<S, B, I, O>
where
    B: Fn(&Context, &S, [Option<&Tensor>; O], [bool; I]) -> Result<[Option<G>; I]> + Send + Sync,
{
    fn check(&self, op: &'static str) -> Result<()> {
        self.saved.check(op)
    }

    fn run(
        &self,
        ctx: &Context,
        upstream: &[Option<Tensor>],
        gradients: &mut Vec<Option<Gradient>>,
    ) -> Result<()> {
        let upstream = std::array::from_fn(|output| upstream[output].as_ref());
        for gradient in (self.backward)(ctx, &self.saved, upstream, self.needs)? {
            gradients.push(gradient.map(Into::into));
        }
        Ok(())
    }
}
