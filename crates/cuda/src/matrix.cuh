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
    constexpr u64 GROUPS = 1024 >> 4, SWIZZLE_128 = 1;
    return SWIZZLE_128 << 62 | GROUPS << 32 |
           u32(panel_bytes >> 4 << 16) + ((shared_address(first) & 0x3ffff) >> 4) + (offset >> 4);
}

// Eight of `sums`, as operands of an `asm` statement.
#define EIGHT(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3]), \
                  "+f"(sums[at + 4]), "+f"(sums[at + 5]), "+f"(sums[at + 6]), "+f"(sums[at + 7])

// Keeps the compiler from moving a use of the registers across an asynchronous product.
template <int N> DEVICE void pin(float (&sums)[N]) {
    UNROLL for (float& value : sums) asm volatile("" : "+f"(value)::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most the last PENDING groups of products are unfinished.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
