// Tiles in shared memory, and a warp's share of their products in registers.
//
// An engine (fma.cuh, mma.cuh or wgmma.cuh) supplies, for each warp's 16 resident rows:
//   score(scores, resident, streamed)      scores = resident · streamedᵀ
//   Weights(scores)                        scores, ready to be a left operand
//   add_weighted(sums, weights, streamed)  sums += weights · streamed
//   await(fragments...)                    makes the results above readable
//   LOCKSTEP_ROWS                          the rows whose warps must skip a tile together

constexpr int THREADS = WARPS * 32, ROWS = WARPS * 16;

// A tile is moved in 16-byte chunks.
constexpr int CHUNK = 16 / sizeof(T), ROW_CHUNKS = SIZE / CHUNK;

DEVICE int warp_row() { return threadIdx.x / 32 * 16; }
DEVICE int thread_row(int half) { return warp_row() + Fragment<COLS>::row(half); }

// Waits for every thread's copies, and for every thread to be done with the tiles before them.
DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
#if __CUDA_ARCH__ == 900
    publish_writes();
#endif
    __syncthreads();
}

// HEIGHT heads, as panels of 128-byte rows whose chunks are swizzled by the row. Every engine reads this
// without bank conflicts, and it is the layout that `wgmma` calls 128-byte swizzle.
template <int HEIGHT> struct Tile {
    static constexpr int BYTES = HEIGHT * SIZE * sizeof(T), PANEL_BYTES = HEIGHT * 128;
    char* first;

    DEVICE char* chunk(u32 row, u32 index) const {
        return first + index / 8 * PANEL_BYTES + row * 128 + (index % 8 ^ row % 8) * 16;
    }

    // Starts copying `tokens[start..]`, with zeros past `end` and past `size`.
    DEVICE void fetch(Rows<const T> tokens, int start, int end, int size) const {
        constexpr int ACROSS = ROW_CHUNKS < THREADS ? ROW_CHUNKS : THREADS, DOWN = THREADS / ACROSS;
        UNROLL for (int left = 0; left < ROW_CHUNKS; left += ACROSS) {
            const int index = left + threadIdx.x % ACROSS, top = threadIdx.x / ACROSS;
            const int rows = index * CHUNK < size ? end - start - top : 0;
            const T* from = tokens[start + top] + index * CHUNK;
            UNROLL for (int down = 0; down < HEIGHT; down += DOWN, from += DOWN * tokens.pitch) {
                T* to = (T*)chunk(top + down, index);
                if constexpr (ALIGNED) copy_async<16>(to, down < rows ? from : tokens.first, down < rows ? 16 : 0);
                else for (int i = 0; i < CHUNK; i++) to[i] = down < rows && index * CHUNK + i < size ? from[i] : T{};
            }
        }
    }
};

// Writes each of the thread's two rows to `tokens[start..end]`.
DEVICE void store_rows(Rows<T> tokens, int start, int end, int size, const Fragment<SIZE>& sums) {
    UNROLL for (int i = 0; i < sums.COUNT; i += 2) {
        const int row = start + thread_row(sums.half(i)), col = sums.col(i);
        if (row >= end || col >= size) continue;
        const Floats<2> pair = {sums[i], sums[i + 1]};
        if constexpr (ALIGNED) {
            store(tokens[row] + col, pair);
        } else {
            tokens[row][col] = narrow<T>(pair[0]);
            if (col + 1 < size) tokens[row][col + 1] = narrow<T>(pair[1]);
        }
    }
}
