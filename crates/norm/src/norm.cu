// RMSNorm. A team of threads holds a row in registers; a row too wide for that is read twice, in sweeps.

constexpr int TEAMS = THREADS / TEAM, SWEEP = TEAM * PACKS * PACK;

struct Inputs {
    Rows<const T> x;
    const W* weight;
    i64 rows, width;
    alignas(8) float eps;
    alignas(8) float offset;

    DEVICE bool has_sweep(int sweep) const { return RESIDENT ? sweep == 0 : sweep < width; }
    DEVICE float inverse_rms(float squares) const { return rsqrtf(squares / int(width) + eps); }
};

DEVICE int column(int sweep, int i) { return sweep + (i * TEAM + threadIdx.x % TEAM) * PACK; }

// One thread's share of a sweep, with zeros past the row's end.
template <class U> struct Share {
    Pack<U, PACK> packs[PACKS];

    DEVICE void load(const U* row, int sweep, int width) {
        UNROLL for (int i = 0; i < PACKS; i++) {
            packs[i] = {};
            if (column(sweep, i) < width) packs[i].load(row + column(sweep, i));
        }
    }

    DEVICE Floats<PACK> operator[](int i) {
        packs[i].keep_packed();
        return packs[i].widened();
    }
};

KERNEL(THREADS) rms_norm(Inputs in, Rows<T> y) {
    const i64 row = i64(blockIdx.x) * TEAMS + threadIdx.x / TEAM;
    // Teams past the last row stay for their warp's shuffles.
    const int width = row < in.rows ? in.width : 0;
    Share<T> x;
    Share<W> weight;
    float squares = 0.f;
    for (int sweep = 0; in.has_sweep(sweep); sweep += SWEEP) {
        x.load(in.x[row], sweep, width);
        if constexpr (RESIDENT) weight.load(in.weight, sweep, width);
        UNROLL for (int i = 0; i < PACKS; i++)
            UNROLL for (float value : x[i].values) squares += value * value;
    }
    const float r = in.inverse_rms(reduce_team<TEAM>(squares, 0.f, Add()));
    for (int sweep = 0; in.has_sweep(sweep); sweep += SWEEP) {
        if constexpr (!RESIDENT) x.load(in.x[row], sweep, width), weight.load(in.weight, sweep, width);
        UNROLL for (int i = 0; i < PACKS; i++) {
            Floats<PACK> values = x[i], w = weight[i];
            UNROLL for (int j = 0; j < PACK; j++) values[j] *= r;
            values = rounded<T>(values);
            UNROLL for (int j = 0; j < PACK; j++) values[j] *= w[j] + in.offset;
            if (column(sweep, i) < width) store(y[row] + column(sweep, i), values);
        }
    }
}

struct AddPairs {
    DEVICE float2 operator()(float2 a, float2 b) const { return make_float2(a.x + b.x, a.y + b.y); }
};

// Adds up the teams' sums, in a fixed order, into the block's row.
DEVICE void store_sums(float* block_row, const Floats<PACK> (&sums)[PACKS], int width) {
    if constexpr (TEAMS == 1) {
        UNROLL for (int i = 0; i < PACKS; i++)
            if (column(0, i) < width) store(block_row + column(0, i), sums[i]);
    } else {
        __shared__ alignas(16) float shared[TEAMS][SWEEP];
        UNROLL for (int i = 0; i < PACKS; i++) store(shared[threadIdx.x / TEAM] + column(0, i), sums[i]);
        __syncthreads();
        for (int col = threadIdx.x; col < width; col += THREADS) {
            float total = 0.f;
            for (int team = 0; team < TEAMS; team++) total += shared[team][col];
            block_row[col] = total;
        }
    }
}

// Each block takes every gridDim-th group of rows, and leaves one row of the weight's gradient in `partial`.
KERNEL(THREADS) rms_norm_backward(Inputs in, Rows<const T> upstreams, Rows<T> grad_x, Rows<float> partial) {
    Share<T> x, upstream;
    Share<W> weight;
    Floats<PACK> sums[PACKS] = {};
    if constexpr (RESIDENT) weight.load(in.weight, 0, in.width);
    int turn = 0;
    for (i64 first = i64(blockIdx.x) * TEAMS; first < in.rows; first += i64(gridDim.x) * TEAMS, turn ^= 1) {
        const i64 row = first + threadIdx.x / TEAM;
        const int width = row < in.rows ? in.width : 0;
        const auto load_sweep = [&](int sweep) {
            x.load(in.x[row], sweep, width);
            upstream.load(upstreams[row], sweep, width);
            if constexpr (!RESIDENT) weight.load(in.weight, sweep, width);
        };

        float2 totals = make_float2(0.f, 0.f);
        for (int sweep = 0; in.has_sweep(sweep); sweep += SWEEP) {
            load_sweep(sweep);
            UNROLL for (int i = 0; i < PACKS; i++) {
                const Floats<PACK> values = x[i], dy = upstream[i], w = weight[i];
                UNROLL for (int j = 0; j < PACK; j++) {
                    totals.x += values[j] * values[j];
                    totals.y += dy[j] * (w[j] + in.offset) * values[j];
                }
            }
        }
        totals = reduce_team<TEAM>(totals, make_float2(0.f, 0.f), AddPairs(), turn);
        const float r = in.inverse_rms(totals.x), along_x = r * r * (totals.y / int(in.width));

        for (int sweep = 0; in.has_sweep(sweep); sweep += SWEEP) {
            if constexpr (!RESIDENT) load_sweep(sweep);
            UNROLL for (int i = 0; i < PACKS; i++) {
                const int col = column(sweep, i);
                if (col >= width) break;
                Floats<PACK> values = x[i], dy = upstream[i], w = weight[i], grad;
                UNROLL for (int j = 0; j < PACK; j++) {
                    grad[j] = (dy[j] * (w[j] + in.offset) - values[j] * along_x) * r;
                    values[j] *= r;
                }
                if (grad_x.first) store(grad_x[row] + col, grad);
                if (!partial.first) continue;
                if constexpr (!RESIDENT)
                    sums[i] = row == blockIdx.x ? splat<PACK>(0.f) : load<PACK>(partial[blockIdx.x] + col);
                values = rounded<T>(values);
                UNROLL for (int j = 0; j < PACK; j++) sums[i][j] += dy[j] * values[j];
                if constexpr (!RESIDENT) store(partial[blockIdx.x] + col, sums[i]);
            }
        }
    }
    if (RESIDENT && partial.first) store_sums(partial[blockIdx.x], sums, in.width);
}
