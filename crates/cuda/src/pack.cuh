// Wide loads and stores.

template <int N> struct Floats {
    float values[N];
    DEVICE float& operator[](int index) { return values[index]; }
    DEVICE float operator[](int index) const { return values[index]; }
};

// N elements as they lie in memory. Held as whole words, since the compiler gives each u16 a register.
// An address must be aligned to the pack's size, or to 16 bytes if that is less.
template <class T, int N> struct Pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    u32 words[WORDS];

    DEVICE void load(const T* from) {
        if constexpr (BYTES == 2) words[0] = *(const u16*)from;
        else if constexpr (BYTES == 4) words[0] = *(const u32*)from;
        else if constexpr (BYTES == 8) {
            const uint2 part = *(const uint2*)from;
            words[0] = part.x, words[1] = part.y;
        } else {
            UNROLL for (int i = 0; i < WORDS; i += 4) {
                const uint4 part = ((const uint4*)from)[i / 4];
                words[i] = part.x, words[i + 1] = part.y, words[i + 2] = part.z, words[i + 3] = part.w;
            }
        }
    }

    DEVICE void store(T* to) const {
        if constexpr (BYTES == 2) *(u16*)to = words[0];
        else if constexpr (BYTES == 4) *(u32*)to = words[0];
        else if constexpr (BYTES == 8) *(uint2*)to = make_uint2(words[0], words[1]);
        else {
            UNROLL for (int i = 0; i < WORDS; i += 4)
                ((uint4*)to)[i / 4] = make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
        }
    }

    DEVICE Floats<N> widened() const {
        Floats<N> out;
        UNROLL for (int i = 0; i < N; i++) {
            if constexpr (sizeof(T) == 4) out[i] = __uint_as_float(words[i]);
            else out[i] = i % 2 ? widen_pair<T>(words[i / 2]).y : widen_pair<T>(words[i / 2]).x;
        }
        return out;
    }

    static DEVICE Pack narrowed(const Floats<N>& values) {
        Pack out;
        UNROLL for (int i = 0; i < WORDS; i++) {
            if constexpr (sizeof(T) == 4) out.words[i] = __float_as_uint(values[i]);
            else out.words[i] = narrow_pair<T>(values[2 * i], values[N > 1 ? 2 * i + 1 : 0]);
        }
        return out;
    }

    // Stops the compiler from keeping the widened values, in twice the registers, for a later pass.
    DEVICE void keep_packed() {
        UNROLL for (int i = 0; i < WORDS; i++) asm volatile("" : "+r"(words[i]));
    }
};

template <int N, class T> DEVICE Floats<N> load(const T* from) {
    Pack<T, N> pack;
    pack.load(from);
    return pack.widened();
}

template <int N, class T> DEVICE void store(T* to, const Floats<N>& values) {
    Pack<T, N>::narrowed(values).store(to);
}

template <class T, int N> DEVICE Floats<N> rounded(const Floats<N>& values) {
    return Pack<T, N>::narrowed(values).widened();
}

template <int N> DEVICE Floats<N> splat(float value) {
    Floats<N> out;
    UNROLL for (int i = 0; i < N; i++) out[i] = value;
    return out;
}
