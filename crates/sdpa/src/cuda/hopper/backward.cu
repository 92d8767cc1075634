// Backward on Hopper, in one pass. A job is a tile of keys, past which stream the queries of every head of its group.
// If those are too few jobs, each group is split, and `problem` counts each part as a key head.
//
// Scores are held transposed. With SHARES, each step adds its share of q's gradient, in no fixed order, to sums in f32.

// The shares of a step are two squares of 64 × 64, one for each warpgroup.
static_assert(CONSUMERS == 2 && COLS * SIZE == 2 * 64 * 64);

struct Maps { TensorMap q, k, v, upstream; };

// For each query of a tile, the log of its sum and upstream · out. Queries past the end have infinity and zero.
struct Statistics { float log_sums[COLS], expected[COLS]; };

// A tile of q's gradient, in the order of the consumers' registers, so that every access is dense.
struct QuerySums { float4 quads[CONSUMER_WARPS][8][32]; };

// The first of a warp's 16 queries there. The sums of a warp that has none are never touched.
DEVICE int share_row(int warp) { return warp * 16 % COLS; }

struct Tensors {
    Heads<const T> upstream, out;
    // Null where none is wanted.
    Heads<T> grad_q, grad_k, grad_v;
    const float* log_sums;
    // Laid out as the log sums. Null unless an earlier kernel has made it.
    const float* expected;
    // These two have an element for every tile of queries and, within that, every head.
    Statistics* statistics;
    QuerySums* sums;
    // Of each group. If they are SPLIT, the sums for k and for v go to `partials`.
    Count parts;
    // [2, batch, key heads and parts, keys, SIZE]
    float* partials;
    i64 partials_half;

    DEVICE float* partial(const Problem& problem, int which, int batch, int head, int key) const {
        return partials + which * partials_half + ((i64(batch) * problem.key_heads + head) * problem.keys + key) * SIZE;
    }
};

// There are no more jobs if it has no tiles.
struct Job {
    // From its first key and its first tile of queries on.
    Band band;
    int batch, key_head, first_key, tiles;
    // Of its first tile and head, in the arrays above.
    int first_index;
    // Where the queries that see it end.
    int end;
};

struct Shared {
    Tile<ROWS> k, v;
    struct Stage { Tile<COLS> q, upstream; } stages[STAGES];
    Tile<ROWS, COLS> score_grads[2];
    Staging staging[CONSUMER_WARPS];
    Statistics statistics[STAGES];
    Job job;
    Gates<1, true> job_gates;
    Gates<STAGES, true> gates;
    Barrier score_grads_written[2];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
DEVICE Shared& shared() { return *(Shared*)shared_memory; }

// Calls `visit` with the tile, the head within the group and their index, for each step of a job. Every job starts
// at the last query, so that those that run together meet the same tiles in the cache.
template <class Visit> DEVICE void each_step(const Problem& problem, int tiles, int first_index, Visit visit) {
    const int group = problem.group();
    for (int tile = tiles - 1, member = 0; tile >= 0;) {
        visit(tile, member, first_index + tile * problem.heads + member);
        if (++member == group) member = 0, tile--;
    }
}

DEVICE void produce(const Problem& problem, const Tickets& tickets, const Maps& maps, const Tensors& tensors) {
    Shared& memory = shared();
    Cursor<1> job_at;
    Cursor<STAGES> at;
    tickets.draw<true>(problem, [&](const Place<true>& place) {
        // Keys that no query sees take one step, which is all hidden.
        const int begin = place.band.begin(), end = place.band.end(ROWS), first_tile = begin < end ? begin / COLS : 0;
        const int first_query = place.sequence.first_query + first_tile * COLS, first_head = place.head * problem.group();
        const Job job = {place.band.from(0, first_tile * COLS),
                         place.batch,
                         place.head,
                         place.sequence.first_key + place.first_row,
                         begin < end ? (end + COLS - 1) / COLS - first_tile : 1,
                         (place.first_query_tile(problem, COLS) + first_tile) * problem.heads + first_head,
                         end - first_tile * COLS};
        const int key_head = place.head / tensors.parts;
        memory.k.prefetch(maps.k, job.batch, key_head, job.first_key);
        memory.v.prefetch(maps.v, job.batch, key_head, job.first_key);
        each_step(problem, job.tiles, job.first_index, [&](int tile, int member, int index) {
            const int head = first_head + member, query = first_query + tile * COLS;
            Barrier& filled = memory.gates.claim(at);
            filled.expect(sizeof(Shared::Stage) + sizeof(Statistics));
            memory.stages[at.stage].q.fetch(maps.q, job.batch, head, query, filled);
            memory.stages[at.stage].upstream.fetch(maps.upstream, job.batch, head, query, filled);
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                         ::"r"(shared_address(&memory.statistics[at.stage])), "l"(tensors.statistics + index),
                         "n"(int(sizeof(Statistics))), "r"(shared_address(&filled))
                         : "memory");
            at.advance();
            if (tile != job.tiles - 1 || member != 0) return;
            // After the first queries, since the keys' place is free only once the last job has ended.
            Barrier& posted = memory.job_gates.claim(job_at);
            memory.job = job;
            posted.expect(2 * sizeof(Tile<ROWS>));
            memory.k.fetch(maps.k, job.batch, key_head, job.first_key, posted);
            memory.v.fetch(maps.v, job.batch, key_head, job.first_key, posted);
            job_at.advance();
        });
    });
    Barrier& posted = memory.job_gates.claim(job_at);
    memory.job.tiles = 0;
    posted.arrive();
}

struct Consumer {
    // In place of a step's index: before the first, and where the warp's queries lie past the job's end.
    static constexpr int NO_STEP = -1, NO_SHARE = -2;

    const Problem& problem;
    const Tensors& tensors;
    int warp;
    Turns turns;
    Shared& memory = shared();
    Cursor<1> job_at;
    Cursor<STAGES> at;
    Cursor<2> write_at, read_at;
    Fragment<SIZE> key_sums, value_sums;
    Fragment<64> share;

    // A step's share needs both warpgroups' gradients of the scores, so it is made a step late.
    DEVICE void start_share() {
        const int group = warp / 4;
        begin_products();
        UNROLL for (int step = 0; step < ROWS / 16; step++)
            multiply_async<true, true>(share.values, memory.score_grads[read_at.stage].rows(step, COLS > 64 ? group : 0),
                                       memory.k.rows(step, SIZE > 64 ? group : 0), step);
        end_products();
    }

    // The other warpgroup has read this buffer, since each says that it has written only once its last share is done.
    template <int WIDTH> DEVICE void write_score_grads(const Rounded<WIDTH>& score_grads) {
        UNROLL for (int square = 0; square < WIDTH / 16; square++)
            store_square(memory.score_grads[write_at.stage].panels[square / 4] + warp * 16 * 128, square % 4,
                         &score_grads.words[square * 4]);
        publish_writes();
        await_products<2>();
        __syncwarp();
        if (lane() == 0) memory.score_grads_written[write_at.stage].arrive();
        write_at.advance();
    }

    DEVICE void await_score_grads() { memory.score_grads_written[read_at.stage].wait(read_at.parity); }

    DEVICE void add_share(int index) {
        pin(share.values);
        read_at.advance();
        if (index == NO_SHARE) return;
        UNROLL for (int i = 0; i < 8; i++)
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&tensors.sums[index].quads[warp][i][lane()]),
                         "f"(share[4 * i]), "f"(share[4 * i + 1]), "f"(share[4 * i + 2]), "f"(share[4 * i + 3]));
    }

    // `previous` is the index of the step before, if the job has had one. Only the first WIDTH queries take part.
    template <bool IS_FIRST, int WIDTH = COLS> DEVICE void step(int tile, int previous) {
        constexpr bool HAS_SHARE = SHARES && !IS_FIRST;
        const auto& stage = memory.stages[at.stage];
        const Statistics& statistics = memory.statistics[at.stage];
        Fragment<WIDTH> scores, products;
        memory.gates.await(at);
        turns.take();
        start_scores(scores, memory.k, warp / 4 * 64, stage.q);
        start_scores(products, memory.v, warp / 4 * 64, stage.upstream);
        turns.pass();
        const Band band = memory.job.band.from(warp * 16, tile * COLS);
        await_products<1>();
        pin(scores.values);
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            scores[i] = fmaf(scores[i], problem.exponent_scale, -statistics.log_sums[scores.col(i)]);
        band.hide(scores);
        UNROLL for (int i = 0; i < scores.COUNT; i++) scores[i] = exp2_fast(scores[i]);
        pin(scores.values);
        await_products<0>();
        pin(products.values);
        UNROLL for (int i = 0; i < scores.COUNT; i++)
            products[i] = scores[i] * (products[i] - statistics.expected[scores.col(i)]);
        const Rounded<WIDTH> weights(scores), score_grads(products);

        if (HAS_SHARE) await_score_grads();
        turns.take();
        if (HAS_SHARE) start_share();
        start_weighted(value_sums, weights, stage.upstream, !IS_FIRST);
        start_weighted(key_sums, score_grads, stage.q, !IS_FIRST);
        turns.pass();
        if (SHARES) write_score_grads(score_grads);
        if (HAS_SHARE) add_share(previous);
        await_products<0>();
        pin(value_sums.values), pin(key_sums.values);
        memory.gates.release(at);
    }

    DEVICE void store(const Job& job, int which, const Heads<T>& grad, int size, const Fragment<SIZE>& sums) {
        const int first = job.first_key + warp * 16, rows = job.band.rows - warp * 16;
        if (!grad.first) return;
        if constexpr (SPLIT) {
            float* to = tensors.partial(problem, which, job.batch, job.key_head, first);
            UNROLL for (int i = 0; i < sums.COUNT; i += 2)
                if (const int row = sums.row(sums.half(i)); row < rows)
                    *(float2*)(to + row * SIZE + sums.col(i)) = make_float2(sums[i], sums[i + 1]);
        } else {
            const Rows<T> tokens = grad.tokens(job.batch, job.key_head);
            memory.staging[warp].store(tokens[first], tokens.pitch, rows, size, sums);
        }
    }

    DEVICE void run() {
        for (;;) {
            memory.job_gates.await(job_at);
            if (memory.job.tiles == 0) return;
            int previous = NO_STEP;
            each_step(problem, memory.job.tiles, memory.job.first_index, [&](int tile, int, int index) {
                // The first step has the last queries, which often fill no more than half of it.
                const int queries = memory.job.end - tile * COLS;
                if (previous != NO_STEP) step<false>(tile, previous);
                else if (COLS > 64 && queries <= 64) step<true, 64>(tile, previous);
                else step<true>(tile, previous);
                previous = share_row(warp) < queries ? index : NO_SHARE;
            });
            if (SHARES) await_score_grads(), start_share(), await_products<0>();
            const Job job = memory.job;
            memory.job_gates.release(job_at);
            if (SHARES) add_share(previous);
            key_sums.scale(problem.scale, problem.scale);
            store(job, 1, tensors.grad_v, problem.value_size, value_sums);
            store(job, 0, tensors.grad_k, problem.size, key_sums);
        }
    }
};

KERNEL(THREADS, 1)
attend_grads(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem, Tickets tickets,
             const __grid_constant__ Tensors tensors) {
    if (threadIdx.x == 0) {
        shared().job_gates.init(), shared().gates.init();
        for (Barrier& barrier : shared().score_grads_written) barrier.init(CONSUMER_WARPS);
    }
    take_roles([&] { produce(problem, tickets, maps, tensors); },
               [&](int warp, Turns turns) { Consumer{problem, tensors, warp, turns}.run(); });
}

// The kernels before and after take a tile of queries in each block. They go from the last to the first, so that the
// cache holds what the main kernel starts with, and what it ended with.
struct QueryTile : Place<false> {
    int index, first;

    DEVICE QueryTile(const Problem& problem) : Place(problem, COLS, gridDim.x - 1 - blockIdx.x) {
        index = (first_query_tile(problem, COLS) + first_row / COLS) * problem.heads + head;
        first = sequence.first_query + first_row;
    }
};

KERNEL(256) prepare_grads(const __grid_constant__ Problem problem, Tickets tickets, const __grid_constant__ Tensors tensors) {
    constexpr int LANES = SIZE / 8, DOWN = 256 / LANES;
    await_earlier_kernels();
    const QueryTile tile(problem);
    const int col = threadIdx.x % LANES * 8, top = threadIdx.x / LANES;
    Pack<T, 8> left[COLS / DOWN] = {}, right[COLS / DOWN] = {};
    UNROLL for (int i = 0; i < COLS / DOWN; i++) {
        const int row = top + i * DOWN;
        if (tensors.expected || row >= tile.band.rows || col >= problem.value_size) continue;
        left[i].load(tensors.upstream.tokens(tile.batch, tile.head)[tile.first + row] + col);
        right[i].load(tensors.out.tokens(tile.batch, tile.head)[tile.first + row] + col);
    }
    Statistics& statistics = tensors.statistics[tile.index];
    if (const int row = threadIdx.x; row < COLS) {
        const i64 index = problem.query_index(tile.batch, tile.head, tile.first + row);
        statistics.log_sums[row] = row < tile.band.rows ? tensors.log_sums[index] : infinity();
        if (tensors.expected) statistics.expected[row] = row < tile.band.rows ? tensors.expected[index] : 0.f;
    }
    UNROLL for (int warp = 0; warp < CONSUMER_WARPS; warp++)
        if (SHARES && share_row(warp) < tile.band.rows)
            tensors.sums[tile.index].quads[warp][threadIdx.x / 32][lane()] = {};
    if (thread_index() == 0 && tickets.drawn) *tickets.drawn = 0;
    if (tensors.expected) return;
    UNROLL for (int i = 0; i < COLS / DOWN; i++) {
        const Floats<8> a = left[i].widened(), b = right[i].widened();
        float sum = 0.f;
        UNROLL for (int j = 0; j < 8; j++) sum += a[j] * b[j];
        sum = reduce_lanes<LANES>(sum, Add());
        if (col == 0) statistics.expected[top + i * DOWN] = sum;
    }
}

// Scales and rounds q's gradient.
KERNEL(256) finish_grads(const __grid_constant__ Problem problem, const __grid_constant__ Tensors tensors) {
    __shared__ __align__(16) Staging staging[CONSUMER_WARPS];
    await_earlier_kernels();
    const QueryTile tile(problem);
    const int warp = threadIdx.x / 32, row = share_row(warp), col = warp * 16 / COLS * 64;
    if (row >= tile.band.rows) return;
    Fragment<64> sums;
    UNROLL for (int i = 0; i < 8; i++) {
        const Floats<4> quad = load<4>((const float*)&tensors.sums[tile.index].quads[warp][i][lane()]);
        UNROLL for (int j = 0; j < 4; j++) sums[4 * i + j] = quad[j] * problem.scale;
    }
    const Rows<T> tokens = tensors.grad_q.tokens(tile.batch, tile.head);
    staging[warp].store(tokens[tile.first + row] + col, tokens.pitch, tile.band.rows - row, problem.size - col, sums);
}

// Sums the parts of each group, in order. A thread takes four columns of a key.
KERNEL(256) join_parts(const __grid_constant__ Problem problem, const __grid_constant__ Tensors tensors) {
    await_earlier_kernels();
    i64 index = thread_index();
    if (index * 4 * tensors.parts >= tensors.partials_half) return;
    const int col = split_off(index, SIZE / 4) * 4, key = split_off(index, problem.keys);
    const int head = split_off(index, problem.key_heads / tensors.parts), batch = index;
    UNROLL for (int which = 0; which < 2; which++) {
        const Heads<T>& grad = which ? tensors.grad_v : tensors.grad_k;
        if (!grad.first || col >= (which ? problem.value_size : problem.size)) continue;
        Floats<4> sums = {};
        for (int part = 0; part < tensors.parts; part++)
            sums = Add()(sums, load<4>(tensors.partial(problem, which, batch, head * tensors.parts + part, key) + col));
        store(grad.tokens(batch, head)[key] + col, sums);
    }
}
