// A merge sort of distinct keys, in which each key finds its own place.

// Where the key at `at` goes when WAYS sorted runs, each of a power of two, are merged. It searches all of them
// in step, so that their loads overlap.
template <int WAYS, class Position>
DEVICE Position merged_position(const u64* keys, Position count, Position run, Position at) {
    const u64 key = keys[at];
    const Position first = at & -(run * WAYS);
    Position below[WAYS] = {}, position = first;
    const auto advance = [&](Position step) {
        UNROLL for (int way = 0; way < WAYS; way++) {
            const Position probe = first + way * run + below[way] + step - 1;
            if ((keys[min(probe, count - 1)] < key) & (probe < count)) below[way] += step;
        }
    };
    for (Position step = run / 2; step > 0; step /= 2) advance(step);
    advance(1);
    UNROLL for (int way = 0; way < WAYS; way++) position += below[way];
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
        if (at < count) sorted[turn ^ 1][merged_position<4>(sorted[turn], count, run, at)] = sorted[turn][at];
    }
    __syncthreads();
    if (at < count) keys[position] = sorted[turn][at];
}

KERNEL(THREADS) merge_runs(const u64* keys, u64* merged, i64 count, i64 run) {
    await_earlier_kernels();
    const i64 at = thread_index();
    if (at < count) merged[merged_position<MERGED_RUNS>(keys, count, run, at)] = keys[at];
}
