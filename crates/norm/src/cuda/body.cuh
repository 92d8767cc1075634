// The body of every norm. A team of threads, or a cluster of teams, holds a row in registers. A row too wide for
// that is read again for each step, in sweeps.
//
// The file that follows defines `column`, and a job with `scaling` and `row(index)`. A row is a `Row`, and may
// hide its `finish`, which is applied to the output, and `begin`, which is applied to the upstream gradient.

enum { RMS, ADD_RMS, GATED_RMS, LAYER };
enum { LLAMA, GEMMA, NO_WIDENING };

constexpr int TEAMS = THREADS / TEAM, SWEEP = CLUSTER * TEAM * PACKS * PACK;
constexpr bool RESIDENT = SWEEP >= WIDTH, HAS_SIDE = KIND == ADD_RMS || KIND == GATED_RMS;

// Where the thread's pack `i` of a sweep starts. It may lie past the row's end.
DEVICE int column(int sweep, int i);

// One thread's share of a sweep, with zeros past the row's end.
template <class U> struct Share {
    Pack<U, PACK> packs[PACKS];

    DEVICE void load(const U* row, int sweep, int width) {
        UNROLL for (int i = 0; i < PACKS; i++) {
            packs[i] = {};
            if (column(sweep, i) < width) packs[i].load(row + column(sweep, i));
        }
    }

    DEVICE void store(U* row, int sweep, int width) const {
        UNROLL for (int i = 0; i < PACKS; i++)
            if (column(sweep, i) < width) packs[i].store(row + column(sweep, i));
    }

    DEVICE Floats<PACK> operator[](int i) {
        packs[i].keep_packed();
        return packs[i].widened();
    }

    DEVICE void set(int i, const Floats<PACK>& values) { packs[i] = Pack<U, PACK>::narrowed(values); }
};

// As Rust's `Pass`. An output that is not wanted is null.
struct Row {
    const T *x, *side, *upstream;
    T* outputs[2];

    DEVICE void finish(Share<T>&) const {}
    DEVICE void begin(Share<T>&) const {}
};

struct Scaling {
    // Null for zeros.
    const W *weight, *bias;
    i64 rows;
    Number eps, offset;

    DEVICE float mean(float sum) const { return sum / WIDTH; }

    DEVICE float inverse_rms(float squares) const {
        const float r = rsqrtf(mean(squares) + eps);
        return CASTING == NO_WIDENING ? rounded<T>(r) : r;
    }

    DEVICE Floats<PACK> normalised(Floats<PACK> values, float r) const {
        UNROLL for (int j = 0; j < PACK; j++) values[j] *= r;
        return CASTING == LLAMA ? rounded<T>(values) : values;
    }

    DEVICE Floats<PACK> weighted(Floats<PACK> values, const Floats<PACK>& weight) const {
        UNROLL for (int j = 0; j < PACK; j++) values[j] *= weight[j] + offset;
        return ROUNDS_UNGATED ? rounded<T>(values) : values;
    }
};

// Sums over the threads that hold a row.
struct RowSum {
    Exchange<float4, THREADS, CLUSTER> exchange;
    int turn = 0;

    template <int N> DEVICE Floats<N> operator()(Floats<N> sums) {
        if constexpr (CLUSTER == 1) {
            return reduce_team<TEAM>(sums, Floats<N>{}, Add(), turn ^= 1);
        } else {
            sums = reduce_lanes<32>(sums, Add());
            const float4* parts = exchange(make_float4(sums[0], sums[1 % N], sums[2 % N], 0.f));
            sums = {};
            for (int part = threadIdx.x % 32; part < exchange.PARTS; part += 32)
                UNROLL for (int i = 0; i < N; i++) sums[i] += (&parts[part].x)[i];
            return reduce_lanes<32>(sums, Add());
        }
    }
};

// A thread's share of a row's inputs.
template <bool BACKWARD> struct Inputs {
    const Scaling& scaling;
    Share<T> x, side, upstream;
    Share<W> weight;
    int sweep, width;
    float centre;
    RowSum sum;

    DEVICE Inputs(const Scaling& scaling) : scaling(scaling) {
        if constexpr (RESIDENT) load_weight(0);
    }

    DEVICE void load_weight(int from) { weight.load(scaling.weight, from, scaling.weight ? WIDTH : 0); }

    template <class R> DEVICE void load(const R& row) {
        x.load(row.x, sweep, width);
        if constexpr (HAS_SIDE) side.load(row.side, sweep, width);
        if constexpr (!RESIDENT) load_weight(sweep);
        if constexpr (BACKWARD) {
            upstream.load(row.upstream, sweep, width);
            if (width > 0) row.begin(upstream);
        } else if constexpr (KIND == ADD_RMS) {
            UNROLL for (int i = 0; i < PACKS; i++) {
                Floats<PACK> sums = x[i], residual = side[i];
                UNROLL for (int j = 0; j < PACK; j++) sums[j] += residual[j];
                x.set(i, sums);
            }
        }
    }

    template <class R, class Visit> DEVICE void for_each_sweep(const R& row, Visit visit) {
        if constexpr (RESIDENT) return visit();
#pragma unroll 1
        for (sweep = 0; sweep < WIDTH; sweep += SWEEP) load(row), visit();
    }

    // Teams past the last row stay, with a width of 0, for their block's sums. LayerNorm takes a step of its
    // own for the mean: a sum of raw squares would lose a small variance.
    template <class R> DEVICE void start(const R& row, bool exists) {
        sweep = 0, width = exists ? WIDTH : 0;
        if constexpr (RESIDENT) load(row);
        if constexpr (KIND == LAYER) {
            float total = 0.f;
            for_each_sweep(row, [&] {
                UNROLL for (int i = 0; i < PACKS; i++)
                    UNROLL for (float value : x[i].values) total += value;
            });
            centre = scaling.mean(sum(Floats<1>{total})[0]);
        }
    }

    DEVICE Floats<PACK> centred(int i) {
        Floats<PACK> values = x[i];
        if (KIND == LAYER && column(sweep, i) < width) UNROLL for (int j = 0; j < PACK; j++) values[j] -= centre;
        return values;
    }

    DEVICE Floats<PACK> gated(Floats<PACK> values, int i) {
        if constexpr (KIND == GATED_RMS) {
            const Floats<PACK> gate = side[i];
            UNROLL for (int j = 0; j < PACK; j++) values[j] *= gate[j] * sigmoid(gate[j]);
        }
        return values;
    }
};

template <class Job> DEVICE void normalise(const Job& job, i64 block) {
    const Scaling& scaling = job.scaling;
    const i64 index = block * TEAMS + threadIdx.x / TEAM;
    const auto row = job.row(index);
    Inputs<false> in(scaling);
    in.start(row, index < scaling.rows);
    float squares = 0.f;
    in.for_each_sweep(row, [&] {
        if constexpr (KIND == ADD_RMS) in.x.store(row.outputs[1], in.sweep, in.width);
        UNROLL for (int i = 0; i < PACKS; i++)
            UNROLL for (float value : in.centred(i).values) squares += value * value;
    });
    const float r = scaling.inverse_rms(in.sum(Floats<1>{squares})[0]);
    if (in.width == 0) return;
    in.for_each_sweep(row, [&] {
        Share<W> bias;
        Share<T> out;
        if constexpr (KIND == LAYER) bias.load(scaling.bias, in.sweep, scaling.bias ? in.width : 0);
        UNROLL for (int i = 0; i < PACKS; i++) {
            Floats<PACK> values = in.gated(scaling.weighted(scaling.normalised(in.centred(i), r), in.weight[i]), i);
            if constexpr (KIND == LAYER) {
                const Floats<PACK> shift = bias[i];
                UNROLL for (int j = 0; j < PACK; j++) values[j] += shift[j];
            }
            out.set(i, values);
        }
        row.finish(out);
        out.store(row.outputs[0], in.sweep, in.width);
    });
}

// One block's row of partial sums of a parameter's gradient, kept in registers if the norm's rows are.
struct Sums {
    // Null if they are not wanted.
    float* row;
    Floats<PACK> held[RESIDENT ? PACKS : 1] = {};

    DEVICE void add(int i, int col, bool is_first, const Floats<PACK>& terms, const Floats<PACK>& factors) {
        if (!row) return;
        Floats<PACK>& sums = held[RESIDENT ? i : 0];
        if constexpr (!RESIDENT) sums = is_first ? splat<PACK>(0.f) : load<PACK>(row + col);
        UNROLL for (int j = 0; j < PACK; j++) sums[j] += terms[j] * factors[j];
        if constexpr (!RESIDENT) store(row + col, sums);
    }

    // Adds up the teams' sums, in a fixed order.
    DEVICE void finish() {
        if constexpr (RESIDENT) {
            if (!row) return;
            __shared__ alignas(16) float shared[TEAMS][TEAMS > 1 ? SWEEP : 1];
            float* own = TEAMS > 1 ? shared[threadIdx.x / TEAM] : row;
            UNROLL for (int i = 0; i < PACKS; i++)
                if (column(0, i) < WIDTH) store(own + column(0, i), held[i]);
            if constexpr (TEAMS > 1) {
                __syncthreads();
                for (int col = threadIdx.x; col < WIDTH; col += THREADS) {
                    float total = 0.f;
                    for (int team = 0; team < TEAMS; team++) total += shared[team][col];
                    row[col] = total;
                }
                __syncthreads();
            }
        }
    }
};

// Asks the L2 cache for a row's inputs, so that memory stays busy while few blocks compute.
DEVICE void prefetch(const Row& row) {
    const auto ask = [](const T* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
    constexpr int LINE = 128 / sizeof(T);
    for (int col = (blockIdx.x % CLUSTER * TEAM + threadIdx.x % TEAM) * LINE; col < WIDTH; col += CLUSTER * TEAM * LINE) {
        ask(row.x + col), ask(row.upstream + col);
        if constexpr (HAS_SIDE) ask(row.side + col);
    }
}

// Each of `blocks`, or of so many clusters, takes every so many groups of rows. It starts from the last, which
// were touched most recently and may still be in the L2 cache. `partials` are those of the weight and the bias.
template <class Job> DEVICE void differentiate(const Job& job, i64 block, i64 blocks, float* const (&partials)[2]) {
    const Scaling& scaling = job.scaling;
    const auto own = [&](float* all) { return all ? all + block * WIDTH : nullptr; };
    Sums of_weight = {own(partials[0])}, of_bias = {KIND == LAYER ? own(partials[1]) : nullptr};
    Inputs<true> in(scaling);
    for (i64 first = block * TEAMS; first < scaling.rows; first += blocks * TEAMS) {
        const i64 index = scaling.rows - 1 - first - threadIdx.x / TEAM, next = index - blocks * TEAMS;
        const auto row = job.row(max(index, 0ll));
        in.start(row, index >= 0);
        if (RESIDENT && next >= 0) prefetch(job.row(next));
        // Of x², m · x and m, where m is the gradient of the normalised row.
        Floats<KIND == LAYER ? 3 : 2> totals = {};
        in.for_each_sweep(row, [&] {
            UNROLL for (int i = 0; i < PACKS; i++) {
                const Floats<PACK> x = in.centred(i), dy = in.gated(in.upstream[i], i), weight = in.weight[i];
                UNROLL for (int j = 0; j < PACK; j++) {
                    const float m = dy[j] * (weight[j] + scaling.offset);
                    totals[0] += x[j] * x[j], totals[1] += m * x[j];
                    if constexpr (KIND == LAYER) totals[2] += m;
                }
            }
        });
        totals = in.sum(totals);
        const float r = scaling.inverse_rms(totals[0]), along_x = r * r * scaling.mean(totals[1]);
        float along_ones = 0.f;
        if constexpr (KIND == LAYER) along_ones = scaling.mean(totals[2]);

        in.for_each_sweep(row, [&] {
            UNROLL for (int i = 0; i < PACKS; i++) {
                const int col = column(in.sweep, i);
                if (col >= in.width) continue;
                const Floats<PACK> x = in.centred(i), weight = in.weight[i], normalised = scaling.normalised(x, r);
                Floats<PACK> dy = in.upstream[i], side = {}, grad;
                if constexpr (HAS_SIDE) side = in.side[i];
                if constexpr (KIND == GATED_RMS) {
                    grad = scaling.weighted(normalised, weight);
                    UNROLL for (int j = 0; j < PACK; j++) {
                        const float open = sigmoid(side[j]);
                        grad[j] *= dy[j] * (open * (1.f + side[j] * (1.f - open)));
                        dy[j] *= side[j] * open;
                    }
                    if (row.outputs[1]) store(row.outputs[1] + col, grad);
                }
                UNROLL for (int j = 0; j < PACK; j++) {
                    grad[j] = (dy[j] * (weight[j] + scaling.offset) - along_ones - x[j] * along_x) * r;
                    if constexpr (KIND == ADD_RMS) grad[j] += side[j];
                }
                if (row.outputs[0]) store(row.outputs[0] + col, grad);
                of_weight.add(i, col, first == block * TEAMS, dy, normalised);
                of_bias.add(i, col, first == block * TEAMS, dy, splat<PACK>(1.f));
            }
        });
    }
    of_weight.finish();
    of_bias.finish();
}
