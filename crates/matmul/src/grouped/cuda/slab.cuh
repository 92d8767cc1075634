// Operands in shared memory, for the kernels that run on any card.

constexpr int CHUNK = 16 / sizeof(T);

// One step of an operand, as it lies in memory. A chunk of padding spreads its rows over the banks.
template <int OUTER, int DEPTHS, bool ALONG_DEPTH> struct Slab {
    static constexpr int HEIGHT = ALONG_DEPTH ? OUTER : DEPTHS, WIDTH = ALONG_DEPTH ? DEPTHS : OUTER;
    static constexpr int CHUNKS = HEIGHT * WIDTH / CHUNK;
    alignas(16) T elements[HEIGHT][WIDTH + CHUNK];

    DEVICE const T& at(int outer, int depth) const { return ALONG_DEPTH ? elements[outer][depth] : elements[depth][outer]; }

    // `start` and `end` hold a place on the outer axis and one on the depth. Past `end` there are zeros.
    // The first FETCHERS threads of the block call it.
    template <int FETCHERS = THREADS> DEVICE void fetch(Rows<const T> matrix, int2 start, int2 end) {
        if (!ALONG_DEPTH) start = {start.y, start.x}, end = {end.y, end.x};
        constexpr int ACROSS = WIDTH / CHUNK;
        if (FETCHERS % ACROSS == 0 && CHUNKS % FETCHERS == 0 && start.x + HEIGHT <= end.x && start.y + WIDTH <= end.y) {
            const int top = threadIdx.x / ACROSS, col = threadIdx.x % ACROSS * CHUNK;
            const T* from = matrix[start.x + top] + start.y + col;
            UNROLL for (int pass = 0; pass < CHUNKS / FETCHERS; pass++, from += FETCHERS / ACROSS * matrix.pitch)
                copy_async<16>(&elements[top + pass * (FETCHERS / ACROSS)][col], from, 16);
            return;
        }
        UNROLL for (int pass = 0; pass * FETCHERS < CHUNKS; pass++) {
            const int chunk = pass * FETCHERS + threadIdx.x;
            if (CHUNKS % FETCHERS != 0 && chunk >= CHUNKS) break;
            const int row = chunk / ACROSS, col = chunk % ACROSS * CHUNK;
            const int count = start.x + row < end.x ? min(max(end.y - start.y - col, 0), CHUNK) : 0;
            const T* from = count ? matrix[start.x + row] + start.y + col : matrix.first;
            copy_async<16>(&elements[row][col], from, count * sizeof(T));
        }
    }

    // Each eight lanes name the corner of one 8 × 8 matrix.
    DEVICE void load(u32 (&words)[4], int outer, int depth) const {
        const int line = threadIdx.x % 8;
        load_matrices<!ALONG_DEPTH>(words, ALONG_DEPTH ? &at(outer + line, depth) : &at(outer, depth + line));
    }
};
