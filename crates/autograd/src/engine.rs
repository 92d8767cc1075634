//! Backward: check the whole graph, then run it from the newest node to the oldest, without recursion.

use std::collections::BTreeMap;

use backfuse_tensor::{Context, Error, Result, Tensor};
use smallvec::SmallVec;

use crate::{
    graph::{Edge, Gradient, Kind, Node},
    leaf::Sum,
};

/// The options of [`Var::backward_with`](crate::Var::backward_with).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BackwardOptions {
    /// Keeps what forward saved, so that another backward can pass through the same ops.
    pub retain_graph: bool,
}

pub fn backward(roots: &[(&Edge, &Tensor)], options: BackwardOptions) -> Result<()> {
    for (edge, upstream) in roots {
        edge.node.outputs[edge.output].check("backward", "upstream", upstream)?;
    }
    check(roots.iter().map(|(edge, _)| &*edge.node))?;
    let mut pending = Pending::default();
    for (edge, upstream) in roots {
        pending.send(
            &Context::current(upstream.device())?,
            "backward",
            edge,
            Gradient::Dense(Tensor::clone(upstream)),
        )?;
    }

    let mut leaves = Vec::new();
    while let Some((_, (node, sums))) = pending.0.pop_last() {
        let ctx = Context::current(node.outputs[0].device)?;
        let backward = match &node.kind {
            Kind::Op(backward) if options.retain_graph => backward.lock().clone(),
            Kind::Op(backward) => backward.lock().take(),
            Kind::Leaf(leaf) => {
                leaves.extend(sums.into_iter().map(|sum| (leaf, &node.outputs[0], sum)));
                continue;
            }
        };
        // No lock is held from here on, so an op's backward may start another backward.
        let backward = backward.ok_or(Error::GraphFreed { op: node.op })?;
        let mut upstream = SmallVec::<[_; 2]>::new();
        for (sum, form) in sums.into_iter().zip(&node.outputs) {
            upstream.push(sum.finish(&ctx, form)?);
        }
        let mut gradients = SmallVec::<[_; 3]>::new();
        match upstream.iter().any(Option::is_some) {
            true => backward.run(&ctx, &upstream, &mut |gradient| gradients.push(gradient))?,
            false => gradients.resize_with(node.inputs.len(), || Some(Gradient::Zero)),
        }
        // Freed first, so that a gradient which shared their memory can be reused in place.
        drop((backward, upstream));
        for (edge, gradient) in node.inputs.iter().zip(gradients.drain(..)) {
            if let Some(edge) = edge {
                pending.send(&ctx, node.op, edge, gradient.ok_or(Error::NoBackward { op: node.op })?)?;
            }
        }
    }
    // Last, so that an op which fails leaves these gradients as they were.
    leaves
        .into_iter()
        .try_for_each(|(leaf, form, sum)| leaf.receive(&Context::current(form.device)?, form, sum))
}

/// Fails if any op that backward would reach would refuse.
fn check<'a>(roots: impl Iterator<Item = &'a Node>) -> Result<()> {
    let mut frontier: BTreeMap<_, _> = roots.map(|node| (node.id, node)).collect();
    while let Some((_, node)) = frontier.pop_last() {
        if let Kind::Op(backward) = &node.kind {
            backward.lock().as_ref().ok_or(Error::GraphFreed { op: node.op })?.check(node.op)?;
        }
        let inputs = node.inputs.iter().flatten().filter(|edge| matches!(edge.node.kind, Kind::Op(_)));
        frontier.extend(inputs.map(|edge| (edge.node.id, &*edge.node)));
    }
    Ok(())
}

/// The nodes that gradients have reached, by id, with a sum for each output.
#[derive(Default)]
struct Pending<'a>(BTreeMap<u64, (&'a Node, Vec<Sum>)>);

impl<'a> Pending<'a> {
    #[inline]
    fn send(&mut self, ctx: &Context, from: &'static str, edge: &'a Edge, gradient: Gradient) -> Result<()> {
        let (node, form) = (&*edge.node, &edge.node.outputs[edge.output]);
        if let Gradient::Dense(tensor) = &gradient {
            form.check(from, "gradient", tensor)?;
        }
        let ctx = if ctx.device() == form.device { ctx } else { &Context::current(form.device)? };
        if let Kind::Leaf(leaf) = &node.kind
            && leaf.has_main_grad()
        {
            // At once: each term is then summed in the buffer's own precision, and its memory is freed.
            let mut alone = Sum::default();
            return alone.add(ctx, gradient).and_then(|()| leaf.receive(ctx, form, alone));
        }
        let empty = || (node, node.outputs.iter().map(|_| Sum::default()).collect());
        self.0.entry(node.id).or_insert_with(empty).1[edge.output].add(ctx, gradient)
    }
}
