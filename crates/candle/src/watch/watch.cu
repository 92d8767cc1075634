// A thread a sample, which it stores or compares with the stored one.

struct Offsets { i64 of[PLACES]; };

KERNEL(PLACES) watch(const unsigned char* first, i64 size, i64 len, Offsets offsets, u64* stored, int compares,
                     FaultSite fault) {
    const unsigned char* element = first + offsets.of[threadIdx.x];
    u64 bits = 0;
    for (int at = 0; at < size; ++at) bits = bits << 8 | element[at];
    if (!compares) stored[threadIdx.x] = bits;
    else if (stored[threadIdx.x] != bits) fault.raise(0, 0, len);
}
