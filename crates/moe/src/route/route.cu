// Top-k routing, forward and backward. A warp takes a token, and its lane j the j-th best expert.

// As Rust's. What is absent is null.
struct Pass {
    Rows<const T> logits, upstream;
    T* out;
    i32* experts;
    i64 tokens, count, top_k, renormalise;
};

constexpr int TAKEN = -0x7fffffff - 1;

// With a negative number's other bits flipped, floats order as integers do. Adding 0 turns -0 into 0, and any NaN
// into the one whose bits are largest.
DEVICE int rank(float logit) {
    const int bits = __float_as_int(__fadd_rn(logit, 0.f));
    return bits ^ (bits >> 31 & 0x7fffffff);
}

KERNEL(THREADS) route(const __grid_constant__ Pass pass) {
    await_earlier_kernels();
    const i64 token = thread_index() / 32;
    if (token >= pass.tokens) return;
    const int lane = threadIdx.x % 32, count = pass.count;
    const T* logits = pass.logits[token];
    float values[PER_LANE];
    int ranks[PER_LANE], own = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
        values[i] = i * 32 + lane < count ? widen(logits[i * 32 + lane]) : -infinity();
        ranks[i] = i * 32 + lane < count ? rank(values[i]) : TAKEN;
    }
    const bool has_slot = lane < pass.top_k;
    // The caller has these too, and a replay does not check that they are unchanged.
    if (pass.upstream.first && has_slot) own = min(u32(pass.experts[token * pass.top_k + lane]), u32(count - 1));
    for (int slot = 0; !pass.upstream.first && slot < pass.top_k; slot++) {
        int best = TAKEN, expert = count;
        UNROLL for (int i = 0; i < PER_LANE; i++) best = max(best, ranks[i]);
        best = __reduce_max_sync(ALL_LANES, best);
        UNROLL for (int i = PER_LANE - 1; i >= 0; i--) expert = ranks[i] == best ? i * 32 + lane : expert;
        expert = __reduce_min_sync(ALL_LANES, expert);
        UNROLL for (int i = 0; i < PER_LANE; i++) ranks[i] = i * 32 + lane == expert ? TAKEN : ranks[i];
        if (lane == slot) own = expert;
    }

    const float logit = widen(logits[own]), largest = __shfl_sync(ALL_LANES, logit, 0);
    float chance = has_slot ? exp_fast(logit - largest) : 0.f, total = 0.f;
    UNROLL for (int i = 0; i < PER_LANE; i++) total += values[i] = exp_fast(values[i] - largest);
    total = reduce_lanes<32>(pass.renormalise ? chance : total, Add());
    chance /= total;
    if (!pass.upstream.first) {
        if (has_slot) pass.out[token * pass.top_k + lane] = narrow<T>(chance), pass.experts[token * pass.top_k + lane] = own;
        return;
    }
    const float upstream = has_slot ? widen(pass.upstream[token][lane]) : 0.f;
    const float expected = reduce_lanes<32>(chance * upstream, Add());
    T* out = pass.out + token * count;
    UNROLL for (int i = 0; i < PER_LANE; i++)
        if (i * 32 + lane < count) out[i * 32 + lane] = narrow<T>(pass.renormalise ? 0.f : values[i] * (-expected / total));
    // The chosen experts are written again, by other lanes.
    __syncwarp();
    if (has_slot) out[own] = narrow<T>(chance * (upstream - expected));
}
