// A merge sort of distinct keys, in which each key finds its own place.

// Where the key at `at` goes when four sorted runs, each of a power of two, are merged. It searches the other
// three in step, so that their loads overlap.
DEVICE u32 merged_position(const u64* keys, u32 count, u32 run, u32 at) {
    const u64 key = keys[at];
    u32 starts[3], ends[3], position = at & ~(3 * run);
    UNROLL for (int other = 0; other < 3; other++) starts[other] = ends[other] = (at & -run) ^ (other + 1) * run;
    const auto advance = [&](u32 step) {
        UNROLL for (u32& end : ends) {
            const u32 probe = end + step - 1;
            if ((keys[min(probe, count - 1)] < key) & (probe < count)) end += step;
        }
    };
    for (u32 step = run / 2; step > 0; step /= 2) advance(step);
    advance(1);
    UNROLL for (int other = 0; other < 3; other++) position += ends[other] - starts[other];
    return position;
}

KERNEL(FIRST_RUN) sort_first_runs(const Index* ids, i64 total, i64 limit, i64 skipped, u64* keys, FaultSite fault) {
    __shared__ u64 sorted[2][FIRST_RUN];
    await_earlier_kernels();
    const i64 position = thread_index();
    const int at = threadIdx.x, count = min(i64(FIRST_RUN), total - (position - at));
    if (at < count) {
        const i64 id = ids[position];
        const bool is_bad = id < 0 || id >= limit;
        if (is_bad) fault.raise(position, id, limit);
        sorted[0][at] = u64(is_bad || id == skipped ? limit : id) << 32 | position;
    }
    int turn = 0;
    for (int run = 1; run < count; run *= 4, turn ^= 1) {
        __syncthreads();
        if (at < count) sorted[turn ^ 1][merged_position(sorted[turn], count, run, at)] = sorted[turn][at];
    }
    __syncthreads();
    if (at < count) keys[position] = sorted[turn][at];
}

KERNEL(THREADS) merge_runs(const u64* keys, u64* merged, i64 count, i64 run) {
    await_earlier_kernels();
    const i64 at = thread_index();
    if (at < count) merged[merged_position(keys, count, run, at)] = keys[at];
}
