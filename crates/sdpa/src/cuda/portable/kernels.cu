// Attention, forward and backward. Scores live only in registers, and are handled as powers of two.

enum { FORWARD, GRAD_Q, GRAD_KV, GRAD_K, GRAD_V };

// For each query.
struct Statistics {
    float* log_sums;
    // Apart from the log sums only if BIASED, where they may be so large as to swallow them.
    float* maxima;
    // upstream · out: the mean of upstream · value under the query's probabilities.
    float* expected;
};

struct Tensors {
    Heads<const T> q, k, v, upstream;
    Heads<T> out, grad_q, grad_k, grad_v;
    Statistics statistics;
};

// Shared memory: the resident tiles, two turns of two streamed tiles, two turns of each row's statistics, and the mask.
constexpr int RESIDENT_TILES = STAGE == FORWARD ? 1 : 2;
DEVICE Tile<ROWS> resident(int which) { return {shared_memory + which * Tile<ROWS>::BYTES}; }
DEVICE Tile<COLS> streamed(int turn, int which) {
    return {resident(RESIDENT_TILES).first + (turn * 2 + which) * Tile<COLS>::BYTES};
}
DEVICE float* row_numbers(int turn, int which) { return (float*)streamed(2, 0).first + (turn * 3 + which) * COLS; }
DEVICE char* mask_memory() { return (char*)row_numbers(2, 0); }

DEVICE bool sees_any(const Band& band, int col) {
    return band.from(warp_row() / LOCKSTEP_ROWS * LOCKSTEP_ROWS, col).sees_any(LOCKSTEP_ROWS, COLS);
}

// A block of queries, and the keys and values that stream past it.
struct QueryBlock : Place<false> {
    const Problem& problem;
    int first, key_begin, key_end;
    Rows<const T> k, v;

    DEVICE QueryBlock(const Problem& problem, const Tensors& tensors) : Place(problem, ROWS, blockIdx.x), problem(problem) {
        first = sequence.first_query + first_row, key_begin = band.begin(), key_end = band.end(ROWS);
        k = tensors.k.tokens(batch, head / problem.group()), v = tensors.v.tokens(batch, head / problem.group());
    }

    template <class Element> DEVICE void fetch(Tile<ROWS> tile, const Heads<Element>& heads, int size) const {
        const Rows<Element> tokens = heads.tokens(batch, head);
        tile.fetch({tokens.first, tokens.pitch}, first, first + band.rows, size);
    }

    DEVICE void fetch_keys(int turn, int key) const {
        if (key >= key_end) return;
        streamed(turn, 0).fetch(k, sequence.first_key + key, sequence.first_key + key_end, problem.size);
        streamed(turn, 1).fetch(v, sequence.first_key + key, sequence.first_key + key_end, problem.value_size);
    }

    // Calls `visit` with the turn and the patch of each tile of keys that the warp sees.
    template <class Visit> DEVICE void each_patch(const Options& options, Visit visit) const {
        for (int key = key_begin, turn = 0; key < key_end; key += COLS, turn ^= 1) {
            await_copies();
            fetch_keys(turn ^ 1, key + COLS);
            if (!sees_any(band, key)) continue;
            visit(turn, Patch<false>{problem, options, batch, head, first + warp_row(), sequence.first_key + key,
                                     band.from(warp_row(), key)});
        }
        if (key_begin >= key_end) await_copies();
    }

    // Of the warp's first row.
    DEVICE i64 index() const { return problem.query_index(batch, head, first + warp_row()); }

    DEVICE void store(const Heads<T>& heads, int size, const Fragment<SIZE>& sums) const {
        store_rows(heads.tokens(batch, head), first, first + band.rows, size, sums);
    }
};

KERNEL(THREADS, 1)
attend(const __grid_constant__ Problem problem, const __grid_constant__ Options options,
       const __grid_constant__ Tensors tensors) {
    if constexpr (STAGE != FORWARD) return;
    const QueryBlock block(problem, tensors);
    if (block.band.rows <= 0) return;
    block.fetch(resident(0), tensors.q, problem.size);
    block.fetch_keys(0, block.key_begin);
    Fragment<SIZE> sums = {};
    Softmax softmax;
    block.each_patch(options, [&](int turn, const Patch<false>& patch) {
        Fragment<COLS> scores;
        score(scores, resident(0), streamed(turn, 0));
        patch.fetch_mask();
        const u32 kept = patch.draw();
        await(scores);
        patch.to_exponents(scores);
        softmax.add(scores, 1.f);
        drop(scores, kept);
        sums.scale(softmax.shrink[0], softmax.shrink[1]);
        add_weighted(sums, Weights(scores), streamed(turn, 1));
        await(sums);
    });
    const Statistics& statistics = tensors.statistics;
    softmax.finish(sums, options.boost, block.band.rows - warp_row(), statistics.log_sums + block.index(),
                   BIASED ? statistics.maxima + block.index() : nullptr);
    block.store(tensors.out, problem.value_size, sums);
}

KERNEL(THREADS, 1)
attend_grad_q(const __grid_constant__ Problem problem, const __grid_constant__ Options options,
              const __grid_constant__ Tensors tensors) {
    if constexpr (STAGE != GRAD_Q) return;
    const QueryBlock block(problem, tensors);
    if (block.band.rows <= 0) return;
    // The output borrows the second turn's tiles until the loop starts.
    static_assert(ROWS <= 2 * COLS);
    const Tile<ROWS> out = {streamed(1, 0).first};
    block.fetch(resident(0), tensors.q, problem.size);
    block.fetch(resident(1), tensors.upstream, problem.value_size);
    block.fetch(out, tensors.out, problem.value_size);
    block.fetch_keys(0, block.key_begin);
    await_copies();
    float log_sum[2], max[2], expected[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int index = 0; index < ROW_CHUNKS; index += 4) {
            const Floats<CHUNK> a = load<CHUNK>((T*)out.chunk(thread_row(half), index + lane() % 4));
            const Floats<CHUNK> b = load<CHUNK>((T*)resident(1).chunk(thread_row(half), index + lane() % 4));
            UNROLL for (int i = 0; i < CHUNK; i++) expected[half] += a[i] * b[i];
        }
        expected[half] = reduce_lanes<4>(expected[half], Add());
        const bool has_row = thread_row(half) < block.band.rows;
        const i64 index = block.index() + Fragment<COLS>::row(half);
        log_sum[half] = has_row ? tensors.statistics.log_sums[index] : infinity();
        max[half] = BIASED && has_row ? tensors.statistics.maxima[index] : 0.f;
        if (has_row && lane() % 4 == 0) tensors.statistics.expected[index] = expected[half];
    }
    if (!tensors.grad_q.first) return;

    Fragment<SIZE> sums = {};
    block.each_patch(options, [&](int turn, const Patch<false>& patch) {
        Fragment<COLS> scores, products;
        score(scores, resident(0), streamed(turn, 0));
        score(products, resident(1), streamed(turn, 1));
        patch.fetch_mask();
        const u32 kept = patch.draw();
        await(scores, products);
        drop(products, kept, options.boost);
        UNROLL for (int i = 0; i < scores.COUNT; i++) products[i] -= expected[scores.half(i)];
        patch.to_exponents(scores, &products);
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            products[i] *= exp2_fast(scores[i] - max[scores.half(i)] - log_sum[scores.half(i)]);
        add_weighted(sums, Weights(products), streamed(turn, 0));
        await(sums);
    });
    sums.scale(problem.scale, problem.scale);
    block.store(tensors.grad_q, problem.size, sums);
}

// The transposed problem: a block of keys, with the queries of every head of its group streaming past.
KERNEL(THREADS, 1)
attend_grad_kv(const __grid_constant__ Problem problem, const __grid_constant__ Options options,
               const __grid_constant__ Tensors tensors) {
    if constexpr (STAGE < GRAD_KV) return;
    constexpr bool OF_KEYS = STAGE != GRAD_V, OF_VALUES = STAGE != GRAD_K;
    const Place<true> place(problem, ROWS, blockIdx.x);
    if (place.band.rows <= 0) return;
    const int first = place.sequence.first_key + place.first_row, end = first + place.band.rows;
    const int offset = place.sequence.first_query, query_begin = place.band.begin(), query_end = place.band.end(ROWS);
    const int head_begin = place.head * problem.group(), head_end = head_begin + problem.group();
    const auto fetch_queries = [&](int turn, int head, int query) {
        if (head >= head_end || query >= query_end) return;
        const auto fetch = [&](int which, const Heads<const T>& heads, int size) {
            streamed(turn, which).fetch(heads.tokens(place.batch, head), offset + query, offset + query_end, size);
        };
        fetch(0, tensors.q, problem.size), fetch(1, tensors.upstream, problem.value_size);
        static_assert(COLS <= THREADS);
        if (threadIdx.x >= COLS) return;
        const i64 index = problem.query_index(place.batch, head, offset + min(query + int(threadIdx.x), query_end - 1));
        copy_async<4>(row_numbers(turn, 0) + threadIdx.x, tensors.statistics.log_sums + index, 4);
        copy_async<4>(row_numbers(turn, 1) + threadIdx.x, tensors.statistics.expected + index, 4);
        if (BIASED) copy_async<4>(row_numbers(turn, 2) + threadIdx.x, tensors.statistics.maxima + index, 4);
    };
    resident(0).fetch(tensors.k.tokens(place.batch, place.head), first, end, problem.size);
    if (OF_KEYS) resident(1).fetch(tensors.v.tokens(place.batch, place.head), first, end, problem.value_size);
    fetch_queries(0, head_begin, query_begin);

    Fragment<SIZE> key_sums = {}, value_sums = {};
    for (int head = head_begin, turn = 0; head < head_end; head++) {
        for (int query = query_begin; query < query_end; query += COLS, turn ^= 1) {
            await_copies();
            const bool wraps = query + COLS >= query_end;
            fetch_queries(turn ^ 1, head + wraps, wraps ? query_begin : query + COLS);
            if (!sees_any(place.band, query)) continue;
            const Patch<true> patch = {problem, options, place.batch, head, offset + query, first + warp_row(),
                                       place.band.from(warp_row(), query)};
            Fragment<COLS> scores, products;
            score(scores, resident(0), streamed(turn, 0));
            if (!OF_KEYS) products = {};
            else score(products, resident(1), streamed(turn, 1));
            patch.fetch_mask();
            const u32 kept = patch.draw();
            if (OF_KEYS) await(scores, products);
            else await(scores);
            drop(products, kept, options.boost);
            UNROLL for (int i = 0; i < scores.COUNT; i++) products[i] -= row_numbers(turn, 1)[scores.col(i)];
            patch.to_exponents(scores, &products);
            UNROLL for (int i = 0; i < scores.COUNT; i++) {
                if (BIASED) scores[i] -= row_numbers(turn, 2)[scores.col(i)];
                scores[i] = exp2_fast(scores[i] - row_numbers(turn, 0)[scores.col(i)]);
                products[i] *= scores[i];
            }
            drop(scores, kept);
            const Weights probabilities(scores), score_grads(products);
            if (OF_VALUES) add_weighted(value_sums, probabilities, streamed(turn, 1));
            if (OF_KEYS) add_weighted(key_sums, score_grads, streamed(turn, 0));
            if (OF_VALUES) await(value_sums);
            if (OF_KEYS) await(key_sums);
        }
    }
    if (query_begin >= query_end) await_copies();
    key_sums.scale(problem.scale, problem.scale), value_sums.scale(options.boost, options.boost);
    if (OF_KEYS && tensors.grad_k.first)
        store_rows(tensors.grad_k.tokens(place.batch, place.head), first, end, problem.size, key_sums);
    if (OF_VALUES && tensors.grad_v.first)
        store_rows(tensors.grad_v.tokens(place.batch, place.head), first, end, problem.value_size, value_sums);
}
