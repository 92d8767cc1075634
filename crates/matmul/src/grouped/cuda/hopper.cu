// 16-bit types on Hopper. Clusters stay for the whole product and draw tiles from a counter. In each block, one
// thread orders copies of 64 × 64 panels, and two warpgroups each multiply 64 rows by 256 columns. The blocks of a
// cluster split a tile, and each copies a part of the operand that they share to all of them.
//
// An operand whose rows are grouped is mapped as [first row, 64 rows, columns]. A panel of fewer rows is asked for
// from a negative row, so it gets zeros and then those rows, and never another group's.
//
// The sums may start with a second product, of depth SECOND, and end with a bias. If they are GATED, the result has
// twice the problem's columns: a block takes the same ones of each half, and also stores what `gated` makes of them.

constexpr int CLUSTER = CLUSTER_ROWS * CLUSTER_COLS, PANEL_BYTES = 64 * 128, CONSUMER_WARPS = 8;
constexpr int SECOND_STEPS = (SECOND + 63) / 64, BLOCK_COLS = GATED ? 128 : 256;
static_assert(TILE_ROWS == 128 * CLUSTER_ROWS && TILE_COLS == BLOCK_COLS * CLUSTER_COLS && THREADS == 32 * (CONSUMER_WARPS + 2));

struct Operands { TensorMap left, right; };
struct Extras { const T* bias; T* gated; };

struct Shared {
    struct Stage { char left[2][PANEL_BYTES], right[4][PANEL_BYTES]; } stages[STAGES];
    // Two buffers of 16 × 64 results for each warp.
    char results[CONSUMER_WARPS][2][16 * 128];
    Job job;
    Barrier filled[STAGES], emptied[STAGES], job_posted, job_taken;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) char shared_memory[];

DEVICE Shared& shared() { return *(Shared*)shared_memory; }

DEVICE int block_rank() { return blockIdx.x % CLUSTER; }

// This block's part of a tile.
struct Part {
    Job job;
    int2 corner;
    int steps;

    // Each consumer warp and the copying thread take every job; one thread of each `signals` that it has.
    DEVICE bool take(const Problem& problem, int round, bool signals) {
        shared().job_posted.wait(round % 2);
        job = shared().job;
        __syncwarp(threadIdx.x < 32 * CONSUMER_WARPS ? ALL_LANES : 1);
        if (job.group < 0) return false;
        if (signals) shared().job_taken.arrive_in(0);
        corner = problem.corner(job);
        corner.y += block_rank() / CLUSTER_ROWS * BLOCK_COLS;
        // With no depth, one step of zeros clears the sums.
        steps = max((problem.depth(job) + 63) / 64, 1);
        return true;
    }

    DEVICE int side(const Problem& problem, int panel) const {
        return corner.y + (GATED ? panel / 2 * int(problem.cols) + panel % 2 * 64 : panel * 64);
    }

    // Blocks take rows in turn, so that they share a short tile evenly.
    DEVICE int top(int warpgroup) const { return corner.x + (warpgroup * CLUSTER_ROWS + block_rank() % CLUSTER_ROWS) * 64; }
};

DEVICE int missing_rows(int rows) { return 64 - min(max(rows, 0), 64); }

// Draws the next tile once the cluster has begun the last. Tiles differ in cost, and a fixed share of them for each
// cluster takes a sixth longer. Without groups they do not.
DEVICE void schedule(const Problem& problem) {
    for (int round = 0;; round++) {
        shared().job_taken.wait(round % 2 ^ 1);
        const int own = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
        const Job job = problem.job(round > 0 && problem.index ? clusters + atomicAdd(problem.index, 1) : round * clusters + own);
        UNROLL for (int block = 0; block < CLUSTER; block++) {
            shared().job_posted.expect_in(block, sizeof(Job));
            shared().job_posted.send(block, &shared().job, make_uint4(job.group, job.tile, job.begin, job.end));
        }
        if (job.group < 0) return;
    }
}

// To the same place in each of the SHARERS blocks in `mask`.
template <int SHARERS> DEVICE void copy_panel(char* to, const TensorMap& map, int3 at, Barrier& filled, u16 mask) {
#define COPY(MULTICAST, MASK) \
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST \
                 " [%0], [%1, {%2, %3, %4}], [%5]" MASK ";" \
                 ::"r"(shared_address(to)), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), \
                 "r"(shared_address(&filled)), "h"(mask) \
                 : "memory")
    if constexpr (SHARERS > 1) COPY(".multicast::cluster", ", %6");
    else COPY("", "");
#undef COPY
}

DEVICE void produce(const Problem& problem, const Operands& first, const Operands& second) {
    const int down = block_rank() % CLUSTER_ROWS, across = block_rank() / CLUSTER_ROWS;
    const u16 same_rows = (CLUSTER_COLS == 1 ? 1 : 1 + (1 << CLUSTER_ROWS)) << down;
    const u16 same_cols = ((1 << CLUSTER_ROWS) - 1) << (across * CLUSTER_ROWS);
    Cursor<STAGES> cursor;
    Part part;
    for (int round = 0; part.take(problem, round, true); round++) {
        const Job& job = part.job;
        const auto grouped = [&](int col, int row) {
            return make_int3(col, -missing_rows(job.end - job.begin - row), job.begin + row);
        };
        for (int step = -SECOND_STEPS; step < part.steps; step++, cursor.advance()) {
            const auto& [left, right] = step < 0 ? second : first;
            const int depth = (step < 0 ? step + SECOND_STEPS : step) * 64;
            auto& stage = shared().stages[cursor.stage];
            Barrier& filled = shared().filled[cursor.stage];
            shared().emptied[cursor.stage].wait(cursor.parity ^ 1);
            filled.expect(sizeof(stage));
            UNROLL for (int i = 0; i < 2; i += CLUSTER_COLS) {
                const int top = part.top(i + across);
                // Rows after the last group are left out, so that they give zeros whatever they hold.
                const int3 at = FORM == DEPTH                ? grouped(top, depth)
                                : job.group < problem.groups ? grouped(depth, top)
                                                             : make_int3(0, -64, 0);
                copy_panel<CLUSTER_COLS>(stage.left[i + across], left, at, filled, same_rows);
            }
            UNROLL for (int i = 0; i < 4; i += CLUSTER_ROWS) {
                const int col = part.side(problem, i + down);
                const int3 at = FORM == DEPTH  ? grouped(col, depth)
                                : FORM == ROWS ? make_int3(col, depth, job.group)
                                               : make_int3(depth, col, job.group);
                copy_panel<CLUSTER_ROWS>(stage.right[i + down], right, at, filled, same_cols);
            }
        }
    }
}

// Writes 64 columns of the warp's 16 rows. They start `first` rows from row `top` of their group's part of the
// result. Whole, aligned panels go through the copy engine, by the warp's buffers in `turn`.
DEVICE void store_sums(const Problem& to, const TensorMap& map, const Job& job, int top, int first, int side, int turn,
                       const float* sums) {
    const int lane = threadIdx.x % 32;
    if (first < 0 || to.cols % 8 != 0) {
        UNROLL for (int i = 0; i < 32; i += 2) {
            const int row = first + i / 2 % 2 * 8 + lane / 4;
            if (row >= 0) to.store_pair(job, top + row, side + i / 4 * 8 + lane % 4 * 2, sums[i], sums[i + 1]);
        }
        return;
    }
    char* buffer = shared().results[threadIdx.x / 32][turn % 2];
    if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
    store_panel(buffer, sums);
    publish_writes();
    __syncwarp();
    if (lane == 0)
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                     "cp.async.bulk.commit_group;"
                     ::"l"(&map), "r"(side), "r"((FORM == DEPTH ? 0 : job.begin) + top + first),
                     "r"(FORM == DEPTH ? job.group : 0), "r"(shared_address(buffer))
                     : "memory");
}

DEVICE void consume(const Problem& problem, const TensorMap& out, const TensorMap& gated_out, Extras extras) {
    constexpr bool LEFT_TRANSPOSED = FORM == DEPTH, RIGHT_TRANSPOSED = FORM != ROWS_TRANSPOSED;
    // Through a shuffle, so that the compiler knows it to be the same across the warp.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const auto release = [&](int stage) {
        if (lane < CLUSTER) shared().emptied[stage].arrive_in(lane);
    };
    float sums[128];
    Cursor<STAGES> cursor;
    Part part;
    for (int round = 0; part.take(problem, round, lane == 0); round++) {
        const int top = part.top(warp / 4), rows = problem.out_rows(part.job) - top;
        if (rows <= 0) {
            for (int step = -SECOND_STEPS; step < part.steps; step++, cursor.advance()) {
                shared().filled[cursor.stage].wait(cursor.parity);
                release(cursor.stage);
            }
            continue;
        }
        int previous = 0;
        const auto take_step = [&](int depth, bool adds) {
            const auto& stage = shared().stages[cursor.stage];
            shared().filled[cursor.stage].wait(cursor.parity);
            begin_products();
            UNROLL for (int i = 0; i < 4; i++)
                if (16 * i < depth)
                    multiply_async<LEFT_TRANSPOSED, RIGHT_TRANSPOSED>(
                        sums, describe(stage.left[warp / 4], i * (LEFT_TRANSPOSED ? 16 * 128 : 32), PANEL_BYTES),
                        describe(stage.right[0], i * (RIGHT_TRANSPOSED ? 16 * 128 : 32), PANEL_BYTES), i > 0 || adds);
            end_products();
            await_products<1>();
            if (adds) release(previous);
            previous = cursor.stage;
            cursor.advance();
        };
        UNROLL for (int step = 0; step < SECOND_STEPS; step++) take_step(SECOND - 64 * step, step > 0);
        for (int step = 0; step < part.steps; step++) take_step(64, step > 0 || SECOND > 0);
        await_products<0>();
        pin(sums);
        release(previous);

        if (SECOND > 0 && !GATED && extras.bias)
            UNROLL for (int i = 0; i < 128; i++)
                sums[i] += widen(extras.bias[min(part.corner.y + i / 4 * 8 + lane % 4 * 2 + i % 2, int(problem.cols) - 1)]);

        // Negative where a short panel's zeros lie.
        const int first = warp % 4 * 16 - (FORM == DEPTH ? 0 : missing_rows(rows));
        if (first <= -16 || part.corner.y >= problem.cols) continue;
        Problem to = problem;
        if (GATED) to.cols *= 2;
        UNROLL for (int panel = 0; panel < 4; panel++)
            store_sums(to, out, part.job, top, first, part.side(problem, panel), panel, &sums[panel * 32]);
        if constexpr (GATED) {
            to.out = extras.gated, to.cols = problem.cols;
            UNROLL for (int panel = 0; panel < 2; panel++) {
                float values[32];
                UNROLL for (int i = 0; i < 32; i += 2) {
                    const auto pair = [&](int at) { return widen_pair<T>(narrow_pair<T>(sums[at], sums[at + 1])); };
                    const float2 gate = pair(panel * 32 + i), up = pair(64 + panel * 32 + i);
                    values[i] = gated(gate.x, up.x), values[i + 1] = gated(gate.y, up.y);
                }
                store_sums(to, gated_out, part.job, top, first, part.side(problem, panel), panel, values);
            }
        }
    }
    if (lane == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

KERNEL(THREADS, 1)
grouped_matmul(const __grid_constant__ Problem problem, const __grid_constant__ Operands first,
               const __grid_constant__ Operands second, const __grid_constant__ TensorMap out,
               const __grid_constant__ TensorMap gated_out, Extras extras) {
    if (threadIdx.x == 0) {
        for (Barrier& barrier : shared().filled) barrier.init(1);
        for (Barrier& barrier : shared().emptied) barrier.init(CONSUMER_WARPS * CLUSTER);
        shared().job_posted.init(1);
        shared().job_taken.init((CONSUMER_WARPS + 1) * CLUSTER);
    }
    announce_barriers();
    await_cluster();
    await_earlier_kernels();
    if (threadIdx.x < 32 * CONSUMER_WARPS) consume(problem, out, gated_out, extras);
    else if (threadIdx.x == 32 * CONSUMER_WARPS) produce(problem, first, second);
    else if (threadIdx.x == 32 * (CONSUMER_WARPS + 1) && block_rank() == 0) schedule(problem);
    // A block's barriers must outlive the others' arrivals on them.
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
