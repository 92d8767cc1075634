// Rounds to the nearest integer, ties to even. A thread stores 16 bytes at a time.

constexpr int BITS = 8 * sizeof(Out), PACK = 16 / sizeof(Out), SPAN = THREADS * PACK;

KERNEL(THREADS) round_to_integers(const T* input, Out* out, i64 count, FaultSite fault) {
    const auto convert = [&](float value, i64 position) {
        constexpr float END = 1ull << (BITS - 1);
        const float nearest = rintf(value);
        const bool fits = nearest >= -END && nearest < END;
        if (!fits) fault.raise(position, __float_as_uint(value), BITS);
        return fits ? Out(nearest) : Out(0);
    };
    const i64 first = i64(blockIdx.x) * PACKS * SPAN + threadIdx.x * PACK;
    Pack<T, PACK> packs[PACKS];
    UNROLL for (int i = 0; i < PACKS; i++)
        if (first + i * SPAN + PACK <= count) packs[i].load(input + first + i * SPAN);
    UNROLL for (int i = 0; i < PACKS; i++) {
        const i64 at = first + i * SPAN;
        if (at + PACK <= count) {
            struct alignas(16) Integers { Out values[PACK]; } integers;
            UNROLL for (int j = 0; j < PACK; j++) integers.values[j] = convert(packs[i].widened()[j], at + j);
            *(Integers*)(out + at) = integers;
        } else {
            for (i64 rest = at; rest < count; rest++) out[rest] = convert(widen(input[rest]), rest);
        }
    }
}
