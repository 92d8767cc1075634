// One pass of a sum: [outer, len, inner] becomes [outer, parts, inner].

struct Pass {
    i64 outer, len, inner, chunk, parts, square;
    float factor;
};

// Every `stride`-th term of one part, from `first` on.
DEVICE float sum_terms(const T* input, const Pass& pass, i64 part, int first, int stride) {
    const i64 skipped = split_off(part, pass.parts) * pass.chunk;
    const int terms = min(pass.chunk, pass.len - skipped);
    input += (part * pass.len + skipped) * pass.inner;
    float total = 0.f;
#pragma unroll 8
    for (int term = first; term < terms; term += stride) {
        const float value = widen(input[term * pass.inner]);
        total += pass.square ? value * value : value;
    }
    return total;
}

template <int TEAM> DEVICE void sum_runs(const T* input, Out* sums, const Pass& pass) {
    await_earlier_kernels();
    const i64 part = thread_index() / TEAM;
    if (part >= pass.outer * pass.parts) return;
    const float total = reduce_team<TEAM>(sum_terms(input, pass, part, threadIdx.x % TEAM, TEAM), 0.f, Add());
    if (threadIdx.x % TEAM == 0) sums[part] = narrow<Out>(total * pass.factor);
}

KERNEL(THREADS) sum_short_runs(const T* input, Out* sums, Pass pass) { sum_runs<32>(input, sums, pass); }

KERNEL(THREADS) sum_long_runs(const T* input, Out* sums, Pass pass) { sum_runs<THREADS>(input, sums, pass); }

// A block takes 32 columns, and each of its 32 warps every 32nd row.
KERNEL(THREADS) sum_columns(const T* input, Out* sums, Pass pass) {
    __shared__ float totals[32][33];
    await_earlier_kernels();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    i64 part = blockIdx.x;
    const i64 col = split_off(part, (pass.inner + 31) / 32) * 32;
    totals[warp][lane] = col + lane < pass.inner ? sum_terms(input + col + lane, pass, part, warp, 32) : 0.f;
    __syncthreads();
    const float total = reduce_lanes<32>(totals[lane][warp], Add());
    if (lane == 0 && col + warp < pass.inner) sums[part * pass.inner + col + warp] = narrow<Out>(total * pass.factor);
}
