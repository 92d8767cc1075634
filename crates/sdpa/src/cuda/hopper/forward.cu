// Forward on Hopper. A job is a tile of queries, past which keys stream from the last that it sees to the first.
// The softmax of one step's scores runs beside the product of the step before with its values, across jobs too.

struct Maps { TensorMap q, k, v; };

struct Results {
    Heads<T> out;
    float* log_sums;
};

// There are no more jobs if it has no steps.
struct Job {
    // From its first query and key on.
    Band band;
    int batch, head, first_query, steps;
};

struct Shared {
    Tile<ROWS> q[2];
    Tile<COLS> k[STAGES], v[STAGES];
    Staging staging[CONSUMER_WARPS];
    // A job arrives with its queries, and is needed until the next job's first step has ended.
    Job jobs[4];
    Gates<2, true> q_gates;
    Gates<STAGES> k_gates, v_gates;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
DEVICE Shared& shared() { return *(Shared*)shared_memory; }

DEVICE Job& job_at(Cursor<2> at) { return shared().jobs[at.parity * 2 + at.stage]; }

DEVICE void produce(const Problem& problem, const Tickets& tickets, const Maps& maps) {
    Shared& memory = shared();
    Cursor<2> q_at;
    Cursor<STAGES> at;
    tickets.draw<false>(problem, [&](const Place<false>& place) {
        const int first_query = place.sequence.first_query + place.first_row, key_head = place.head / problem.group();
        // Queries that see no key take one step, which is all hidden.
        const int begin = place.band.begin(), steps = max((place.band.end(ROWS) - begin + COLS - 1) / COLS, 1);
        const int first_key = place.sequence.first_key + begin;
        Barrier& filled = memory.q_gates.claim(q_at);
        job_at(q_at) = {place.band.from(0, begin), place.batch, place.head, first_query, steps};
        filled.expect(sizeof(Tile<ROWS>));
        memory.q[q_at.stage].fetch(maps.q, place.batch, place.head, first_query, filled);
        q_at.advance();
        for (int step = steps - 1; step >= 0; step--, at.advance()) {
            const auto fetch = [&](Tile<COLS>* tiles, Gates<STAGES>& gates, const TensorMap& map) {
                Barrier& filled = gates.claim(at);
                filled.expect(sizeof(Tile<COLS>));
                tiles[at.stage].fetch(map, place.batch, key_head, first_key + step * COLS, filled);
            };
            fetch(memory.k, memory.k_gates, maps.k);
            fetch(memory.v, memory.v_gates, maps.v);
        }
    });
    Barrier& filled = memory.q_gates.claim(q_at);
    job_at(q_at).steps = 0;
    filled.arrive();
}

struct Consumer {
    const Problem& problem;
    const Results& results;
    int warp;
    Turns turns;
    Shared& memory = shared();
    Cursor<2> q_at;
    Cursor<STAGES> k_at, v_at;
    const Job* job;
    // Counts down to 0.
    int step;
    Softmax softmax;
    Fragment<COLS> scores;
    Rounded<COLS> weights;
    Fragment<SIZE> sums;
    bool has_sums = false;

    DEVICE bool take_job() {
        memory.q_gates.await(q_at);
        job = &job_at(q_at), step = job->steps - 1;
        return step >= 0;
    }

    DEVICE void start_keys() {
        memory.k_gates.await(k_at);
        turns.take();
        start_scores(scores, memory.q[q_at.stage], warp / 4 * 64, memory.k[k_at.stage]);
    }

    DEVICE void start_values() {
        if (has_sums) sums.scale(softmax.shrink[0], softmax.shrink[1]);
        memory.v_gates.await(v_at);
        start_weighted(sums, weights, memory.v[v_at.stage], has_sums);
        has_sums = true;
    }

    template <int PENDING, bool IS_FIRST = false> DEVICE void end_keys() {
        turns.pass();
        const Band band = job->band.from(warp * 16, step * COLS);
        await_products<PENDING>();
        pin(scores.values);
        memory.k_gates.release(k_at);
        if (step == 0) memory.q_gates.release(q_at);
        band.hide(scores);
        // A job's first step has its last keys, of which the warp often sees no more than half.
        if (IS_FIRST && (band.rows <= 0 || band.end(16) <= COLS / 2)) softmax.add<COLS / 2>(scores, problem.exponent_scale);
        else softmax.add(scores, problem.exponent_scale);
        pin(scores.values);
    }

    DEVICE void end_values() {
        await_products<0>();
        pin(sums.values);
        memory.v_gates.release(v_at);
    }

    DEVICE void store(const Job& done, const Softmax& softmax) {
        const int first = done.first_query + warp * 16, rows = done.band.rows - warp * 16;
        const Rows<T> out = results.out.tokens(done.batch, done.head);
        softmax.finish(sums, 1.f, rows, results.log_sums + problem.query_index(done.batch, done.head, first));
        memory.staging[warp].store(out[first], out.pitch, rows, problem.value_size, sums);
        has_sums = false;
    }

    DEVICE void run() {
        if (!take_job()) return;
        start_keys();
        end_keys<0>();
        for (;;) {
            weights = scores;
            while (--step >= 0) {
                start_keys();
                start_values();
                end_keys<1>();
                end_values();
                weights = scores;
            }
            const Job& done = *job;
            const Softmax finished = softmax;
            if (!take_job()) {
                start_values();
                end_values();
                return store(done, finished);
            }
            start_keys();
            start_values();
            softmax = {};
            end_keys<1, true>();
            end_values();
            store(done, finished);
        }
    }
};

KERNEL(THREADS, 1)
attend(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem, Tickets tickets,
       const __grid_constant__ Results results) {
    if (threadIdx.x == 0) shared().q_gates.init(), shared().k_gates.init(), shared().v_gates.init();
    take_roles([&] { produce(problem, tickets, maps); },
               [&](int warp, Turns turns) { Consumer{problem, results, warp, turns}.run(); });
}
