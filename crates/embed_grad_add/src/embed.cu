// Embedding lookup and gradient. A key is an id in the high half and a token's position in the low half,
// so keys are distinct and sorting them groups each id's tokens in order.

struct Extent { i64 tokens, packs_per_row, vocabulary; };

KERNEL(THREADS) lookup(Extent extent, Rows<const T> table, const Index* ids, Rows<T> out, FaultSite fault) {
    i64 token = thread_index();
    const i64 col = split_off(token, extent.packs_per_row) * PACK;
    if (token >= extent.tokens) return;
    const i64 id = ids[token];
    auto pack = Pack<T, PACK>::narrowed(splat<PACK>(not_a_number()));
    if (id >= 0 && id < extent.vocabulary) pack.load(table[id] + col);
    else if (col == 0) fault.raise(token, id, extent.vocabulary);
    pack.store(out[token] + col);
}

// The number of `keys[begin..end]`, which are sorted, that are below `key`.
template <class Position> DEVICE Position count_below(const u64* keys, Position begin, Position end, u64 key) {
    Position low = begin;
    while (low < end) {
        const Position middle = (low + end) / 2;
        if (keys[middle] < key) low = middle + 1;
        else end = middle;
    }
    return low - begin;
}

// Where the key at `at` goes when its sorted run, of a power of two, is merged with its neighbour.
template <class Position> DEVICE Position merged_position(const u64* keys, Position count, Position run, Position at) {
    const Position other = min((at & -run) ^ run, count);
    return (at & ~run) + count_below(keys, other, min(other + run, count), keys[at]);
}

KERNEL(FIRST_RUN) sort_first_runs(Extent extent, const Index* ids, u64* keys, FaultSite fault) {
    __shared__ u64 sorted[2][FIRST_RUN];
    const i64 token = thread_index();
    const int at = threadIdx.x, count = min(i64(FIRST_RUN), extent.tokens - (token - at));
    if (at < count) {
        const i64 id = ids[token];
        if (id < 0 || id >= extent.vocabulary) fault.raise(token, id, extent.vocabulary);
        sorted[0][at] = u64(id) << 32 | token;
    }
    int turn = 0;
    for (int run = 1; run < count; run *= 2, turn ^= 1) {
        __syncthreads();
        if (at < count) sorted[turn ^ 1][merged_position(sorted[turn], count, run, at)] = sorted[turn][at];
    }
    __syncthreads();
    if (at < count) keys[token] = sorted[turn][at];
}

KERNEL(THREADS) merge_runs(const u64* keys, u64* merged, i64 count, i64 run) {
    const i64 at = thread_index();
    if (at < count) merged[merged_position(keys, count, run, at)] = keys[at];
}

// The threads of an id's first token add all of that id's rows.
KERNEL(THREADS) add_rows(Extent extent, const u64* keys, Rows<const G> out_grad, Rows<T> main_grad, FaultSite fault) {
    i64 at = thread_index();
    const i64 col = split_off(at, extent.packs_per_row) * PACK;
    if (at >= extent.tokens || fault.raised()) return;
    const u64 id = keys[at] >> 32;
    if (at > 0 && keys[at - 1] >> 32 == id) return;
    const bool repeats = at + 1 < extent.tokens && keys[at + 1] >> 32 == id;
    const i64 end = at + (repeats ? count_below(keys, at, extent.tokens, (id + 1) << 32) : 1);
    Floats<PACK> total = load<PACK>(main_grad[id] + col);
#pragma unroll 8
    for (; at < end; at++) {
        const Floats<PACK> addend = load<PACK>(out_grad[u32(keys[at])] + col);
        UNROLL for (int i = 0; i < PACK; i++) total[i] += addend[i];
    }
    store(main_grad[id] + col, total);
}
