// What Hopper's kernels share. A block stays for the whole call and draws jobs from a counter. One thread of its
// last warpgroup orders the copies, and each of the other warpgroups multiplies 64 rows.

constexpr int CONSUMER_WARPS = 4 * CONSUMERS, THREADS = 128 * (CONSUMERS + 1), ROWS = 64 * CONSUMERS;

struct Tickets {
    // Starts at zero. Null if there is a block for each job.
    u32* drawn;
    Count count;

    // Calls `start` with each place that this block draws.
    template <bool BY_KEYS, class Start> DEVICE void draw(const Problem& problem, Start start) const {
        for (u32 ticket = blockIdx.x; ticket < count; ticket = drawn ? gridDim.x + atomicAdd(drawn, 1) : count) {
            const Place<BY_KEYS> place(problem, ROWS, ticket);
            if (place.band.rows > 0) start(place);
        }
    }
};

// HEIGHT rows of WIDTH, as panels of 128-byte rows with 128-byte swizzle.
template <int HEIGHT, int WIDTH = SIZE> struct Tile {
    static constexpr int PANEL_BYTES = HEIGHT * 128;
    char panels[WIDTH / 64][PANEL_BYTES];

    // The map gives zeros past the last token and past the head's size.
    DEVICE void fetch(const TensorMap& map, int batch, int head, int token, Barrier& filled) {
        UNROLL for (int panel = 0; panel < WIDTH / 64; panel++)
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(panels[panel])),
                         "l"(&map), "r"(panel * 64), "r"(token), "r"(head), "r"(batch), "r"(shared_address(&filled))
                         : "memory");
    }

    // Into the L2 cache.
    static DEVICE void prefetch(const TensorMap& map, int batch, int head, int token) {
        UNROLL for (int panel = 0; panel < WIDTH / 64; panel++)
            asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                         "r"(panel * 64), "r"(token), "r"(head), "r"(batch));
    }

    // An operand for a sum over the columns: their `step`th 16, in the rows from `row` on.
    DEVICE u64 columns(int step, int row = 0) const {
        return describe(panels[0] + row * 128, step / 4 * PANEL_BYTES + step % 4 * 32);
    }

    // A transposed operand, for a sum over the rows: their `step`th 16, in the panels from `panel` on.
    DEVICE u64 rows(int step, int panel = 0) const { return describe(panels[panel], step * 16 * 128, PANEL_BYTES); }
};

// The barriers of a ring of stages. One lane speaks for its warp, unless threads read the stage themselves: the race
// checker can follow such a read only through that thread's own arrival.
template <int COUNT, bool THREADS_READ = false> struct Gates {
    Barrier filled[COUNT], emptied[COUNT];

    DEVICE void init() {
        for (int stage = 0; stage < COUNT; stage++)
            filled[stage].init(1), emptied[stage].init(CONSUMER_WARPS * (THREADS_READ ? 32 : 1));
    }

    // For the producer: waits until the stage is free, and gives the barrier that says when it is full.
    DEVICE Barrier& claim(Cursor<COUNT> at) {
        emptied[at.stage].wait(at.parity ^ 1);
        return filled[at.stage];
    }

    DEVICE void await(Cursor<COUNT> at) { filled[at.stage].wait(at.parity); }

    DEVICE void release(Cursor<COUNT>& at) {
        __syncwarp();
        if (THREADS_READ || lane() == 0) emptied[at.stage].arrive();
        at.advance();
    }
};

// Starts scores = left[row..row + 64] · right[..WIDTH]ᵀ
template <int WIDTH>
DEVICE void start_scores(Fragment<WIDTH>& scores, const Tile<ROWS>& left, int row, const Tile<COLS>& right) {
    begin_products();
    UNROLL for (int step = 0; step < SIZE / 16; step++)
        multiply_async<false, false>(scores.values, left.columns(step, row), right.columns(step), step);
    end_products();
}

// Starts sums = weights · right[..WIDTH], plus the sums so far if it `adds`.
template <int WIDTH>
DEVICE void start_weighted(Fragment<SIZE>& sums, const Rounded<WIDTH>& weights, const Tile<COLS>& right, bool adds) {
    pin(sums.values);
    begin_products();
    UNROLL for (int step = 0; step < WIDTH / 16; step++)
        multiply_async<true>(sums.values, &weights.words[step * 4], right.rows(step), step > 0 || adds);
    end_products();
}

// 16 rows of 64, on a warp's way to global memory.
struct Staging {
    char rows[16 * 128];

    // Rounds the warp's sums, and writes their first `height` rows and `width` columns from `to` on, in whole lines.
    template <int WIDTH> DEVICE void store(T* to, i64 pitch, int height, int width, const Fragment<WIDTH>& sums) {
        const int top = lane() / 8, chunk = lane() % 8;
        to += top * pitch + chunk * 8;
        UNROLL for (int panel = 0; panel < WIDTH / 64; panel++) {
            __syncwarp();
            store_panel(rows, &sums.values[panel * 32]);
            __syncwarp();
            UNROLL for (int down = 0; down < 16; down += 4) {
                const uint4 bits = *(const uint4*)(rows + (top + down) * 128 + (chunk ^ (top + down) % 8) * 16);
                if (top + down < height && panel * 64 + chunk * 8 < width) *(uint4*)(to + down * pitch + panel * 64) = bits;
            }
        }
    }
};

// Warpgroups start their products in turn, so that one's arithmetic runs beside the others' products.
struct Turns {
    int group;

    DEVICE Turns(int group) : group(group) {
        if (group == CONSUMERS - 1) pass();
    }

    DEVICE void take() const {
        asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
    }

    DEVICE void pass() const {
        asm volatile("bar.arrive %0, 256;" ::"r"(group == CONSUMERS - 1 ? 1 : 2 + group) : "memory");
    }

    // Takes the turn that was passed last, so that no barrier is left half full.
    DEVICE void end() const {
        if (group == 0) take();
    }
};

// Gives the producer's registers to the consumers, and each its part. `consume` is told its warp, and how to
// take turns.
template <class Produce, class Consume> DEVICE void take_roles(Produce produce, Consume consume) {
    publish_writes();
    __syncthreads();
    await_earlier_kernels();
    // Through a shuffle, so that the compiler knows it to be the same across the warp.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= CONSUMER_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 40 : 32));
        if (threadIdx.x == 32 * CONSUMER_WARPS) produce();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 232 : 160));
        const Turns turns(warp / 4);
        consume(warp, turns);
        turns.end();
    }
}
