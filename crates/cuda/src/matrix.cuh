// The matrix units' instructions, and the copies that feed them.

// Copies the first `bytes` of WIDTH to shared memory, and fills the rest with zeros.
template <int WIDTH> DEVICE void copy_async(void* to, const void* from, int bytes) {
    if constexpr (WIDTH == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes));
}

// Four 8 × 8 matrices, whose rows the lanes point to.
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&words)[4], const void* row) {
#define LOAD(FORM) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)))
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// The reverse: a warp's 16 × 16 values, as `multiply` takes its left operand, to columns `16 * square..` of 16 rows
// of 128 bytes with 128-byte swizzle.
DEVICE void store_square(char* rows, int square, const u32* words) {
    const u32 lane = threadIdx.x % 32, to = lane % 16 * 128 + ((square * 2 + lane / 16) ^ lane % 8) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(rows) + to),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// The same for all 64 columns, from the warp's sums.
DEVICE void store_panel(char* rows, const float* sums) {
    UNROLL for (int square = 0; square < 4; square++) {
        const auto pair = [&](int i) { return narrow_pair<T>(sums[square * 8 + i], sums[square * 8 + i + 1]); };
        const u32 words[] = {pair(0), pair(2), pair(4), pair(6)};
        store_square(rows, square, words);
    }
}

// Lets the bulk copy engine and `wgmma` see what this thread has written to shared memory.
DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Tells the bulk copy engine how a tensor lies in memory.
struct alignas(64) TensorMap { u64 opaque[16]; };

// The stage of a ring that is next, and the parity of its phase.
template <int COUNT> struct Cursor {
    int stage = 0, parity = 0;
    DEVICE void advance() {
        if (++stage == COUNT) stage = 0, parity ^= 1;
    }
};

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

// Names a matrix in shared memory for `wgmma`. It has rows of 128 bytes with 128-byte swizzle, so groups of 8
// rows lie 1024 bytes apart. A transposed matrix that is wider than a row goes on every `panel_bytes`.
DEVICE u64 describe(const char* first, int offset, int panel_bytes = 1024) {
    constexpr u32 GROUPS = 1024 >> 4, SWIZZLE_128 = 1;
    u64 description;
    // Volatile, or the compiler would make every description before a loop and hold each in two registers.
    asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
                 : "=l"(description)
                 : "r"((shared_address(first) & 0x3ffff) >> 4), "r"((panel_bytes >> 4 << 16) + (offset >> 4)),
                   "n"(SWIZZLE_128 << 30 | GROUPS));
    return description;
}

// The first sums, as operands of an `asm` statement and as their names in its text.
#define SUMS_8(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3]), \
                   "+f"(sums[at + 4]), "+f"(sums[at + 5]), "+f"(sums[at + 6]), "+f"(sums[at + 7])
#define SUMS_32(at) SUMS_8(at), SUMS_8(at + 8), SUMS_8(at + 16), SUMS_8(at + 24)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)
#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_OF(TYPE, WIDTH, COUNT, ADDS, OPERANDS, ...) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " ADDS ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32." TYPE "." TYPE " {" NAMES_##COUNT "}, " \
                 OPERANDS "; }" \
                 : SUMS_##COUNT(0) : "r"(adds), __VA_ARGS__)
#define WGMMA(WIDTH, COUNT, ...) \
    if constexpr (N == COUNT && SAME<T, bf16>) WGMMA_OF("bf16", WIDTH, COUNT, __VA_ARGS__); \
    else if constexpr (N == COUNT) WGMMA_OF("f16", WIDTH, COUNT, __VA_ARGS__)

// Starts a warpgroup's sums[64 × 2N] = left[64 × 16] · right[16 × 2N], plus the sums so far if it `adds`. A matrix
// is transposed if its rows in shared memory run along the result's axis, and not along the one that is summed.
template <bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, int N>
DEVICE void multiply_async(float (&sums)[N], u64 left, u64 right, int adds) {
    static_assert(N == 32 || N == 64 || N == 128);
#define OPERANDS "l"(left), "l"(right), "n"(int(LEFT_TRANSPOSED)), "n"(int(RIGHT_TRANSPOSED))
    WGMMA(64, 32, "%32", "%33, %34, adds, 1, 1, %35, %36", OPERANDS);
    WGMMA(128, 64, "%64", "%65, %66, adds, 1, 1, %67, %68", OPERANDS);
    WGMMA(256, 128, "%128", "%129, %130, adds, 1, 1, %131, %132", OPERANDS);
#undef OPERANDS
}

// The same, with `left` in four registers of each thread.
template <bool RIGHT_TRANSPOSED, int N>
DEVICE void multiply_async(float (&sums)[N], const u32* left, u64 right, int adds) {
    static_assert(N == 32 || N == 64);
#define OPERANDS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int(RIGHT_TRANSPOSED))
    WGMMA(64, 32, "%32", "{%33, %34, %35, %36}, %37, adds, 1, 1, %38", OPERANDS);
    WGMMA(128, 64, "%64", "{%65, %66, %67, %68}, %69, adds, 1, 1, %70", OPERANDS);
#undef OPERANDS
}

// Keeps the compiler from moving a use of the registers across an asynchronous product.
template <int N> DEVICE void pin(float (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most the last PENDING groups of products are unfinished.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
