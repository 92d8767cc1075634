// A block for each tile, on any card: one warp's tensor-core instructions for 16-bit types, and multiply-adds for
// f32. Each of 8 warps sums 64 × 32 of the tile.

static_assert(TILE_ROWS == 128 && TILE_COLS == 128 && THREADS == 256);
constexpr int STEP = 4 * CHUNK;

struct Stage {
    Slab<128, STEP, FORM != DEPTH> left;
    Slab<128, STEP, FORM == ROWS_TRANSPOSED> right;
};

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);
extern __shared__ __align__(16) char shared_memory[];

KERNEL(THREADS, 2)
grouped_matmul(const __grid_constant__ Problem problem, Rows<const T> left, Rows<const T> right, i64 right_stride) {
    await_earlier_kernels();
    const Job job = problem.job(blockIdx.x);
    if (job.group < 0) return;
    Stage* stages = (Stage*)shared_memory;
    const int2 corner = problem.corner(job);
    const int depth = problem.depth(job), steps = (depth + STEP - 1) / STEP;
    left.first = left[job.begin];
    right.first = FORM == DEPTH ? right[job.begin] : right.first + job.group * right_stride;
    const auto fetch = [&](int step) {
        if (step < steps) {
            stages[step % STAGES].left.fetch(left, {corner.x, step * STEP}, {problem.out_rows(job), depth});
            stages[step % STAGES].right.fetch(right, {corner.y, step * STEP}, {int(problem.cols), depth});
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    const int lane = threadIdx.x % 32, top = threadIdx.x / 128 * 64, side = threadIdx.x / 32 % 4 * 32;
    // Four strips of 16 rows, each in the layout of the matrix units' accumulators.
    float sums[4][16] = {};
    const auto row_of = [&](int strip, int i) { return top + strip * 16 + i / 2 % 2 * 8 + lane / 4; };
    const auto col_of = [&](int i) { return side + i / 4 * 8 + lane % 4 * 2 + i % 2; };
    for (int step = 0; step < STAGES - 1; step++) fetch(step);
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fetch(step + STAGES - 1);
        const Stage& stage = stages[step % STAGES];
        if constexpr (IS_HALF<T>) {
            UNROLL for (int at = 0; at < STEP; at += 16) {
                u32 rows[4], cols[2][4];
                UNROLL for (int half = 0; half < 2; half++)
                    stage.right.load(cols[half], side + half * 16 + lane / 16 * 8, at + lane / 8 % 2 * 8);
                UNROLL for (int strip = 0; strip < 4; strip++) {
                    stage.left.load(rows, top + strip * 16 + lane / 8 % 2 * 8, at + lane / 16 * 8);
                    UNROLL for (int half = 0; half < 2; half++) multiply(&sums[strip][half * 8], rows, cols[half]);
                }
            }
        } else {
#pragma unroll 2
            for (int at = 0; at < STEP; at++)
                UNROLL for (int strip = 0; strip < 4; strip++)
                    UNROLL for (int i = 0; i < 16; i++)
                        sums[strip][i] += widen(stage.left.at(row_of(strip, i), at)) * widen(stage.right.at(col_of(i), at));
        }
    }
    UNROLL for (int strip = 0; strip < 4; strip++)
        UNROLL for (int i = 0; i < 16; i += 2)
            problem.store_pair(job, corner.x + row_of(strip, i), corner.y + col_of(i), sums[strip][i], sums[strip][i + 1]);
}
