use backfuse_aclnn::{Array, Queue};
use backfuse_tensor::{Result, Tensor};

use super::Pass;

pub(super) fn run(queue: Queue<'_>, pass: Pass, input: &Tensor, sums: &Tensor) -> Result<()> {
    let input = queue.array(input).reshape(&[pass.outer, pass.len, pass.inner]);
    let sums = queue.array(sums).reshape(&[pass.outer, pass.parts(), pass.inner]);
    sum_chunks([input], pass.chunk, &sums, |[terms]| {
        let terms = terms.wide();
        if pass.square { &terms * &terms } else { terms }.sum(2) * pass.factor
    })
}

/// From inputs `[outer, len, inner]` to `sums [outer, parts, inner]`. `sum` gets blocks of them as
/// `[outer, parts, chunk, inner]`, and reduces the chunk's axis.
pub fn sum_chunks<'a, const N: usize>(
    inputs: [Array<'a>; N],
    chunk: usize,
    sums: &Array<'a>,
    sum: impl Fn([Array<'a>; N]) -> Array<'a>,
) -> Result<()> {
    let [outer, len, inner] = [0, 1, 2].map(|axis| inputs[0].shape()[axis]);
    let whole = len / chunk;
    for (first, parts, terms) in [(0, whole, chunk), (whole, len.div_ceil(chunk) - whole, len % chunk)] {
        for block in sums.queue().blocks(&[outer, parts, inner], terms) {
            let cut = |input: &Array<'a>| {
                let chunks =
                    input.narrow(1, first * chunk, parts * terms).reshape(&[outer, parts, terms, inner]);
                chunks.transpose(2, 3).block(&block).transpose(2, 3)
            };
            let sums = sums.narrow(1, first, parts).block(&block);
            sums.assign(sum(inputs.each_ref().map(cut)).reshape(sums.shape()))?;
        }
    }
    Ok(())
}
