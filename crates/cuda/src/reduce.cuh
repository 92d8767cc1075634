// Reductions over a warp, a block and a cluster. The order is fixed, and every thread gets the same bits
// provided that `merge(a, b)` equals `merge(b, a)`.

struct Add {
    DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

DEVICE float swap_lanes(float value, int distance) { return __shfl_xor_sync(ALL_LANES, value, distance); }

DEVICE float2 swap_lanes(float2 value, int distance) {
    return make_float2(swap_lanes(value.x, distance), swap_lanes(value.y, distance));
}

// Over each aligned group of LANES lanes, a power of two. The whole warp must call it.
template <int LANES, class Value, class Merge> DEVICE Value reduce_lanes(Value value, Merge merge) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) value = merge(value, swap_lanes(value, distance));
    return value;
}

// A kernel that reduces over a cluster calls this first: a block's shared memory may be written only
// once that block has started.
template <int CLUSTER> DEVICE void announce_start() {
    if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;");
}

// Over a team of TEAM threads in each of CLUSTER blocks. A team is a power of two up to a warp, or the
// whole block. Consecutive calls must alternate `turn`, so that a fast warp does not overwrite what a
// slow one has yet to read. A cluster can reduce once.
template <int TEAM, int CLUSTER = 1, class Value, class Merge>
DEVICE Value reduce_team(Value value, Value identity, Merge merge, int turn = 0) {
    value = reduce_lanes<(TEAM < 32 ? TEAM : 32)>(value, merge);
    if constexpr (TEAM * CLUSTER > 32) {
        constexpr int WARPS = TEAM / 32, PARTS = WARPS * CLUSTER;
        __shared__ Value parts[2][PARTS];
        const int lane = threadIdx.x % 32;
        Value* own = &parts[turn][blockIdx.x % CLUSTER * WARPS + threadIdx.x / 32];
        if constexpr (CLUSTER == 1) {
            if (lane == 0) *own = value;
            __syncthreads();
        } else {
            asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
            // Each block is handed every part, so none needs another's memory after the barrier.
            if (lane < CLUSTER) {
                Value* remote;
                asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(own), "r"(lane));
                *remote = value;
            }
            __syncwarp();
            asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
        }
        value = lane < PARTS ? parts[turn][lane] : identity;
        UNROLL for (int first = 32; first < PARTS; first += 32)
            if (first + lane < PARTS) value = merge(value, parts[turn][first + lane]);
        value = reduce_lanes<32>(value, merge);
    }
    return value;
}
