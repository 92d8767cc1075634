// The engine for 16-bit types on any supported card: one warp's tensor-core instructions.

constexpr int LOCKSTEP_ROWS = 16;
using Weights = RoundedWeights;

// Four 8 × 8 matrices, whose rows the lanes point to.
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&words)[4], const char* row) {
#define LOAD(FORM) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)))
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// sums[16 × 16] += left[16 × 16] · right[16 × 16]
DEVICE void multiply(float* sums, const u32* left, const u32 (&right)[4]) {
#define MULTIPLY(TYPE)                                                                                                 \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                                         \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                         \
        : "+f"(sums[2 * i]), "+f"(sums[2 * i + 1]), "+f"(sums[2 * i + 2]), "+f"(sums[2 * i + 3])                       \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[i]), "r"(right[i + 1]))
    UNROLL for (int i = 0; i < 4; i += 2) {
        if constexpr (SAME<T, bf16>) MULTIPLY("bf16");
        else MULTIPLY("f16");
    }
#undef MULTIPLY
}

DEVICE void score(Fragment<COLS>& scores, Tile<ROWS> resident, Tile<COLS> streamed) {
    scores = {};
    UNROLL for (int index = 0; index < ROW_CHUNKS; index += 2) {
        u32 left[4], right[4];
        load_matrices<false>(left, resident.chunk(warp_row() + lane() % 16, index + lane() / 16));
        UNROLL for (int col = 0; col < COLS; col += 16) {
            load_matrices<false>(right, streamed.chunk(col + lane() / 16 * 8 + lane() % 8, index + lane() / 8 % 2));
            multiply(&scores[col / 2], left, right);
        }
    }
}

DEVICE void add_weighted(Fragment<SIZE>& sums, const Weights& weights, Tile<COLS> streamed) {
    UNROLL for (int token = 0; token < COLS; token += 16) {
        UNROLL for (int index = 0; index < ROW_CHUNKS; index += 2) {
            u32 right[4];
            load_matrices<true>(right, streamed.chunk(token + lane() % 16, index + lane() / 16));
            multiply(&sums[index * 4], &weights.words[token / 4], right);
        }
    }
}

template <class... Fragments> DEVICE void await(Fragments&...) {}
