// The number of targets that are not ignored, by one block.

KERNEL(1024) count_kept(const Index* target, i64 rows, i64 ignore_index, float* count) {
    int kept = 0;
#pragma unroll 8
    for (i64 row = threadIdx.x; row < rows; row += 1024) kept += target[row] != ignore_index;
    const float total = reduce_team<1024>(float(kept), 0.f, Add());
    if (threadIdx.x == 0) *count = total;
}
