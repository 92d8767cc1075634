// Work on all the targets, by one block.

struct Targets {
    const Index* at;
    i64 count;
};

// The sum of the kept targets' class weights, and their number.
KERNEL(THREADS) tally(Targets targets, i64 ignore_index, i64 classes, const float* weights, float* sums) {
    float total = 0.f;
    int kept = 0;
#pragma unroll 8
    for (i64 token = threadIdx.x; token < targets.count; token += THREADS) {
        const i64 target = targets.at[token];
        if (target == ignore_index) continue;
        total += weights && u64(target) < classes ? weights[target] : 1.f;
        kept++;
    }
    const float both[2] = {reduce_team<THREADS>(total, 0.f, Add(), 0),
                           reduce_team<THREADS>(float(kept), 0.f, Add(), 1)};
    if (threadIdx.x == 0) sums[0] = both[0], sums[1] = both[1];
}

// Kept tokens fill `order` from its start, and ignored ones from its end.
KERNEL(THREADS) kept_first(Targets targets, i64 ignore_index, i64 most_kept, i64* order, FaultSite fault) {
    __shared__ int kept_by_warp[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    i64 kept_so_far = 0;
    for (i64 first = 0; first < targets.count; first += THREADS) {
        const i64 token = first + threadIdx.x;
        const bool is_kept = token < targets.count && targets.at[token] != ignore_index;
        const u32 kept_lanes = __ballot_sync(ALL_LANES, is_kept);
        if (lane == 0) kept_by_warp[warp] = __popc(kept_lanes);
        __syncthreads();
        const int kept = kept_by_warp[lane];
        __syncthreads();
        const i64 place = kept_so_far + __reduce_add_sync(ALL_LANES, lane < warp ? kept : 0) +
                          __popc(kept_lanes & ((1u << lane) - 1));
        kept_so_far += __reduce_add_sync(ALL_LANES, kept);
        if (is_kept && place == most_kept) fault.raise(token, place, most_kept);
        if (token < targets.count) order[is_kept ? place : targets.count - 1 - (token - place)] = token;
    }
}
