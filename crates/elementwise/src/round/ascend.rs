use backfuse_aclnn::Queue;
use backfuse_tensor::{Result, Tensor};

pub(super) fn run(queue: Queue<'_>, input: &Tensor, out: &Tensor) -> Result<()> {
    let bits = 8 * out.dtype().size();
    let end = 2f32.powi(bits as i32 - 1);
    queue.blocks(&[input.numel()], 1).iter().try_for_each(|block| {
        let values = queue.array(input).block(block).wide();
        let nearest = values.round();
        let is_bad = nearest.is_below(-end) | !nearest.is_below(end);
        queue.report((super::OP, super::refusal), &is_bad, |first| {
            [(first.values() + block.0[0].start).into(), values.words().rows(first).into(), bits.into()]
        })?;
        queue.array(out).flat().block(block).assign(is_bad.choose(0.0, nearest))
    })
}
