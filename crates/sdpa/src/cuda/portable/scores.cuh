// From a warp's scores to the exponents of their softmax: the scale, the cap and the mask. And dropout.

constexpr bool BIASED = MASKED && !SAME<Mask, bool>;

struct Options {
    const Mask* mask;
    i64 mask_strides[4];
    // scale / softcap, and softcap in base 2.
    Number cap_scale, cap_exponent, boost;
    u64 seed, threshold;
    // Null if there is none.
    const u64* seed_offset;
};

// As in `dropout.rs`.
DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352du;
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bits ^ bits >> 16;
}

// Entries of the mask in 16 bytes.
constexpr int RUN = 16 / sizeof(Mask);

// Its place in shared memory, which kernels.cu lays out.
DEVICE char* mask_memory();

// Where a warp's scores lie. Its rows are keys if it is TRANSPOSED.
template <bool TRANSPOSED> struct Patch {
    const Problem& problem;
    const Options& options;
    int batch, head, query, key;
    Band band;

    DEVICE int query_of(int i) const { return query + (TRANSPOSED ? Fragment<COLS>::col(i) : row(i)); }
    DEVICE int key_of(int i) const { return key + (TRANSPOSED ? row(i) : Fragment<COLS>::col(i)); }
    static DEVICE int row(int i) { return Fragment<COLS>::row(Fragment<COLS>::half(i)); }

    // The warp's part of the mask, query by query. The padding keeps a fragment's queries in different banks.
    struct alignas(16) Entries {
        static constexpr int QUERIES = TRANSPOSED ? COLS : 16, KEYS = TRANSPOSED ? 16 : COLS;
        Mask rows[QUERIES][KEYS + (TRANSPOSED ? 0 : RUN)];
    };

    static DEVICE Entries& entries() { return ((Entries*)mask_memory())[threadIdx.x / 32]; }

    // Goes through shared memory, since reading entries in a fragment's order touches several lines for each.
    DEVICE void fetch_mask() const {
        if constexpr (!MASKED) return;
        constexpr int QUERIES = Entries::QUERIES, KEYS = Entries::KEYS, ACROSS = KEYS / RUN, DOWN = 32 / ACROSS;
        const i64* strides = options.mask_strides;
        const Mask* first = options.mask + batch * strides[0] + head * strides[1];
        const auto row = [&](int at) { return first + min(query + at, problem.queries - 1) * strides[2]; };
        const int top = lane() / ACROSS, left = lane() % ACROSS * RUN;
        const bool is_aligned = (u64(first + key) | strides[2] * sizeof(Mask)) % 16 == 0;
        __syncwarp();
        if (is_aligned && strides[3] == 1 && key + KEYS <= problem.keys) {
            uint4 runs[(QUERIES + DOWN - 1) / DOWN];
            UNROLL for (int at = 0; at < QUERIES; at += DOWN)
                runs[at / DOWN] = __ldg((const uint4*)(row(top + at) + key + left));
            UNROLL for (int at = 0; at < QUERIES; at += DOWN)
                if (DOWN <= QUERIES || top < QUERIES) *(uint4*)&entries().rows[top + at][left] = runs[at / DOWN];
        } else {
            _Pragma("unroll 8") for (int i = 0; i < QUERIES * KEYS; i += 32) {
                const int at = (i + lane()) / KEYS, col = (i + lane()) % KEYS;
                entries().rows[at][col] = row(at)[min(key + col, problem.keys - 1) * strides[3]];
            }
        }
        __syncwarp();
    }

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
                const Mask entry = entries().rows[query_of(i) - query][key_of(i) - key];
                if constexpr (BIASED) {
                    // A finite bias must stay finite in base 2: a row of them is not a hidden row.
                    const float bias = widen(entry), biased = fmaf(bias, LOG2_E, scores[i]);
                    scores[i] = bias == -infinity() ? bias : biased < LOWEST ? LOWEST : biased;
                } else if (!widen(entry)) {
                    scores[i] = -infinity();
                }
            }
        }
        band.hide(scores);
    }

    // A bit for each of the thread's scores that dropout keeps.
    DEVICE u32 draw() const {
        if constexpr (!DROPS) return ~0u;
        const u64 secret = split_mix(0, options.seed + (options.seed_offset ? *options.seed_offset : 0));
        const u32 head_bits = mix(u32(secret) + u32(batch) * problem.heads + head);
        u32 kept = 0;
        UNROLL for (int i = 0; i < Fragment<COLS>::COUNT; i++) {
            const u32 bits = mix((mix(head_bits + query_of(i)) + key_of(i) * 0x9e3779b9u) ^ u32(secret >> 32));
            kept |= u32(bits >= u32(options.threshold)) << i;
        }
        return kept;
    }
};

DEVICE void drop(Fragment<COLS>& values, u32 kept, float boost = 1.f) {
    if constexpr (DROPS) UNROLL for (int i = 0; i < values.COUNT; i++) values[i] = kept >> i & 1 ? values[i] * boost : 0.f;
}
