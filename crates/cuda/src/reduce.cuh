// Reductions over a warp, a block and a cluster. The order is fixed, and every thread gets the same bits
// provided that `merge(a, b)` equals `merge(b, a)`.

struct Add {
    DEVICE float operator()(float a, float b) const { return a + b; }

    template <int N> DEVICE Floats<N> operator()(Floats<N> a, const Floats<N>& b) const {
        UNROLL for (int i = 0; i < N; i++) a[i] += b[i];
        return a;
    }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

DEVICE float swap_lanes(float value, int distance) { return __shfl_xor_sync(ALL_LANES, value, distance); }

DEVICE float2 swap_lanes(float2 value, int distance) {
    return make_float2(swap_lanes(value.x, distance), swap_lanes(value.y, distance));
}

template <int N> DEVICE Floats<N> swap_lanes(Floats<N> values, int distance) {
    UNROLL for (float& value : values.values) value = swap_lanes(value, distance);
    return values;
}

// Over each aligned group of LANES lanes, a power of two. The whole warp must call it.
template <int LANES, class Value, class Merge> DEVICE Value reduce_lanes(Value value, Merge merge) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = merge(value, swap_lanes(value, distance));
    return value;
}

// Of the whole warp, in one step. No value may be NaN.
DEVICE float largest_in_warp(float value) {
    // With a negative number's other bits flipped, floats order as integers do.
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(value)))));
}

// Over a team of TEAM threads: a power of two up to a warp, or whole warps, and then the whole block must call
// it. Consecutive calls must alternate `turn`, so that a fast warp does not overwrite what a slow one has yet to read.
template <int TEAM, class Value, class Merge>
DEVICE Value reduce_team(Value value, Value identity, Merge merge, int turn = 0) {
    value = reduce_lanes<(TEAM < 32 ? TEAM : 32)>(value, merge);
    if constexpr (TEAM > 32) {
        __shared__ Value parts[2][32];
        const int lane = threadIdx.x % 32;
        if (lane == 0) parts[turn][threadIdx.x / 32] = value;
        __syncthreads();
        value = reduce_lanes<32>(lane < TEAM / 32 ? parts[turn][threadIdx.x / TEAM * (TEAM / 32) + lane] : identity, merge);
    }
    return value;
}

// Gives every thread of CLUSTER blocks the value of each of their warps, any number of times. Every thread
// makes one, at the kernel's start. A value is a whole number of 16-byte words.
template <class Value, int THREADS, int CLUSTER> struct Exchange {
    static constexpr int WARPS = THREADS / 32, PARTS = WARPS * CLUSTER;
    // Rounds alternate between two sets, so that a fast warp does not overwrite what a slow one has yet to read.
    struct Shared {
        alignas(16) uint4 parts[2][PARTS][sizeof(Value) / 16];
        Barrier arrivals[2];
    };
    int round = 0;

    static DEVICE Shared& shared() {
        __shared__ Shared memory;
        return memory;
    }

    DEVICE Exchange() {
        if constexpr (CLUSTER > 1) {
            if (threadIdx.x < 2) shared().arrivals[threadIdx.x].init(1);
            announce_barriers();
        }
    }

    DEVICE const Value* operator()(const Value& value) {
        const int lane = threadIdx.x % 32, turn = round % 2;
        uint4* own = shared().parts[turn][blockIdx.x % CLUSTER * WARPS + threadIdx.x / 32];
        if constexpr (CLUSTER == 1) {
            if (lane == 0) *(Value*)own = value;
            __syncthreads();
        } else {
            // A block's shared memory may be written only once that block has started.
            if (round == 0) await_cluster();
            // Each block is handed every part, and counts their bytes. A cluster barrier would also wait for
            // this thread's stores to global memory.
            Barrier& arrivals = shared().arrivals[turn];
            if (threadIdx.x == 0) arrivals.expect(PARTS * sizeof(Value));
            if (lane < CLUSTER) UNROLL for (int i = 0; i < sizeof(Value) / 16; i++)
                arrivals.send(lane, own + i, ((const uint4*)&value)[i]);
            arrivals.wait(round / 2 % 2);
            __syncwarp();
        }
        round++;
        return (const Value*)shared().parts[turn];
    }
};
