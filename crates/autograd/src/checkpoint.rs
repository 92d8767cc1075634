//! Activation checkpointing: forward keeps a function's inputs alone, and backward runs it again.

use std::sync::Arc;

use backfuse_tensor::{Context, Error, Result, SavedTensor, Tensor, watch};

use crate::{
    BackwardOptions, Gradient, SavedState, Var, enable_grad,
    graph::Backward,
    mode::is_recording,
    record::{checked_edges, link},
};

const OP: &str = "checkpoint";

/// `body(inputs)`, without keeping what its ops would save. Backward calls `body` again, which must then give the
/// same values, so it fails if any tensor that `body` read has been written since.
///
/// `body` may hold trainable leaves, such as a layer's weights, whose gradients it adds to as soon as its part of
/// backward has run. Values computed from trainable ones belong in `inputs`.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[2.0f32], &[1], Cpu)?.trainable()?;
/// let [cube] = checkpoint([&x], |[x]| Ok([x.mul(x)?.mul(x)?]))?;
/// cube.backward()?;
/// assert_eq!(x.grad().unwrap().to_f32_vec()?, [12.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn checkpoint<const I: usize, const O: usize>(
    inputs: [&Var; I],
    body: impl Fn([&Var; I]) -> Result<[Var; O]> + Send + Sync + 'static,
) -> Result<[Var; O]> {
    if !is_recording() {
        return body(inputs);
    }
    // Even if no input is tracked, since the body may hold a trainable leaf.
    let edges = checked_edges(OP, &inputs)?;
    let (outputs, used) = watch(|| body(inputs));
    let outputs = outputs?;
    if let Some(changed) = used.iter().find(|used| used.is_written) {
        let got = format_args!("writing to {:?}", changed.tensor);
        return Err(Error::argument(OP, "body", got, "one that leaves what it did not make unchanged"));
    }
    let tracked = outputs.each_ref().map(Var::requires_grad);
    if !tracked.contains(&true) {
        return Ok(outputs);
    }
    let rerun = Rerun {
        inputs: inputs.map(|input| (input.value().save(), input.requires_grad())),
        used: used.iter().map(|used| used.tensor.save()).collect(),
        body,
    };
    let mut linked = link(OP, &inputs, edges, outputs.map(|output| output.value().clone()), Arc::new(rerun));
    for (output, _) in linked.iter_mut().zip(tracked).filter(|(_, tracked)| !tracked) {
        *output = output.detach();
    }
    Ok(linked)
}

struct Rerun<B, const I: usize> {
    /// And whether each is tracked.
    inputs: [(SavedTensor, bool); I],
    used: Vec<SavedTensor>,
    body: B,
}

impl<B, const I: usize, const O: usize> Backward for Rerun<B, I>
where
    B: Fn([&Var; I]) -> Result<[Var; O]> + Send + Sync,
{
    fn check(&self, op: &'static str) -> Result<()> {
        self.inputs
            .iter()
            .map(|(input, _)| input)
            .chain(&self.used)
            .try_for_each(|saved| SavedState::check(saved, op))
    }

    fn run(
        &self,
        ctx: &Context,
        upstream: &[Option<Tensor>],
        gradients: &mut Vec<Option<Gradient>>,
    ) -> Result<()> {
        let leaf = |(saved, is_tracked): &(SavedTensor, bool)| {
            let value = Var::from(saved.get(ctx, OP)?);
            if *is_tracked { value.trainable() } else { Ok(value) }
        };
        let inputs = self.inputs.iter().map(leaf).collect::<Result<Vec<_>>>()?;
        let outputs = enable_grad(|| (self.body)(std::array::from_fn(|index| &inputs[index])))?;
        let roots =
            outputs.iter().zip(upstream).filter_map(|(output, upstream)| Some((output, upstream.as_ref()?)));
        Var::backward_from(&Vec::from_iter(roots), BackwardOptions::default())?;
        gradients
            .extend(inputs.iter().map(|input| Some(input.grad().map_or(Gradient::Zero, Gradient::Dense))));
        Ok(())
    }
}
