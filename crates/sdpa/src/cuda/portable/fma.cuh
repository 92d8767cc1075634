// The engine for f32, on the ordinary multiply-add units.

constexpr int LOCKSTEP_ROWS = 16;
using Weights = Fragment<COLS>;

DEVICE void score(Fragment<COLS>& scores, Tile<ROWS> resident, Tile<COLS> streamed) {
    scores = {};
#pragma unroll 1
    for (int index = 0; index < ROW_CHUNKS; index++) {
        const Floats<4> rows[2] = {load<4>((T*)resident.chunk(thread_row(0), index)),
                                   load<4>((T*)resident.chunk(thread_row(1), index))};
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            const Floats<4> col = load<4>((T*)streamed.chunk(scores.col(i), index));
            UNROLL for (int j = 0; j < 4; j++) scores[i] += rows[scores.half(i)][j] * col[j];
        }
    }
}

DEVICE void add_weighted(Fragment<SIZE>& sums, const Weights& weights, Tile<COLS> streamed) {
    // A row's weights are spread over four lanes, which take turns to share theirs.
#pragma unroll 1
    for (int owner = 0; owner < 4; owner++) {
        UNROLL for (int pair = 0; pair < COLS / 4; pair++) {
            const int at = pair / 2 * 4 + pair % 2, token = pair / 2 * 8 + owner * 2 + pair % 2;
            const float upper = __shfl_sync(ALL_LANES, weights[at], owner, 4),
                        lower = __shfl_sync(ALL_LANES, weights[at + 2], owner, 4);
            UNROLL for (int i = 0; i < sums.COUNT; i += 4) {
                const Floats<2> value = load<2>((T*)streamed.chunk(token, sums.col(i) / 4) + sums.col(i) % 4);
                UNROLL for (int j = 0; j < 4; j++) sums[i + j] += (j < 2 ? upper : lower) * value[j % 2];
            }
        }
    }
}

template <class... Fragments> DEVICE void await(Fragments&...) {}
