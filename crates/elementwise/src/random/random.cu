// SplitMix64 and the Box-Muller transform, with the same numbers as on the CPU.

KERNEL(THREADS) randn(T* out, i64 count, float std, u64 key) {
    const i64 draw = thread_index();
    const u64 bits = split_mix(key, draw);
    const float first = float((bits >> 40) + 1) / 16777216.f, second = float(bits & 0xffffff) / 16777216.f;
    const float radius = std * sqrtf(-2.f * logf(first));
    if (2 * draw < count) out[2 * draw] = narrow<T>(radius * cospif(2.f * second));
    if (2 * draw + 1 < count) out[2 * draw + 1] = narrow<T>(radius * sinpif(2.f * second));
}
