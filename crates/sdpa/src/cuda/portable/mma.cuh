// The engine for 16-bit types on any supported card: one warp's tensor-core instructions.

constexpr int LOCKSTEP_ROWS = 16;
using Weights = Rounded<COLS>;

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
