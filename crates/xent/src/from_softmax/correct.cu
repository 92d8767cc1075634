// A block a row: its target's gradient, or zeros if it is ignored.

KERNEL(256) correct(Rows<const P> softmax, const Index* targets, const float* upstream, i64 classes, i64 ignore_index,
                    Rows<T> gradient, FaultSite fault) {
    const i64 row = blockIdx.x, target = targets[row];
    if (target == ignore_index) {
        for (i64 at = threadIdx.x; at < classes; at += blockDim.x) gradient[row][at] = narrow<T>(0.f);
    } else if (threadIdx.x == 0) {
        if (u64(target) >= classes) return fault.raise(row, target, classes);
        gradient[row][target] = narrow<T>((widen(softmax[row][target]) - 1.f) * upstream[row]);
    }
}
