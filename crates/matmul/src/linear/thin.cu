// The products of a wide matrix with thin ones, in one pass over it: the projection `wide · factor`, and the
// reduction `wideᵀ · thin`.
//
// For a projection alone, a block goes along STEP_ROWS rows. With a reduction it goes down STEP_COLS columns of a
// group, and `add_up` sums the blocks' terms in a fixed order. Each warp fetches, reduces or projects:
// one that did two of them in turn would not keep up with the memory.

constexpr bool REDUCES = FORM == DEPTH;
constexpr int RANK = TILE_COLS, SQUARES = RANK / 16, STRIPS = REDUCES ? STEP_COLS / 16 / REDUCING : 1;
constexpr int WORKING = FETCHING + REDUCING + PROJECTING;

using Factor = Slab<RANK, STEP_COLS, RANK_FIRST>;
using Thin = Slab<RANK, STEP_ROWS, false>;

template <bool> struct StageOf { Slab<STEP_ROWS, STEP_COLS, true> wide; Factor beside; };
template <> struct StageOf<true> { Slab<STEP_ROWS, STEP_COLS, true> wide; Thin beside; };
using Stage = StageOf<REDUCES>;

static_assert(STAGES * sizeof(Stage) + (REDUCES && PROJECTS) * sizeof(Factor) <= SHARED_BYTES);
extern __shared__ __align__(16) char shared_memory[];

struct Factors { Rows<const T> first; i64 stride; };

struct Results {
    Rows<T> out;
    Number scale;
    // Each block's terms: [tiles of columns, rows, rank], and [groups, width, rank] or its transpose.
    float *projected, *reduced;
    // Parts of the wide matrix's columns, each with its own columns of `out` and of `thin`, and their first tiles.
    i64 parts, starts[4];
};

// Where a lane's sum `i` lies in a square of 16 × 16.
DEVICE int row_of(int i) { return i / 2 % 2 * 8 + threadIdx.x % 32 / 4; }
DEVICE int col_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// One block's way through the wide matrix.
struct Walk {
    Job job;
    // Its first row within the group, or with a reduction its first column.
    int first, steps;

    DEVICE int top(int step) const { return job.begin + (REDUCES ? step * STEP_ROWS : first); }
};

DEVICE Stage& stage_of(int step) { return ((Stage*)shared_memory)[u32(step) % STAGES]; }
DEVICE Factor& fixed_factor() { return *(Factor*)((Stage*)shared_memory + STAGES); }

// Every warp passes this once a step: its stage has come, and the last one has been used.
DEVICE void begin_step() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WORKING) : "memory"); }

DEVICE void fetch(const Problem& problem, const Walk& walk, Rows<const T> wide, Rows<const T> factor, Rows<const T> thin) {
    const int width = problem.width, rank = problem.cols, end = walk.job.end;
    if (REDUCES && PROJECTS && walk.steps > 0) fixed_factor().fetch<32 * FETCHING>(factor, {0, walk.first}, {rank, width});
    for (int step = 0; step < walk.steps + STAGES - 1; step++) {
        if (step >= STAGES - 1) {
            asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
            begin_step();
        }
        if (step < walk.steps) {
            const int side = REDUCES ? walk.first : step * STEP_COLS;
            stage_of(step).wide.fetch<32 * FETCHING>(wide, {walk.top(step), side}, {end, width});
            if (REDUCES) stage_of(step).beside.fetch<32 * FETCHING>(thin, {0, walk.top(step)}, {rank, end});
            else stage_of(step).beside.fetch<32 * FETCHING>(factor, {0, side}, {rank, width});
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }
}

DEVICE void project(const Problem& problem, const Walk& walk, const Results& results, int strip) {
    const int lane = threadIdx.x % 32, rank = problem.cols;
    // Two sets, since each product waits for the last one into the same sums.
    float sums[2][SQUARES][8] = {};
    const auto store_and_clear = [&](int top) {
        UNROLL for (int square = 0; square < SQUARES; square++)
            UNROLL for (int i = 0; i < 8; i += 2) {
                Floats<2> pair;
                UNROLL for (int j = 0; j < 2; j++) {
                    pair[j] = (sums[0][square][i + j] + sums[1][square][i + j]) * (REDUCES ? 1.f : results.scale);
                    sums[0][square][i + j] = sums[1][square][i + j] = 0;
                }
                const int row = top + strip + row_of(i), col = square * 16 + col_of(i);
                if (row >= walk.job.end || col >= rank) continue;
                if (REDUCES) store(results.projected + (walk.first / STEP_COLS * problem.rows + row) * rank + col, pair);
                else store(results.out[row] + col, pair);
            }
    };
    for (int step = 0; step < walk.steps; step++) {
        begin_step();
        const Factor& factor = REDUCES ? fixed_factor() : (const Factor&)stage_of(step).beside;
        UNROLL for (int at = 0; at < STEP_COLS; at += 16) {
            u32 rows[4], cols[4];
            stage_of(step).wide.load(rows, strip + lane / 8 % 2 * 8, at + lane / 16 * 8);
            UNROLL for (int square = 0; square < SQUARES; square++) {
                factor.load(cols, square * 16 + lane / 16 * 8, at + lane / 8 % 2 * 8);
                multiply(sums[at / 16 % 2][square], rows, cols);
            }
        }
        if (REDUCES) store_and_clear(walk.top(step));
    }
    if (!REDUCES) store_and_clear(walk.top(0));
}

DEVICE void reduce(const Problem& problem, const Walk& walk, const Results& results, int side) {
    const int lane = threadIdx.x % 32, width = problem.width, rank = problem.cols;
    float sums[STRIPS][SQUARES][8] = {};
    for (int step = 0; step < walk.steps; step++) {
        begin_step();
        const auto& transposed = (const Slab<STEP_COLS, STEP_ROWS, false>&)stage_of(step).wide;
        UNROLL for (int at = 0; at < STEP_ROWS; at += 16) {
            u32 rows[STRIPS][4], cols[4];
            UNROLL for (int i = 0; i < STRIPS; i++) transposed.load(rows[i], side + i * 16 + lane / 8 % 2 * 8, at + lane / 16 * 8);
            UNROLL for (int square = 0; square < SQUARES; square++) {
                stage_of(step).beside.load(cols, square * 16 + lane / 16 * 8, at + lane / 8 % 2 * 8);
                UNROLL for (int i = 0; i < STRIPS; i++) multiply(sums[i][square], rows[i], cols);
            }
        }
    }
    float* reduced = results.reduced + walk.job.group * problem.width * rank;
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int square = 0; square < SQUARES; square++)
            UNROLL for (int i = 0; i < 8; i++) {
                const i64 row = walk.first + side + strip * 16 + row_of(i), col = square * 16 + col_of(i);
                if (row < width && col < rank) reduced[RANK_FIRST ? col * width + row : row * rank + col] = sums[strip][square][i];
            }
}

KERNEL(32 * WORKING, RANK <= 32 ? 2 : 1)
thin_products(const __grid_constant__ Problem problem, Rows<const T> wide, Factors factors, Rows<const T> thin,
              const __grid_constant__ Results results) {
    await_earlier_kernels();
    const Job job = problem.job(blockIdx.x);
    if (job.group < 0) return;
    constexpr int STEP = REDUCES ? STEP_ROWS : STEP_COLS;
    const Walk walk = {job, problem.corner(job).x, (problem.depth(job) + STEP - 1) / STEP};
    if (problem.index) factors.first.first += job.group * factors.stride;
    UNROLL for (int part = 1; part < 3; part++)
        if (REDUCES && walk.first / STEP_COLS >= results.starts[part]) thin.first += problem.cols;
    const int warp = int(threadIdx.x / 32) - FETCHING;
    if (warp < 0) fetch(problem, walk, wide, factors.first, thin);
    else if (warp < REDUCING) reduce(problem, walk, results, warp * STRIPS * 16);
    else if (PROJECTS) project(problem, walk, results, (warp - REDUCING) * 16);
}

// The lengths of the projection and of the reduction, and the number of terms of the second.
struct Sizes { i64 rows, rank, lens[2], terms; };

// Four neighbouring threads share four results, and each takes every fourth term.
KERNEL(THREADS) add_up(const __grid_constant__ Results results, float* sums, Sizes sizes, FaultSite fault) {
    await_earlier_kernels();
    const i64 at = thread_index() / 4 * 4 - sizes.lens[0];
    const float* from = results.reduced + at;
    i64 stride = sizes.lens[1], row = at + sizes.lens[0], col = 0;
    int count = at < sizes.lens[1] ? sizes.terms : 0;
    if (at < 0) {
        col = split_off(row, results.parts * sizes.rank);
        const int part = int(col) / int(sizes.rank);
        stride = sizes.rows * sizes.rank, count = results.starts[part + 1] - results.starts[part];
        from = results.projected + results.starts[part] * stride + (row - part) * sizes.rank + col;
    }
    Floats<4> total = splat<4>(0.f);
#pragma unroll 4
    for (int index = threadIdx.x % 4; index < count; index += 4) {
        const Floats<4> term = load<4>(from + index * stride);
        UNROLL for (int i = 0; i < 4; i++) total[i] += term[i];
    }
    float own = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int distance = 1; distance < 4; distance *= 2) total[i] += __shfl_xor_sync(ALL_LANES, total[i], distance);
        if (threadIdx.x % 4 == i) own = total[i];
    }
    if (at < 0) results.out[row][col + threadIdx.x % 4] = narrow<T>(own * results.scale);
    else if (at < sizes.lens[1] && !fault.raised()) sums[at + threadIdx.x % 4] += own;
}
