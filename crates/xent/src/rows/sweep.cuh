// A thread's part of a row, held in registers.

constexpr int PACK = 16 / sizeof(T), TEAM = THREADS * CLUSTER;

template <class E> DEVICE void load_pack(Pack<E, PACK>& pack, const E* from) {
    if constexpr (ALIGNED) return pack.load(from);
    Floats<PACK> values;
    UNROLL for (int i = 0; i < PACK; i++) values[i] = widen(from[i]);
    pack = Pack<E, PACK>::narrowed(values);
}

template <class E, int N> DEVICE void store_pack(E* to, const Floats<N>& values) {
    if constexpr (ALIGNED) return store(to, values);
    UNROLL for (int i = 0; i < N; i++) to[i] = narrow<E>(values[i]);
}

// A row's whole packs, and the fewer than 2 × PACK elements at its ends, of which a thread takes at most one.
struct Cut {
    int member, head, packs, edge;

    // Each row starts `skew` elements further past a whole pack than the last.
    DEVICE Cut(i64 row, int classes, int skew) {
        member = blockIdx.x % CLUSTER * THREADS + threadIdx.x;
        head = min(int(-(row * skew) & (PACK - 1)), classes);
        packs = (classes - head) / PACK;
        edge = member < head ? member : member + packs * PACK;
    }

    // A block reads one unbroken stretch.
    DEVICE int pack(int sweep, int i) const { return sweep + (blockIdx.x % CLUSTER * PACKS + i) * THREADS + threadIdx.x; }
    DEVICE int first_class(int pack) const { return head + pack * PACK; }
    DEVICE bool has_sweep(int sweep) const { return RESIDENT ? sweep == 0 : sweep < packs; }
};

// N neighbouring classes. The target and classes that do not exist have a logit of -∞ and a share of 0.
template <int N> struct Classes {
    Floats<N> logits, shares;
};

struct Row {
    const Formula& formula;
    const T* logits;
    const Soft* soft_labels;
    const float* weights;
    // Among this rank's classes, or else out of their range.
    int target;

    template <int N> DEVICE void hide_target(Floats<N>& values, int first, float hidden) const {
        const u32 lane = target - first;
        if (lane < N) UNROLL for (int j = 0; j < N; j++) values[j] = j == lane ? hidden : values[j];
    }

    template <int N> DEVICE Floats<N> shares(int first, const Floats<N>& labels) const {
        Floats<N> shares = splat<N>(formula.even);
        if (SOFT) UNROLL for (int j = 0; j < N; j++) shares[j] = fmaf(labels[j], formula.given, shares[j]);
        if (WEIGHTED) {
            const Floats<N> factors = load<N>(weights + first);
            UNROLL for (int j = 0; j < N; j++) shares[j] *= factors[j];
        }
        if (!SOFT) hide_target(shares, first, 0.f);
        return shares;
    }

    DEVICE Classes<1> single(int at, int classes) const {
        if (at >= classes || at == target) return {splat<1>(-infinity()), splat<1>(0.f)};
        return {splat<1>(formula.capped(widen(logits[at]))), shares(at, SOFT ? load<1>(soft_labels + at) : splat<1>(0.f))};
    }
};

// Logits stay packed, unless they are capped: a second tanh would cost more than the registers.
struct Sweep {
    Pack<Held, PACK> logits[PACKS];
    Pack<Soft, PACK> labels[PACKS];

    DEVICE void load(const Row& row, const Cut& cut, int sweep) {
        Pack<T, PACK> given[PACKS];
        UNROLL for (int i = 0; i < PACKS; i++) {
            given[i] = Pack<T, PACK>::narrowed(splat<PACK>(-infinity()));
            if (SOFT) labels[i] = {};
            if (cut.pack(sweep, i) >= cut.packs) continue;
            load_pack(given[i], row.logits + cut.first_class(cut.pack(sweep, i)));
            if (SOFT) load_pack(labels[i], row.soft_labels + cut.first_class(cut.pack(sweep, i)));
        }
        UNROLL for (int i = 0; i < PACKS; i++) {
            const int first = cut.first_class(cut.pack(sweep, i));
            if (CAPPED || u32(row.target - first) < PACK) {
                Floats<PACK> values = given[i].widened();
                if (CAPPED && cut.pack(sweep, i) < cut.packs) UNROLL for (float& value : values.values) value = row.formula.capped(value);
                row.hide_target(values, first, -infinity());
                logits[i] = Pack<Held, PACK>::narrowed(values);
            } else {
                UNROLL for (int word = 0; word < 4; word++) logits[i].words[word] = given[i].words[word];
            }
        }
    }

    DEVICE Classes<PACK> get(const Row& row, const Cut& cut, int sweep, int i) const {
        Classes<PACK> classes = {logits[i].widened(), splat<PACK>(0.f)};
        if (SHARES && cut.pack(sweep, i) < cut.packs)
            classes.shares = row.shares(cut.first_class(cut.pack(sweep, i)), SOFT ? labels[i].widened() : splat<PACK>(0.f));
        return classes;
    }

    DEVICE void keep_packed(int i) {
        logits[i].keep_packed();
        if (SOFT) labels[i].keep_packed();
    }

    DEVICE float largest() const {
        constexpr int WORDS = Pack<Held, PACK>::WORDS;
        u32 best = logits[0].words[0];
        UNROLL for (int i = 1; i < PACKS * WORDS; i++) {
            const u32 word = logits[i / WORDS].words[i % WORDS];
            if constexpr (SAME<Held, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
            else if constexpr (SAME<Held, f16>) asm("max.f16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
            else best = __float_as_uint(fmaxf(__uint_as_float(best), __uint_as_float(word)));
        }
        if constexpr (SAME<Held, f32>) return __uint_as_float(best);
        else return fmaxf(widen_pair<Held>(best).x, widen_pair<Held>(best).y);
    }
};
