use backfuse_aclnn::Queue;
use backfuse_tensor::Result;

use super::{PART, Pass};
use crate::sum::ascend::sum_chunks;

pub(super) fn run(queue: Queue<'_>, pass: &Pass) -> Result<()> {
    let (inputs, count) = (pass.inputs.each_ref().map(|input| queue.array(input)), pass.inputs[0].numel());
    if let Some(sums) = &pass.sums {
        let sums = queue.array(sums).reshape(&[1, sums.numel(), 1]);
        let inputs = inputs.map(|input| input.reshape(&[1, count, 1]));
        return sum_chunks(inputs, PART, &sums, |[input, target]| (input - target).abs().sum(2));
    }
    queue.blocks(&[count], 1).iter().try_for_each(|block| {
        let difference = inputs[0].block(block) - inputs[1].block(block);
        let values = match queue.optional(pass.upstream.as_ref()) {
            Some(upstream) => {
                let sign = difference.is_above(0.0).choose(1.0, difference.is_below(0.0).choose(-1.0, 0.0));
                upstream.block(block) / pass.divisor * sign
            }
            None => difference.abs(),
        };
        let mut outputs =
            pass.outputs.iter().zip([1.0, -1.0]).filter_map(|(out, sign)| Some((out.as_ref()?, sign)));
        outputs.try_for_each(|(out, sign)| queue.array(out).flat().block(block).assign(&values * sign))
    })
}
