use backfuse_aclnn::Queue;
use backfuse_tensor::{Result, Tensor};

use crate::tokens::ascend::Targets;

pub fn correct(
    queue: Queue<'_>,
    [softmax, target, upstream]: [&Tensor; 3],
    ignore_index: i64,
    gradient: &Tensor,
) -> Result<()> {
    let targets = Targets::new(&queue.array(target), softmax.shape()[1], ignore_index);
    targets.report(super::OP, |row| row.values().clone())?;
    let (own, gradient) = (queue.array(softmax).columns(&targets.classes), queue.array(gradient));
    gradient.put_columns(&targets.classes, &((own - 1.0) * queue.array(upstream)))?;
    gradient.fill_where(&targets.is_ignored, 0.0)
}
