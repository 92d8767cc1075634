//! What the members add around a norm of rows. The vendor's own add and norm is not used: in bf16 it
//! normalises wide rows before their sum is rounded.

pub mod rows;

use backfuse_aclnn::{Array, Block, Queue, operators::Add};
use backfuse_tensor::{DType, Result, Tensor};

use self::rows::Rows;
use crate::{Pass, both, options::Kind};

pub(crate) fn forward(queue: Queue<'_>, pass: &Pass) -> Result<()> {
    let norm = pass.rows(queue);
    pass.blocks(queue).iter().try_for_each(|block| {
        let part = |tensor: &Option<Tensor>| queue.optional(tensor.as_ref()).map(|array| array.block(block));
        let (x, normed) =
            (queue.array(&pass.x).block(block), part(&pass.outputs[0]).expect("forward has one"));
        match (part(&pass.side), part(&pass.outputs[1])) {
            (Some(residual), Some(summed)) => {
                Add::run(queue, &x, &residual, &summed).and_then(|()| norm.forward(&summed, &normed))
            }
            (Some(gate), None) => {
                let gate = gate.wide();
                normed.assign(pass.ungated(&norm, &x) * (&gate * gate.sigmoid()))
            }
            (None, _) => norm.forward(&x, &normed),
        }
    })
}

/// Returns the wanted sums of the weight's and the bias's gradient, with a row for each block.
pub(crate) fn backward(queue: Queue<'_>, pass: &Pass, sums: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
    let (norm, blocks) = (pass.rows(queue), pass.blocks(queue));
    let partials =
        both(sums, |wanted| wanted.then(|| queue.ctx.empty(&[blocks.len(), pass.x.shape()[1]], DType::F32)))?;
    for (index, block) in blocks.iter().enumerate() {
        let part = |tensor: &Option<Tensor>| queue.optional(tensor.as_ref()).map(|array| array.block(block));
        let (x, mut upstream) =
            (queue.array(&pass.x).block(block), part(&pass.upstream).expect("backward has one"));
        let (side, [grad_x, grad_gate]) = (part(&pass.side), pass.outputs.each_ref().map(part));
        let [by_weight, by_bias] = partials
            .each_ref()
            .map(|partial| queue.optional(partial.as_ref()).map(|all| all.narrow(0, index, 1).flat()));
        if let Some(gate) = side.as_ref().filter(|_| pass.formula.kind == Kind::GatedRms).map(Array::wide) {
            let open = gate.sigmoid();
            grad_gate.iter().try_for_each(|grad| {
                grad.assign(&upstream * pass.ungated(&norm, &x) * (&open * (&gate * (-&open + 1.0) + 1.0)))
            })?;
            upstream = upstream * (gate * open);
        }
        by_bias.iter().try_for_each(|sums| sums.assign(upstream.sum(0).flat()))?;
        let of_sum = side.filter(|_| pass.formula.kind == Kind::AddRms);
        norm.backward(&x, &upstream, of_sum.as_ref(), [grad_x, by_weight])?;
    }
    Ok(partials)
}

impl Pass {
    fn rows<'a>(&self, queue: Queue<'a>) -> Rows<'a> {
        Rows::new(queue, self.formula, self.x.shape()[1], self.parameters.each_ref().map(Option::as_ref))
    }

    fn blocks(&self, queue: Queue<'_>) -> Vec<Block> {
        queue.blocks(&self.x.shape()[..1], self.x.shape()[1])
    }

    /// What the gate multiplies.
    fn ungated<'a>(&self, norm: &Rows<'a>, x: &Array<'a>) -> Array<'a> {
        let dtype = if self.formula.rounds_ungated { self.formula.dtype } else { DType::F32 };
        x.queue().produce(x.shape(), dtype, |out| norm.forward(x, out))
    }
}
