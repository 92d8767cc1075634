//! Backward: check the whole graph, then run it from the newest node to the oldest, without recursion.

use std::collections::{BinaryHeap, hash_map::Entry};

use backfuse_tensor::{Context, Error, Result, Tensor};
use rustc_hash::FxHashMap;

use crate::{
    graph::{BackwardSlot, Edge, Gradient, Kind, Node},
    leaf::Leaf,
    sum::Sum,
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
    let order = checked_order(roots.iter().map(|(edge, _)| &*edge.node))?;
    let mut pending = Pending::default();
    for (edge, upstream) in roots {
        let ctx = Context::current(upstream.device())?;
        pending.send(&ctx, "backward", edge, Gradient::Dense(Tensor::clone(upstream)))?;
    }

    let (mut upstream, mut gradients) = (Vec::new(), Vec::new());
    for (node, backward) in order {
        let ctx = Context::current(node.outputs[0].device)?;
        // No lock is held beyond this line, so an op's backward may start another backward.
        let backward = if options.retain_graph { backward.lock().clone() } else { backward.lock().take() };
        let Some(backward) = backward else { return Err(Error::GraphFreed { op: node.op }) };
        for (output, form) in node.outputs.iter().enumerate() {
            upstream.push(pending.take(node, output).finish(&ctx, form)?);
        }
        match upstream.iter().any(Option::is_some) {
            true => backward.run(&ctx, &upstream, &mut gradients)?,
            false => gradients.resize_with(node.inputs.len(), || Some(Gradient::Zero)),
        }
        // Freed first, so that a gradient which shared their memory can be reused in place.
        drop(backward);
        upstream.clear();
        for (edge, gradient) in node.inputs.iter().zip(&mut gradients) {
            let Some(edge) = edge else { continue };
            let Some(gradient) = gradient.take() else { return Err(Error::NoBackward { op: node.op }) };
            pending.send(&ctx, node.op, edge, gradient)?;
        }
        gradients.clear();
    }
    // Last, so that an op which fails leaves these gradients as they were.
    for (node, leaf) in std::mem::take(&mut pending.leaves) {
        let form = &node.outputs[0];
        leaf.receive(&Context::current(form.device)?, form, pending.take(node, 0))?;
    }
    Ok(())
}

/// The ops that backward reaches, newest first. Fails if any of them would refuse.
fn checked_order<'a>(roots: impl Iterator<Item = &'a Node>) -> Result<Vec<(&'a Node, &'a BackwardSlot)>> {
    let is_op = |node: &&Node| matches!(node.kind, Kind::Op(_));
    let (mut frontier, mut order) = (BinaryHeap::from_iter(roots), Vec::<(&Node, _)>::new());
    while let Some(node) = frontier.pop() {
        let Kind::Op(slot) = &node.kind else { continue };
        // A node comes up once for each use, and all of those in a row.
        if order.last().is_some_and(|&(last, _)| last == node) {
            continue;
        }
        let Some(backward) = &*slot.lock() else { return Err(Error::GraphFreed { op: node.op }) };
        backward.check(node.op)?;
        order.push((node, slot));
        node.inputs
            .iter()
            .flatten()
            .map(|edge| &*edge.node)
            .filter(is_op)
            .for_each(|input| frontier.push(input));
    }
    Ok(order)
}

/// The gradients that have reached nodes which have yet to run.
#[derive(Default)]
struct Pending<'a> {
    /// By node id and output.
    sums: FxHashMap<(u64, usize), Sum>,
    leaves: Vec<(&'a Node, &'a Leaf)>,
}

impl<'a> Pending<'a> {
    #[inline(always)]
    fn send(&mut self, ctx: &Context, from: &'static str, edge: &'a Edge, gradient: Gradient) -> Result<()> {
        let (node, form) = (&*edge.node, &edge.node.outputs[edge.output]);
        if let Gradient::Dense(tensor) = &gradient {
            form.check(from, "gradient", tensor)?;
        }
        let ctx = if ctx.device() == form.device { ctx } else { &Context::current(form.device)? };
        let entry = self.sums.entry((node.id, edge.output));
        match (&node.kind, &entry) {
            // At once: each term is then summed in the buffer's own precision, and its memory is freed.
            (Kind::Leaf(leaf), _) if leaf.has_main_grad() => {
                let mut alone = Sum::default();
                return alone.add(ctx, gradient).and_then(|()| leaf.receive(ctx, form, alone));
            }
            (Kind::Leaf(leaf), Entry::Vacant(_)) => self.leaves.push((node, leaf)),
            _ => {}
        }
        entry.or_default().add(ctx, gradient)
    }

    #[inline(always)]
    fn take(&mut self, node: &Node, output: usize) -> Sum {
        self.sums.remove(&(node.id, output)).unwrap_or_default()
    }
}
