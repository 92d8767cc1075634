use backfuse_aclnn::{Array, Indices, Queue};
use backfuse_tensor::{DType, Result};

use super::{Dispatch, Pass};

impl Dispatch {
    /// Of each sorted row's key.
    fn half<'a>(&self, queue: Queue<'a>, half: usize) -> Array<'a> {
        queue.array(&self.keys).words().narrow(1, half, 1).flat().dense()
    }

    /// Each sorted row's slot.
    fn slots<'a>(&self, queue: Queue<'a>) -> Indices<'a> {
        // SAFETY: the keys are private, and their low halves are the positions that were sorted.
        unsafe { Indices::trusted(self.half(queue, 0), self.keys.numel()) }
    }

    /// `[tokens, top_k]`: each slot's sorted row.
    fn sorted_rows<'a>(&self, queue: Queue<'a>) -> Indices<'a> {
        let rows = queue.array(&self.rows).reshape(&[self.keys.numel() / self.top_k(), self.top_k()]);
        // SAFETY: they are private, and `index` gave each slot the number of a row.
        unsafe { Indices::trusted(rows, self.keys.numel()) }
    }
}

pub(super) fn index(queue: Queue<'_>, dispatch: &Dispatch) -> Result<()> {
    let (rows, count) = (dispatch.keys.numel(), dispatch.offsets.numel());
    let (slots, sizes) = (dispatch.slots(queue), queue.full(&[count + 1], 0usize, DType::I32));
    // SAFETY: the keys were just sorted by expert, and a bad expert became the one after the last.
    let experts = unsafe { Indices::trusted(dispatch.half(queue, 1), count + 1) };
    queue.array(&dispatch.experts).assign(experts.values())?;
    queue.array(&dispatch.rows).flat().put_rows(&slots, queue.places(rows).values())?;
    sizes.add_rows(&experts, &queue.full(&[rows], 1usize, DType::I32))?;
    queue.array(&dispatch.offsets).assign(sizes.narrow(0, 0, count).running_sum())
}

pub(super) fn spread(queue: Queue<'_>, pass: &Pass<'_>) -> Result<()> {
    let (from, [tokens, width]) = (queue.array(&pass.from), [0, 1].map(|axis| pass.from.shape()[axis]));
    let (rows, top_k) = (pass.dispatch.keys.numel(), pass.dispatch.top_k());
    let slots = pass.dispatch.slots(queue);
    let sources = queue
        .places(tokens)
        .reshape(&[tokens, 1])
        .broadcast_to(&[tokens, top_k])
        .reshape(&[rows])
        .rows(&slots);
    let to = queue.optional(pass.to.as_ref());
    let Some(weights) = queue.optional(pass.weights.as_ref()) else {
        return to.map_or(Ok(()), |to| to.assign_rows_of(&from, &sources));
    };
    queue.blocks(&[rows], width).iter().try_for_each(|block| {
        let (own, slots) = (from.rows(&sources.block(block)).wide(), slots.block(block));
        to.iter().try_for_each(|to| to.block(block).assign(&own * weights.flat().rows(&slots).column()))?;
        pass.dots.iter().try_for_each(|[others, dots]| {
            queue
                .array(dots)
                .flat()
                .put_rows(&slots, &(&own * queue.array(others).block(block)).sum(1).flat())
        })
    })
}

pub(super) fn combine(queue: Queue<'_>, pass: &Pass<'_>) -> Result<()> {
    let (to, top_k) = (queue.array(pass.to.as_ref().expect("tokens are wanted")), pass.dispatch.top_k());
    let ([tokens, width], rows) = ([0, 1].map(|axis| to.shape()[axis]), pass.dispatch.sorted_rows(queue));
    let weights = queue.optional(pass.weights.as_ref()).map(|weights| weights.reshape(&[tokens, top_k, 1]));
    queue.blocks(&[tokens], top_k * width).iter().try_for_each(|block| {
        let to = to.block(block);
        let terms = queue.array(&pass.from).rows(&rows.block(block)).reshape(&[to.shape()[0], top_k, width]);
        to.assign(
            weights
                .iter()
                .fold(terms, |terms, weights| terms * weights.block(block))
                .sum(1)
                .reshape(to.shape()),
        )
    })
}
