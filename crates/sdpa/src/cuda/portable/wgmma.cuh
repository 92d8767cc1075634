// The engine for 16-bit types on Hopper: four warps multiply 64 × 64 tiles straight from shared memory,
// asynchronously.

static_assert(COLS == 64 && WARPS % 4 == 0);
constexpr int LOCKSTEP_ROWS = 64;
using Weights = Rounded<COLS>;

DEVICE void score(Fragment<COLS>& sums, Tile<ROWS> resident, Tile<COLS> streamed) {
    const char* rows = resident.first + threadIdx.x / 128 * 64 * 128;
    begin_products();
    UNROLL for (int step = 0; step < SIZE / 16; step++) {
        const u64 left = describe(rows, step / 4 * resident.PANEL_BYTES + step % 4 * 32);
        const u64 right = describe(streamed.first, step / 4 * streamed.PANEL_BYTES + step % 4 * 32);
        multiply_async<false, false>(sums.values, left, right, step);
    }
    end_products();
}

DEVICE void add_weighted(Fragment<SIZE>& sums, const Weights& weights, Tile<COLS> streamed) {
    // The columns of one product.
    constexpr int WIDTH = SIZE < 128 ? SIZE : 128;
    pin(sums.values);
    begin_products();
    UNROLL for (int step = 0; step < COLS / 16; step++) {
        UNROLL for (int col = 0; col < SIZE; col += WIDTH) {
            const u64 right = describe(streamed.first, col / 64 * streamed.PANEL_BYTES + step * 16 * 128, streamed.PANEL_BYTES);
            multiply_async<true>((float(&)[WIDTH / 2])sums[col / 2], &weights.words[step * 4], right, 1);
        }
    }
    end_products();
}

template <class... Fragments> DEVICE void await(Fragments&... fragments) {
    await_products<0>();
    (pin(fragments.values), ...);
}
