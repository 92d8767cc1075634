// The products of a wide matrix with thin ones, in one pass over it: the projection `wide · factor`, and the
// reduction `wideᵀ · thin`.
//
// For a projection alone, a block goes along STEP_ROWS rows. With a reduction it goes down STEP_COLS columns of a
// group, and `add_up` sums the blocks' parts in a fixed order. Warps 0 to 3 reduce, and the others project.

constexpr bool REDUCES = FORM == DEPTH;
constexpr int RANK = TILE_COLS, SQUARES = RANK / 16, STRIPS = REDUCES ? STEP_COLS / 64 : 1;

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
    // The parts of each block: [tiles of columns, rows, rank], and [groups, width, rank] or its transpose.
    float *projected, *reduced;
};

// Where a lane's sum `i` lies in a square of 16 × 16.
DEVICE int row_of(int i) { return i / 2 % 2 * 8 + threadIdx.x % 32 / 4; }
DEVICE int col_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

KERNEL(THREADS, 1)
thin_products(const __grid_constant__ Problem problem, Rows<const T> wide, Factors factors, Rows<const T> thin,
              Results results) {
    await_earlier_kernels();
    const Job job = problem.job(blockIdx.x);
    if (job.group < 0) return;
    Stage* stages = (Stage*)shared_memory;
    Factor& fixed_factor = *(Factor*)(stages + STAGES);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, width = problem.width, rank = problem.cols;
    const int first = problem.corner(job).x, steps = (problem.depth(job) + (REDUCES ? STEP_ROWS : STEP_COLS) - 1)
                                                     / (REDUCES ? STEP_ROWS : STEP_COLS);
    const auto top_at = [&](int step) { return job.begin + (REDUCES ? step * STEP_ROWS : first); };
    const Rows<const T> factor = {factors.first.first + (problem.index ? job.group : 0) * factors.stride, factors.first.pitch};
    const auto fetch = [&](int step) {
        if (step < steps) {
            Stage& stage = stages[step % STAGES];
            const int side = REDUCES ? first : step * STEP_COLS;
            stage.wide.fetch(wide, {top_at(step), side}, {job.end, width});
            if (REDUCES) stage.beside.fetch(thin, {0, top_at(step)}, {rank, job.end});
            else stage.beside.fetch(factor, {0, side}, {rank, width});
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    if (REDUCES && PROJECTS && steps > 0) fixed_factor.fetch(factor, {0, first}, {rank, width});
    for (int step = 0; step < STAGES - 1; step++) fetch(step);

    const int strip = (warp - 4) * 16;
    const bool projects = PROJECTS && warp >= 4 && strip < STEP_ROWS;
    float sums[STRIPS][SQUARES][8] = {};
    const auto project = [&](const Stage& stage, const auto& factor) {
        UNROLL for (int at = 0; at < STEP_COLS; at += 16) {
            u32 rows[4], cols[4];
            stage.wide.load(rows, strip + lane / 8 % 2 * 8, at + lane / 16 * 8);
            UNROLL for (int square = 0; square < SQUARES; square++) {
                factor.load(cols, square * 16 + lane / 16 * 8, at + lane / 8 % 2 * 8);
                multiply(sums[0][square], rows, cols);
            }
        }
    };
    const auto store_projection = [&](int top) {
        UNROLL for (int square = 0; square < SQUARES; square++)
            UNROLL for (int i = 0; i < 8; i += 2) {
                float* pair = &sums[0][square][i];
                const int row = top + strip + row_of(i), col = square * 16 + col_of(i);
                if (row < job.end && col < rank) {
                    if (REDUCES) store(results.projected + (first / STEP_COLS * problem.rows + row) * rank + col, Floats<2>{pair[0], pair[1]});
                    else store(results.out[row] + col, Floats<2>{pair[0] * results.scale, pair[1] * results.scale});
                }
                pair[0] = pair[1] = 0;
            }
    };
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fetch(step + STAGES - 1);
        const Stage& stage = stages[step % STAGES];
        if (projects && !REDUCES) {
            project(stage, stage.beside);
        } else if (projects) {
            project(stage, fixed_factor);
            store_projection(top_at(step));
        } else if (REDUCES && warp < 4) {
            const auto& transposed = (const Slab<STEP_COLS, STEP_ROWS, false>&)stage.wide;
            UNROLL for (int at = 0; at < STEP_ROWS; at += 16) {
                u32 rows[STRIPS][4], cols[4];
                UNROLL for (int i = 0; i < STRIPS; i++)
                    transposed.load(rows[i], (warp * STRIPS + i) * 16 + lane / 8 % 2 * 8, at + lane / 16 * 8);
                UNROLL for (int square = 0; square < SQUARES; square++) {
                    stage.beside.load(cols, square * 16 + lane / 16 * 8, at + lane / 8 % 2 * 8);
                    UNROLL for (int i = 0; i < STRIPS; i++) multiply(sums[i][square], rows[i], cols);
                }
            }
        }
    }
    if (projects && !REDUCES) store_projection(top_at(0));
    if (!REDUCES || warp >= 4) return;
    float* reduced = results.reduced + job.group * problem.width * rank;
    UNROLL for (int own = 0; own < STRIPS; own++)
        UNROLL for (int square = 0; square < SQUARES; square++)
            UNROLL for (int i = 0; i < 8; i++) {
                const i64 row = first + (warp * STRIPS + own) * 16 + row_of(i), col = square * 16 + col_of(i);
                if (row < width && col < rank) reduced[RANK_FIRST ? col * width + row : row * rank + col] = sums[own][square][i];
            }
}

// The lengths of the projection and of the reduction, and the number of parts of each.
struct Parts { i64 lens[2], counts[2]; };

// Four neighbouring threads share four results, and each takes every fourth part.
KERNEL(THREADS) add_up(Results results, float* sums, i64 rank, Parts parts, FaultSite fault) {
    await_earlier_kernels();
    i64 at = thread_index() / 4 * 4;
    const bool is_reduction = at >= parts.lens[0];
    if (is_reduction) at -= parts.lens[0];
    const i64 len = is_reduction ? parts.lens[1] : parts.lens[0];
    const int count = at >= len ? 0 : is_reduction ? parts.counts[1] : parts.counts[0];
    const float* from = (is_reduction ? results.reduced : results.projected) + at;
    Floats<4> total = splat<4>(0.f);
#pragma unroll 4
    for (int part = threadIdx.x % 4; part < count; part += 4) {
        const Floats<4> term = load<4>(from + part * len);
        UNROLL for (int i = 0; i < 4; i++) total[i] += term[i];
    }
    float own = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int distance = 1; distance < 4; distance *= 2) total[i] += __shfl_xor_sync(ALL_LANES, total[i], distance);
        if (threadIdx.x % 4 == i) own = total[i];
    }
    if (at >= len) return;
    at += threadIdx.x % 4;
    if (!is_reduction) {
        const i64 col = split_off(at, rank);
        results.out[at][col] = narrow<T>(own * results.scale);
    } else if (!fault.raised()) {
        sums[at] += own;
    }
}
