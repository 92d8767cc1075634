// Moves rows between the order of tokens and the order of experts.

// A thread takes the border before one sorted row, or after the last. A bad expert's id is `experts`.
KERNEL(THREADS) index_rows(const u64* keys, i64 count, i64 experts, i32* offsets, i32* row_experts, i32* rows) {
    await_earlier_kernels();
    const i64 row = thread_index();
    if (row > count) return;
    const i64 expert = row < count ? keys[row] >> 32 : experts;
    for (i64 ended = row > 0 ? keys[row - 1] >> 32 : 0; ended < expert; ended++) offsets[ended] = row;
    if (row < count) row_experts[row] = expert, rows[u32(keys[row])] = row;
}

// As Rust's. What is absent is null.
struct Pass {
    const i32* rows;
    const W* weights;
    W* dots;
    Rows<const T> from;
    Rows<T> to;
    Rows<const T> others;
    i64 slots, top_k, packs_per_row;

    DEVICE float weight(i64 slot) const { return weights ? widen(weights[slot]) : 1.f; }
};

// Loads that a thread has on their way at once.
constexpr int BATCH = 4;

// A warp takes a slot. A token's warps are neighbours, so its row comes from memory once.
KERNEL(THREADS) spread(const __grid_constant__ Pass pass) {
    await_earlier_kernels();
    const i64 slot = thread_index() / 32;
    if (slot >= pass.slots) return;
    const i64 row = pass.rows[slot], width = pass.packs_per_row * PACK;
    const T* token = pass.from[u32(slot) / u32(pass.top_k)];
    const float weight = pass.weight(slot);
    float dot = 0.f;
    for (i64 first = threadIdx.x % 32 * PACK; first < width; first += BATCH * 32 * PACK) {
        Pack<T, PACK> own[BATCH], others[BATCH] = {};
        UNROLL for (int i = 0; i < BATCH; i++) {
            const i64 col = first + i * 32 * PACK;
            if (col < width) own[i].load(token + col);
            if (col < width && pass.dots) others[i].load(pass.others[row] + col);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const i64 col = first + i * 32 * PACK;
            if (col >= width) break;
            Floats<PACK> values = own[i].widened(), other = others[i].widened();
            UNROLL for (int j = 0; j < PACK; j++) dot += values[j] * other[j], values[j] *= weight;
            if (pass.to.first) store(pass.to[row] + col, values);
        }
    }
    if (!pass.dots) return;
    dot = reduce_lanes<32>(dot, Add());
    if (threadIdx.x % 32 == 0) pass.dots[slot] = narrow<W>(dot);
}

// A thread takes one pack of a token.
KERNEL(THREADS) combine(const __grid_constant__ Pass pass) {
    await_earlier_kernels();
    i64 token = thread_index();
    const i64 col = split_off(token, pass.packs_per_row) * PACK, end = (token + 1) * pass.top_k;
    if (end > pass.slots) return;
    Floats<PACK> sums = {};
    for (i64 first = token * pass.top_k; first < end; first += BATCH) {
        Pack<T, PACK> packs[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++)
            if (first + i < end) packs[i].load(pass.from[pass.rows[first + i]] + col);
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i >= end) break;
            const float weight = pass.weight(first + i);
            UNROLL for (int j = 0; j < PACK; j++) sums[j] += packs[i].widened()[j] * weight;
        }
    }
    store(pass.to[token] + col, sums);
}
