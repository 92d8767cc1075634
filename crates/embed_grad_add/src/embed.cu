// Embedding lookup and gradient. The gradient reads sorted keys: an id in the high half, a token in the low.

struct Extent { i64 tokens, packs_per_row, vocabulary, chunk, long_run; };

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

struct Keys {
    const u64* sorted;
    i64 count;

    DEVICE u32 id(u32 at) const { return sorted[at] >> 32; }
    DEVICE u32 token(u32 at) const { return sorted[at]; }
    DEVICE bool has(u32 at, u32 wanted) const { return (id(min(at, u32(count - 1))) == wanted) & (at < count); }

    // The last key with the id of the one `at`, going up or down. Most runs are short, so the steps grow before
    // they shrink. A step down from 0 wraps around to beyond `count`.
    DEVICE u32 end_of_run(u32 at, int direction) const {
        const u32 wanted = id(at);
        u32 step = 1;
        for (; has(at + step * direction, wanted); step *= 2) at += step * direction;
        while (step /= 2) at += has(at + step * direction, wanted) ? step * direction : 0;
        return at;
    }
};

// A thread's N packs of a row's sum. Neighbouring threads hold neighbouring packs.
template <int N> struct Total {
    i64 place;
    int cols[N];
    bool exists[N];
    Floats<PACK> sums[N] = {};

    DEVICE Total(const Extent& extent, i64 thread) : place(thread) {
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

    DEVICE void read(const T* row) {
        UNROLL for (int i = 0; i < N; i++) sums[i] = load<PACK>(row + cols[i]);
    }

    template <class U> DEVICE void write(U* row) const {
        UNROLL for (int i = 0; i < N; i++)
            if (exists[i]) store(row + cols[i], sums[i]);
    }
};

struct Addition {
    static constexpr int MANY = PACK > 4 ? 8 : 16;
    Extent extent;
    Keys keys;
    Rows<const G> out_grad;
    Rows<float> partial;
    Rows<T> main_grad;
    FaultSite fault;

    DEVICE auto tokens() const {
        return [this](u32 at) { return out_grad[keys.token(at)]; };
    }

    // Sums an aligned chunk of keys if it has only one id, so that a frequent id is shared among many threads.
    DEVICE void sum_chunk(i64 thread) const {
        Total<1> total(extent, thread);
        const i64 begin = total.place * extent.chunk, end = begin + extent.chunk;
        if (end > extent.tokens || keys.id(begin) != keys.id(end - 1) || keys.id(begin) == extent.vocabulary) return;
        total.add<MANY, G>(begin, end, tokens());
        total.write(partial[total.place]);
    }

    // A run of at least `long_run` keys belongs to the first multiple of that in it. Its threads hold one pack each,
    // and have many rows on their way.
    DEVICE void add_long_run(i64 thread) const {
        Total<1> total(extent, thread);
        if (total.place * extent.long_run >= extent.tokens) return;
        const u32 chunk = extent.chunk, long_run = extent.long_run, at = total.place * long_run, id = keys.id(at);
        // Not `||`: most threads leave here, and its loads would wait for each other.
        const bool may_be_long = keys.has(at - long_run / 2, id) | keys.has(at + long_run / 2, id);
        if (fault.raised() | (id == extent.vocabulary) | keys.has(at - long_run, id) | !may_be_long) return;
        const u32 begin = keys.end_of_run(at, -1);
        if (!keys.has(begin + long_run - 1, id)) return;
        total.read(main_grad[id]);
        const u32 end = keys.end_of_run(at, 1) + 1;
        const u32 chunks_begin = min((begin + chunk - 1) & -chunk, end), chunks_end = max(end & -chunk, chunks_begin);
        total.add<MANY, G>(begin, chunks_begin, tokens());
        total.add<MANY, float>(chunks_begin / chunk, chunks_end / chunk, [&](u32 index) { return partial[index]; });
        total.add<MANY, G>(chunks_end, end, tokens());
        total.write(main_grad[id]);
    }

    // Any other run belongs to its first key.
    DEVICE void add_short_run(i64 thread) const {
        Total<PACKS> total(extent, thread);
        if (total.place >= extent.tokens) return;
        const u32 begin = total.place, id = keys.id(begin), long_run = extent.long_run;
        const bool is_long = keys.has(begin + long_run - 1, id);
        if (fault.raised() | (id == extent.vocabulary) | keys.has(begin - 1, id) | is_long) return;
        total.read(main_grad[id]);
        total.add<2, G>(begin, keys.end_of_run(begin, 1) + 1, tokens());
        total.write(main_grad[id]);
    }
};

KERNEL(THREADS) sum_chunks(const __grid_constant__ Addition addition) {
    await_earlier_kernels();
    addition.sum_chunk(thread_index());
}

// Long runs come first, so that the rest hides their latency.
KERNEL(THREADS, 4) add_rows(const __grid_constant__ Addition addition, i64 long_blocks) {
    await_earlier_kernels();
    if (blockIdx.x < long_blocks) addition.add_long_run(thread_index());
    else addition.add_short_run(thread_index() - long_blocks * THREADS);
}
