// The L1 loss, forward and backward. A block takes one part.

constexpr int PACK = 16 / sizeof(T), PACKS = PART / THREADS / PACK;

// As Rust's. What is absent is null.
struct Pass {
    const T *input, *target, *upstream;
    T* outputs[2];
    float* sums;
    i64 count, has_one_upstream;
    Number divisor;
};

// Returns the sum of the losses of N elements.
template <int N> DEVICE float apply(const Pass& pass, i64 at, Floats<N> values, const Floats<N>& targets) {
    float total = 0.f;
    if (pass.upstream) {
        const Floats<N> upstream =
            pass.has_one_upstream ? splat<N>(widen(*pass.upstream) / pass.divisor) : load<N>(pass.upstream + at);
        UNROLL for (int i = 0; i < N; i++) {
            const float difference = values[i] - targets[i];
            values[i] = upstream[i] * (difference > 0.f ? 1.f : difference < 0.f ? -1.f : 0.f);
        }
    } else {
        UNROLL for (int i = 0; i < N; i++) total += values[i] = fabsf(values[i] - targets[i]);
    }
    if (pass.outputs[0]) store(pass.outputs[0] + at, values);
    UNROLL for (float& value : values.values) value = -value;
    if (pass.outputs[1]) store(pass.outputs[1] + at, values);
    return total;
}

KERNEL(THREADS) l1_loss(const __grid_constant__ Pass pass) {
    await_earlier_kernels();
    const i64 first = i64(blockIdx.x) * PART;
    float total = 0.f;
    if (first + PART <= pass.count) {
        const auto place = [&](int i) { return first + (i * THREADS + threadIdx.x) * PACK; };
        Pack<T, PACK> inputs[PACKS], targets[PACKS];
        UNROLL for (int i = 0; i < PACKS; i++)
            inputs[i].load(pass.input + place(i)), targets[i].load(pass.target + place(i));
        UNROLL for (int i = 0; i < PACKS; i++) total += apply(pass, place(i), inputs[i].widened(), targets[i].widened());
    } else {
        for (i64 at = first + threadIdx.x; at < pass.count; at += THREADS)
            total += apply(pass, at, load<1>(pass.input + at), load<1>(pass.target + at));
    }
    if (!pass.sums) return;
    total = reduce_team<THREADS>(total, 0.f, Add());
    if (threadIdx.x == 0) pass.sums[blockIdx.x] = total;
}
