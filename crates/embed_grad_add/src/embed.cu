// Embedding lookup and gradient. The gradient reads sorted keys: an id in the high half, a token in the low.

struct Extent { i64 tokens, packs_per_row, vocabulary, chunk; };

KERNEL(THREADS) lookup(Extent extent, Rows<const T> table, const Index* ids, Rows<T> out, FaultSite fault) {
    await_earlier_kernels();
    i64 token = thread_index();
    const i64 col = split_off(token, extent.packs_per_row) * PACK;
    if (token >= extent.tokens) return;
    const i64 id = ids[token];
    auto pack = Pack<T, PACK>::narrowed(splat<PACK>(not_a_number()));
    if (id >= 0 && id < extent.vocabulary) pack.load(table[id] + col);
    else if (col == 0) fault.raise(token, id, extent.vocabulary);
    pack.store(out[token] + col);
}

// A thread's N packs of a row's sum. Neighbouring threads hold neighbouring packs.
template <int N> struct Total {
    i64 place;
    int cols[N];
    bool exists[N];
    Floats<PACK> sums[N] = {};

    DEVICE Total(const Extent& extent) : place(thread_index()) {
        const int threads = (extent.packs_per_row + N - 1) / N, own = split_off(place, threads);
        UNROLL for (int i = 0; i < N; i++) {
            exists[i] = own + i * threads < extent.packs_per_row;
            cols[i] = (exists[i] ? own + i * threads : own) * PACK;
        }
    }

    // Adds `row(begin..end)` in order, with up to AT_ONCE of them on their way.
    template <int AT_ONCE, class U, class Row> DEVICE void add(u32 begin, u32 end, Row row) {
        for (; begin < end; begin += AT_ONCE) {
            Pack<U, PACK> packs[AT_ONCE][N];
            UNROLL for (int step = 0; step < AT_ONCE; step++)
                if (begin + step < end) UNROLL for (int i = 0; i < N; i++) packs[step][i].load(row(begin + step) + cols[i]);
            UNROLL for (int step = 0; step < AT_ONCE; step++)
                if (begin + step < end) UNROLL for (int i = 0; i < N; i++)
                    UNROLL for (int j = 0; j < PACK; j++) sums[i][j] += packs[step][i].widened()[j];
        }
    }

    template <class U> DEVICE void write(U* row) const {
        UNROLL for (int i = 0; i < N; i++)
            if (exists[i]) store(row + cols[i], sums[i]);
    }
};

// Sums each aligned chunk of keys that has only one id, so that a frequent id is shared among many threads.
KERNEL(THREADS) sum_chunks(Extent extent, const u64* keys, Rows<const G> out_grad, Rows<float> partial) {
    await_earlier_kernels();
    Total<1> total(extent);
    const i64 begin = total.place * extent.chunk, end = begin + extent.chunk;
    if (end > extent.tokens || keys[begin] >> 32 != keys[end - 1] >> 32 || keys[begin] >> 32 == extent.vocabulary) return;
    total.add<16, G>(begin, end, [&](u32 at) { return out_grad[u32(keys[at])]; });
    total.write(partial[total.place]);
}

// Just past the last key with the id of `keys[at]`. Most runs are short, so the steps grow before they shrink.
DEVICE u32 end_of_run(const u64* keys, u32 at, u32 count) {
    const u32 id = keys[at] >> 32;
    const auto goes_on = [&](u32 step) { return at + step < count && keys[at + step] >> 32 == id; };
    u32 step = 1;
    for (; goes_on(step); step *= 2) at += step;
    while (step /= 2) at += goes_on(step) ? step : 0;
    return at + 1;
}

// The threads of an id's first token add all of that id's rows.
KERNEL(THREADS, MIN_BLOCKS) add_rows(Extent extent, const u64* keys, Rows<const G> out_grad, Rows<const float> partial,
                         Rows<T> main_grad, FaultSite fault) {
    await_earlier_kernels();
    Total<PACKS> total(extent);
    if (total.place >= extent.tokens) return;
    const u32 begin = total.place, id = keys[begin] >> 32, before = keys[max(begin, 1u) - 1] >> 32;
    if (fault.raised() | (id == extent.vocabulary) | (begin > 0 & before == id)) return;
    UNROLL for (int i = 0; i < PACKS; i++) total.sums[i] = load<PACK>(main_grad[id] + total.cols[i]);

    const u32 end = end_of_run(keys, begin, extent.tokens), chunk = extent.chunk;
    const u32 chunks_begin = min((begin + chunk - 1) & -chunk, end), chunks_end = max(end & -chunk, chunks_begin);
    const int shift = __ffs(chunk) - 1;
    const auto token = [&](u32 at) { return out_grad[u32(keys[at])]; };
    total.add<ROWS_AT_ONCE, G>(begin, chunks_begin, token);
    total.add<(ROWS_AT_ONCE + 1) / 2, float>(chunks_begin >> shift, chunks_end >> shift, [&](u32 at) { return partial[at]; });
    total.add<ROWS_AT_ONCE, G>(chunks_end, end, token);
    total.write(main_grad[id]);
}
