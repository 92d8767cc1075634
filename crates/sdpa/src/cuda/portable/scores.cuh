// From a warp's scores to the exponents of their softmax: the scale, the cap and the mask. And dropout.

constexpr bool BIASED = MASKED && !SAME<Mask, bool>;

struct Options {
    const Mask* mask;
    i64 mask_strides[4];
    // scale / softcap, and softcap in base 2.
    Number cap_scale, cap_exponent, boost;
    struct alignas(8) Word { u32 bits; } key[2], threshold;
};

// As in `dropout.rs`.
DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352du;
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bits ^ bits >> 16;
}

// Where a warp's scores lie. Its rows are keys if it is TRANSPOSED.
template <bool TRANSPOSED> struct Patch {
    const Problem& problem;
    const Options& options;
    int batch, head, query, key;
    Band band;

    DEVICE int query_of(int i) const { return query + (TRANSPOSED ? Fragment<COLS>::col(i) : row(i)); }
    DEVICE int key_of(int i) const { return key + (TRANSPOSED ? row(i) : Fragment<COLS>::col(i)); }
    static DEVICE int row(int i) { return Fragment<COLS>::row(Fragment<COLS>::half(i)); }

    // Also multiplies `grads`, if there are any, by the cap's derivative.
    DEVICE void to_exponents(Fragment<COLS>& scores, Fragment<COLS>* grads = nullptr) const {
        UNROLL for (int i = 0; i < scores.COUNT; i++) {
            if constexpr (CAPPED) {
                const float tanh = tanhf(scores[i] * options.cap_scale);
                scores[i] = __fmul_rn(tanh, options.cap_exponent);
                if (grads) (*grads)[i] *= 1.f - tanh * tanh;
            } else {
                scores[i] = __fmul_rn(scores[i], problem.exponent_scale);
            }
            if constexpr (MASKED) {
                const i64* strides = options.mask_strides;
                const Mask entry = options.mask[batch * strides[0] + head * strides[1] +
                                                min(query_of(i), problem.queries - 1) * strides[2] +
                                                min(key_of(i), problem.keys - 1) * strides[3]];
                const float bias = BIASED ? widen(entry) : widen(entry) ? 0.f : -infinity();
                // A finite bias must stay finite in base 2: a row of them is not a hidden row.
                const float biased = fmaf(bias, LOG2_E, scores[i]);
                scores[i] = bias == -infinity() ? bias : biased < LOWEST ? LOWEST : biased;
            }
        }
        band.hide(scores);
    }

    // A bit for each of the thread's scores that dropout keeps.
    DEVICE u32 draw() const {
        if constexpr (!DROPS) return ~0u;
        const u32 head_bits = mix(options.key[0].bits + u32(batch) * problem.heads + head);
        u32 kept = 0;
        UNROLL for (int i = 0; i < Fragment<COLS>::COUNT; i++) {
            const u32 bits = mix((mix(head_bits + query_of(i)) + key_of(i) * 0x9e3779b9u) ^ options.key[1].bits);
            kept |= u32(bits >= options.threshold.bits) << i;
        }
        return kept;
    }
};

DEVICE void drop(Fragment<COLS>& values, u32 kept, float boost = 1.f) {
    if constexpr (DROPS) UNROLL for (int i = 0; i < values.COUNT; i++) values[i] = kept >> i & 1 ? values[i] * boost : 0.f;
}
