use backfuse_aclnn::Queue;
use backfuse_tensor::{DType, Result, Tensor};

pub(super) fn sort(
    queue: Queue<'_>,
    op: &'static str,
    ids: &Tensor,
    limit: usize,
    skipped: i64,
) -> Result<Tensor> {
    let (ids, is_bad) = queue.check_indices(op, &queue.array(ids).flat(), limit)?;
    let ids = (is_bad | ids.values().equals(skipped)).choose(limit, ids.values());
    let ((sorted, positions), keys) =
        (ids.cast(Queue::counting_dtype(limit)).sorted(false), queue.empty(ids.shape(), DType::I64));
    for (half, values) in [positions.values(), &sorted].into_iter().enumerate() {
        keys.words().narrow(1, half, 1).assign(values.column())?;
    }
    keys.into_tensor()
}
