// The engine for 16-bit types on Hopper: four warps multiply 64 × 64 tiles straight from shared memory,
// asynchronously.

static_assert(COLS == 64 && WARPS % 4 == 0);
constexpr int LOCKSTEP_ROWS = 64;
using Weights = RoundedWeights;

// %32 says whether to add to the sums; the operands follow it.
#define WGMMA_OF(TYPE, OPERANDS, ...) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %32, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20," \
                 " %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " OPERANDS "; }" \
                 : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) : __VA_ARGS__)
#define WGMMA(...) \
    if constexpr (SAME<T, bf16>) WGMMA_OF("bf16", __VA_ARGS__); \
    else WGMMA_OF("f16", __VA_ARGS__)

DEVICE void score(Fragment<COLS>& sums, Tile<ROWS> resident, Tile<COLS> streamed) {
    const char* rows = resident.first + threadIdx.x / 128 * 64 * 128;
    begin_products();
    UNROLL for (int step = 0; step < SIZE / 16; step++) {
        const u64 left = describe(rows, step / 4 * resident.PANEL_BYTES + step % 4 * 32);
        const u64 right = describe(streamed.first, step / 4 * streamed.PANEL_BYTES + step % 4 * 32);
        WGMMA("%33, %34, adds, 1, 1, 0, 0", "r"(step), "l"(left), "l"(right));
    }
}

DEVICE void add_weighted(Fragment<SIZE>& all_sums, const Weights& weights, Tile<COLS> streamed) {
    pin(all_sums.values);
    begin_products();
    UNROLL for (int step = 0; step < COLS / 16; step++) {
        const u32* left = &weights.words[step * 4];
        UNROLL for (int panel = 0; panel < SIZE / 64; panel++) {
            float* sums = &all_sums[panel * 32];
            const u64 right = describe(streamed.first, panel * streamed.PANEL_BYTES + step * 16 * 128);
            // The last 1 transposes the right operand.
            WGMMA("{%33, %34, %35, %36}, %37, adds, 1, 1, 1", "r"(1), "r"(left[0]), "r"(left[1]), "r"(left[2]),
                  "r"(left[3]), "l"(right));
        }
    }
}

template <class... Fragments> DEVICE void await(Fragments&... fragments) {
    end_products();
    await_products<0>();
    (pin(fragments.values), ...);
}
