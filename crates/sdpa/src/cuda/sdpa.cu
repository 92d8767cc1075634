// Attention, forward and backward. Scores live only in registers, and are handled as powers of two.

enum { FORWARD, GRAD_Q, GRAD_KV };

// Sizes fit in 32 bits, but each is passed in a word of its own.
struct alignas(8) Count {
    int value;
    DEVICE operator int() const { return value; }
};

struct Problem {
    Heads<const T> q, k, v;
    Count heads, key_heads, queries, keys, size;
    // A unit is one head of one sequence, with `tiles` blocks.
    Count units, tiles, section;
    // Query i sees key j if j <= i + reach.
    Count reach;
    alignas(8) float scale;
    alignas(8) float exponent_scale;
};

struct Results {
    Heads<T> out;
    float* log_sums;
};

struct Gradients {
    Heads<const T> upstream, out;
    Heads<T> q, k, v;
    const float* log_sums;
    // For each query, upstream · out: the mean of upstream · value under its probabilities.
    float* expected;
};

// Which tile of which head a block takes. Within a section of units, all first tiles come before all
// second tiles, so that the kernels can start their longest blocks first.
struct Place {
    int batch, head, tile;
    i64 unit;

    DEVICE Place(const Problem& problem, int heads) {
        const u32 section_blocks = problem.section * problem.tiles, within = blockIdx.x % section_blocks;
        const u32 first = blockIdx.x / section_blocks * problem.section,
                  units = min(u32(problem.section), problem.units - first);
        unit = first + within % units, tile = within / units;
        batch = u32(unit) / heads, head = u32(unit) % heads;
    }
};

// Shared memory: the resident tiles, two turns of two streamed tiles, and two turns of two numbers a row.
constexpr int RESIDENT_TILES = STAGE == FORWARD ? 1 : 2;
DEVICE Tile<ROWS> resident(int which) { return {shared_memory + which * Tile<ROWS>::BYTES}; }
DEVICE Tile<COLS> streamed(int turn, int which) {
    return {resident(RESIDENT_TILES).first + (turn * 2 + which) * Tile<COLS>::BYTES};
}
DEVICE float* row_numbers(int turn, int which) { return (float*)streamed(2, 0).first + (turn * 2 + which) * COLS; }

DEVICE int lockstep_row() { return warp_row() / LOCKSTEP_ROWS * LOCKSTEP_ROWS; }

// A block of queries, and the keys and values that stream past it.
struct QueryBlock : Place {
    const Problem& problem;
    int first, key_end;
    Rows<const T> k, v;

    DEVICE QueryBlock(const Problem& problem) : Place(problem, problem.heads), problem(problem) {
        first = (problem.tiles - 1 - tile) * ROWS;
        key_end = min(problem.keys, min(first + ROWS, problem.queries) + problem.reach);
        const int key_head = head / (problem.heads / problem.key_heads);
        k = problem.k.tokens(batch, key_head), v = problem.v.tokens(batch, key_head);
    }

    DEVICE void fetch(Tile<ROWS> tile, const Heads<const T>& heads) const {
        tile.fetch(heads.tokens(batch, head), first, problem.queries, problem.size);
    }

    DEVICE void fetch_keys(int turn, int key) const {
        if (key >= key_end) return;
        streamed(turn, 0).fetch(k, key, key_end, problem.size);
        streamed(turn, 1).fetch(v, key, key_end, problem.size);
    }

    DEVICE bool sees_any(int key) const { return key < first + lockstep_row() + LOCKSTEP_ROWS + problem.reach; }

    // Scales the scores of the keys from `key` on, and hides those that a query does not see.
    DEVICE void to_exponents(Fragment<COLS>& scores, int key) const {
        UNROLL for (float& score : scores.values) score *= problem.exponent_scale;
        if (key + COLS <= min(key_end, first + warp_row() + problem.reach + 1)) return;
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            const int seen = min(key_end, first + thread_row(scores.half(i)) + problem.reach + 1) - key;
            if (scores.col(i) >= seen) scores[i] = -infinity();
        }
    }

    DEVICE bool has_row(int half) const { return first + thread_row(half) < problem.queries; }
    DEVICE i64 row_index(int half) const { return unit * problem.queries + first + thread_row(half); }

    DEVICE void store(const Heads<T>& heads, const Fragment<SIZE>& sums, const float (&factors)[2]) const {
        store_rows(heads.tokens(batch, head), first, problem.queries, problem.size, sums, factors);
    }
};

KERNEL(THREADS, 1) attend(const __grid_constant__ Problem problem, Results results) {
    if constexpr (STAGE != FORWARD) return;
    const QueryBlock block(problem);
    block.fetch(resident(0), problem.q);
    block.fetch_keys(0, 0);
    Fragment<SIZE> sums = {};
    float max[2] = {LOWEST, LOWEST}, total[2] = {};
    for (int key = 0, turn = 0; key < block.key_end; key += COLS, turn ^= 1) {
        await_copies();
        block.fetch_keys(turn ^ 1, key + COLS);
        if (!block.sees_any(key)) continue;
        Fragment<COLS> scores;
        score(scores, resident(0), streamed(turn, 0));
        await(scores);
        block.to_exponents(scores, key);

        float new_max[2] = {max[0], max[1]}, shrink[2];
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            new_max[scores.half(i)] = fmaxf(new_max[scores.half(i)], scores[i]);
        UNROLL for (int half = 0; half < 2; half++) {
            new_max[half] = reduce_lanes<4>(new_max[half], Max());
            shrink[half] = exp2_fast(max[half] - new_max[half]);
            max[half] = new_max[half];
            total[half] *= shrink[half];
        }
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            scores[i] = exp2_fast(scores[i] - max[scores.half(i)]);
            total[scores.half(i)] += scores[i];
        }
        UNROLL for (int i = 0; i < sums.COUNT; i++) sums[i] *= shrink[sums.half(i)];
        add_weighted(sums, Weights(scores), streamed(turn, 1));
        await(sums);
    }
    if (block.key_end <= 0) await_copies();

    float factors[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const float sum = reduce_lanes<4>(total[half], Add());
        factors[half] = sum == 0.f ? 0.f : 1.f / sum;
        if (block.has_row(half) && lane() % 4 == 0)
            results.log_sums[block.row_index(half)] = sum == 0.f ? infinity() : max[half] + log2f(sum);
    }
    block.store(results.out, sums, factors);
}

KERNEL(THREADS, 1) attend_grad_q(const __grid_constant__ Problem problem, Gradients grads) {
    if constexpr (STAGE != GRAD_Q) return;
    const QueryBlock block(problem);
    // The output borrows the second turn's tiles until the loop starts.
    static_assert(ROWS <= 2 * COLS);
    const Tile<ROWS> out = {streamed(1, 0).first};
    block.fetch(resident(0), problem.q);
    block.fetch(resident(1), grads.upstream);
    block.fetch(out, grads.out);
    block.fetch_keys(0, 0);
    await_copies();
    float log_sum[2], expected[2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int index = 0; index < ROW_CHUNKS; index += 4) {
            const Floats<CHUNK> a = load<CHUNK>((T*)out.chunk(thread_row(half), index + lane() % 4));
            const Floats<CHUNK> b = load<CHUNK>((T*)resident(1).chunk(thread_row(half), index + lane() % 4));
            UNROLL for (int i = 0; i < CHUNK; i++) expected[half] += a[i] * b[i];
        }
        expected[half] = reduce_lanes<4>(expected[half], Add());
        log_sum[half] = block.has_row(half) ? grads.log_sums[block.row_index(half)] : infinity();
        if (block.has_row(half) && lane() % 4 == 0) grads.expected[block.row_index(half)] = expected[half];
    }
    if (!grads.q.first) return;

    Fragment<SIZE> sums = {};
    for (int key = 0, turn = 0; key < block.key_end; key += COLS, turn ^= 1) {
        await_copies();
        block.fetch_keys(turn ^ 1, key + COLS);
        if (!block.sees_any(key)) continue;
        Fragment<COLS> scores, products;
        score(scores, resident(0), streamed(turn, 0));
        score(products, resident(1), streamed(turn, 1));
        await(scores, products);
        block.to_exponents(scores, key);
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            scores[i] = exp2_fast(scores[i] - log_sum[scores.half(i)]) * (products[i] - expected[scores.half(i)]);
        add_weighted(sums, Weights(scores), streamed(turn, 0));
        await(sums);
    }
    block.store(grads.q, sums, {problem.scale, problem.scale});
}

// The transposed problem: a block of keys, with the queries of every head of its group streaming past.
// Queries past the end are zeros with a zero upstream gradient, so they add nothing and need no mask.
KERNEL(THREADS, 1) attend_grad_kv(const __grid_constant__ Problem problem, Gradients grads) {
    if constexpr (STAGE != GRAD_KV) return;
    const Place place(problem, problem.key_heads);
    const int first = place.tile * ROWS, group = problem.heads / problem.key_heads;
    const int first_query = max(first - problem.reach, 0), head_end = (place.head + 1) * group;
    const auto fetch_queries = [&](int turn, int head, int query) {
        if (head >= head_end || query >= problem.queries) return;
        streamed(turn, 0).fetch(problem.q.tokens(place.batch, head), query, problem.queries, problem.size);
        streamed(turn, 1).fetch(grads.upstream.tokens(place.batch, head), query, problem.queries, problem.size);
        static_assert(2 * COLS <= THREADS);
        if (threadIdx.x >= 2 * COLS) return;
        const int which = threadIdx.x / COLS, row = threadIdx.x % COLS;
        const float* numbers =
            (which ? grads.expected : grads.log_sums) + (i64(place.batch) * problem.heads + head) * problem.queries;
        copy_async<4>(row_numbers(turn, which) + row, numbers + min(query + row, problem.queries - 1),
                      query + row < problem.queries ? 4 : 0);
    };
    resident(0).fetch(problem.k.tokens(place.batch, place.head), first, problem.keys, problem.size);
    resident(1).fetch(problem.v.tokens(place.batch, place.head), first, problem.keys, problem.size);
    fetch_queries(0, place.head * group, first_query);

    Fragment<SIZE> key_sums = {}, value_sums = {};
    for (int head = place.head * group, turn = 0; head < head_end; head++) {
        for (int query = first_query; query < problem.queries; query += COLS, turn ^= 1) {
            await_copies();
            const bool wraps = query + COLS >= problem.queries;
            fetch_queries(turn ^ 1, head + wraps, wraps ? first_query : query + COLS);
            if (first + lockstep_row() >= query + COLS + problem.reach) continue;
            Fragment<COLS> scores, products;
            score(scores, resident(0), streamed(turn, 0));
            score(products, resident(1), streamed(turn, 1));
            await(scores, products);
            UNROLL for (int i = 0; i < scores.COUNT; i++)
                scores[i] = scores[i] * problem.exponent_scale - row_numbers(turn, 0)[scores.col(i)];
            if (first + warp_row() + 15 > query + problem.reach) {
                UNROLL for (int i = 0; i < scores.COUNT; i++)
                    if (first + thread_row(scores.half(i)) > query + scores.col(i) + problem.reach)
                        scores[i] = -infinity();
            }
            UNROLL for (int i = 0; i < scores.COUNT; i++) {
                scores[i] = exp2_fast(scores[i]);
                products[i] = scores[i] * (products[i] - row_numbers(turn, 1)[scores.col(i)]);
            }
            const Weights probabilities(scores), score_grads(products);
            add_weighted(value_sums, probabilities, streamed(turn, 1));
            add_weighted(key_sums, score_grads, streamed(turn, 0));
            await(value_sums, key_sums);
        }
    }
    if (first_query >= problem.queries) await_copies();
    if (grads.k.first)
        store_rows(grads.k.tokens(place.batch, place.head), first, problem.keys, problem.size, key_sums,
                   {problem.scale, problem.scale});
    if (grads.v.first)
        store_rows(grads.v.tokens(place.batch, place.head), first, problem.keys, problem.size, value_sums, {1.f, 1.f});
}
