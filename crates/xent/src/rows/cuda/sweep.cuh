// A thread's part of a row, on its way into registers.

constexpr int PACK = 16 / sizeof(T), TEAM = THREADS * CLUSTER;

// Classes from one of a thread's packs to its next. A block reads one unbroken stretch.
constexpr int STRIDE = THREADS * PACK;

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

// Calls `visit` with `which` as a constant: an index that is known only at run time would move the packs out of
// their registers.
template <int FIRST = 0, int COUNT = PACKS, class Visit> DEVICE void with_pack(int which, Visit visit) {
    if constexpr (COUNT == 1) {
        visit(FIRST);
        // Or the compiler merges the branches again.
        asm volatile("" ::"n"(FIRST));
    } else if (which < FIRST + COUNT / 2) with_pack<FIRST, COUNT / 2>(which, visit);
    else with_pack<FIRST + COUNT / 2, COUNT - COUNT / 2>(which, visit);
}

// The largest of the elements that it is shown, or of their magnitudes. 16-bit ones are compared two at a time.
template <class E, bool MAGNITUDES = false> struct Largest {
    u32 best = Pack<E, PACK>::narrowed(splat<PACK>(-infinity())).words[0];

    DEVICE Largest& add(const Pack<E, PACK>& pack) {
        UNROLL for (u32 word : pack.words) {
            if constexpr (SAME<E, f32>) {
                const float value = __uint_as_float(word);
                best = __float_as_uint(fmaxf(__uint_as_float(best), MAGNITUDES ? fabsf(value) : value));
            } else if constexpr (SAME<E, bf16>) {
                if (MAGNITUDES) asm("abs.bf16x2 %0, %0;" : "+r"(word));
                asm("max.bf16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
            } else {
                if (MAGNITUDES) asm("abs.f16x2 %0, %0;" : "+r"(word));
                asm("max.f16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
            }
        }
        return *this;
    }

    DEVICE float get() const {
        if constexpr (SAME<E, f32>) return __uint_as_float(best);
        else return fmaxf(widen_pair<E>(best).x, widen_pair<E>(best).y);
    }
};

// The packs that a thread holds at once. Every thread has the first SURE_PACKS, so those run with no branch.
struct Span {
    int first, packs_left;
    // Which of them has the target, or else -1, and where.
    int target_pack, target_lane;

    DEVICE bool has(int i) const { return i < SURE_PACKS || i * THREADS < packs_left; }

    DEVICE void hide_target(Floats<PACK>& values, float stand_in) const {
        UNROLL for (int j = 0; j < PACK; j++) values[j] = j == target_lane ? stand_in : values[j];
    }
};

#define EACH_PACK(i, span) UNROLL for (int i = 0; i < PACKS; i++) if ((span).has(i))

// A row's whole packs, and the fewer than 2 × PACK elements at its ends, of which a thread takes at most one.
struct Cut {
    int member, head, packs, edge, stretch;

    // Each row starts `skew` elements further past a whole pack than the last. A block takes `stretch` packs.
    DEVICE Cut(i64 row, int classes, int skew, int stretch) : stretch(stretch) {
        member = blockIdx.x % CLUSTER * THREADS + threadIdx.x;
        head = min(int(-(row * skew) & (PACK - 1)), classes);
        packs = (classes - head) / PACK;
        edge = member < head ? member : member + packs * PACK;
    }

    DEVICE bool has_sweep(int sweep) const { return RESIDENT ? sweep == 0 : sweep < packs; }

    DEVICE Span span(int sweep, int target = -1) const {
        const int start = sweep + blockIdx.x % CLUSTER * stretch, pack = start + threadIdx.x;
        const int first = head + pack * PACK, packs_left = min(packs, start + stretch) - pack;
        const u32 distance = target - first, lane = distance % STRIDE;
        const bool has_target = lane < PACK && distance < max(packs_left, 0) * PACK;
        return {first, packs_left, has_target ? int(distance / STRIDE) : -1, int(lane)};
    }
};

// Shared memory with a slot for each of a thread's packs, which no other thread touches. It starts at OFFSET.
template <class E, int OFFSET> struct Slots {
    static constexpr int BYTES = PACK * sizeof(E), PIECE = BYTES < 16 ? BYTES : 16,
                         END = OFFSET + PACKS * THREADS * BYTES;
    using Piece = Pack<E, PIECE / sizeof(E)>;

    static DEVICE E* slot(int i, int piece) {
        extern __shared__ uint4 slots[];
        return (E*)((char*)slots + OFFSET + ((i * BYTES / PIECE + piece) * THREADS + threadIdx.x) * PIECE);
    }

    // Starts copying; the slots can be read after `await_slots`.
    static DEVICE void fetch(const E* row, const Span& span) {
        EACH_PACK(i, span) UNROLL for (int piece = 0; piece < BYTES / PIECE; piece++) {
            const u32 to = shared_address(slot(i, piece));
            const char* from = (const char*)(row + span.first + i * STRIDE) + piece * PIECE;
            if constexpr (PIECE == 16)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
            else asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
        }
    }

    // Overwrites the target's element, if this thread has it.
    static DEVICE void set_target(const Span& span, E value) {
        constexpr int LEN = PIECE / sizeof(E);
        if (span.target_pack >= 0) slot(span.target_pack, span.target_lane / LEN)[span.target_lane % LEN] = value;
        // The slots are read as another type.
        asm volatile("" ::: "memory");
    }

    static DEVICE Pack<E, PACK> read(int i) {
        Pack<E, PACK> whole;
        UNROLL for (int piece = 0; piece < BYTES / PIECE; piece++) {
            Piece part;
            part.load(slot(i, piece));
            UNROLL for (int word = 0; word < Piece::WORDS; word++)
                whole.words[piece * Piece::WORDS + word] = part.words[word];
        }
        return whole;
    }
};

DEVICE void await_slots() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Into the second-level cache, where shared memory has no room. One thread asks for each line.
DEVICE void prefetch(const T* row, const Span& span) {
    if (threadIdx.x % 8 != 0) return;
    EACH_PACK(i, span) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + span.first + i * STRIDE));
}

using WeightSlots = Slots<float, 0>;
using LogitSlots = Slots<T, STAGES_WEIGHTS ? WeightSlots::END : 0>;
using LabelSlots = Slots<Soft, LogitSlots::END>;

// The logit of the target and of classes that do not exist, whose shares are 0. Capped logits are finite, and
// then a finite stand-in spares the sums their guard against 0 × ∞.
DEVICE float hidden() { return CAPPED ? LOWEST : -infinity(); }

// N neighbouring classes.
template <int N> struct Classes {
    Floats<N> logits, shares;
};

// One class as it lies in memory. Nothing waits for its loads until it is widened.
struct Single {
    bool is_present;
    Pack<T, 1> logit;
    Pack<Soft, 1> label;
    Pack<float, 1> weight;
};

struct Row {
    const Formula& formula;
    const T* logits;
    const Soft* soft_labels;
    const float* weights;
    // Among this rank's classes, or else -1.
    int target;

    template <int N> DEVICE Floats<N> shares(const Floats<N>& labels, const Floats<N>& weights) const {
        Floats<N> shares = splat<N>(1.f);
        if (SOFT) UNROLL for (int j = 0; j < N; j++)
            shares[j] = SMOOTHED ? fmaf(labels[j], formula.given, formula.even) : labels[j];
        if (WEIGHTED) UNROLL for (int j = 0; j < N; j++) shares[j] *= weights[j];
        return shares;
    }

    DEVICE Single single(int at, bool is_present) const {
        Single given = {is_present};
        if (!is_present) return given;
        given.logit.load(logits + at);
        if (SOFT) given.label.load(soft_labels + at);
        if (WEIGHTED) given.weight.load(weights + at);
        return given;
    }

    DEVICE Classes<1> widened(Single given) const {
        if (!given.is_present) return {splat<1>(hidden()), splat<1>(0.f)};
        given.logit.keep_packed();
        if (SOFT) given.label.keep_packed();
        const float logit = formula.capped(given.logit.widened()[0]);
        return {splat<1>(logit), shares(given.label.widened(), given.weight.widened())};
    }
};

// A span as it lies in memory.
struct Given {
    Pack<T, PACK> logits[PACKS] = {};
    Pack<Soft, PACK> labels[PACKS] = {};

    DEVICE void load(const Row& row, const Span& span) {
        EACH_PACK(i, span) {
            load_pack(logits[i], row.logits + span.first + i * STRIDE);
            if (SOFT) load_pack(labels[i], row.soft_labels + span.first + i * STRIDE);
        }
    }

    DEVICE void read_slots(const Span& span) {
        EACH_PACK(i, span) {
            logits[i] = LogitSlots::read(i);
            if (SOFT) labels[i] = LabelSlots::read(i);
        }
    }
};

// Logits stay packed, unless they are capped: a second tanh would cost more than the registers.
struct Sweep {
    Span span;
    Pack<Held, PACK> logits[PACKS] = {};
    Pack<Soft, PACK> labels[PACKS];

    // `given` is already filled if rows are staged. The whole warp must call it.
    DEVICE void load(const Row& row, const Cut& cut, int sweep, Given& given) {
        span = cut.span(sweep, row.target);
        if (!STAGES_ROWS) given.load(row, span);
        UNROLL for (int i = 0; i < PACKS; i++) {
            if (SOFT) labels[i] = given.labels[i];
            if (CAPPED) continue;
            UNROLL for (int word = 0; word < 4; word++) logits[i].words[word] = given.logits[i].words[word];
        }
        if (CAPPED) cap(row.formula, given);
        if (!SOFT && span.target_pack >= 0) with_pack(span.target_pack, [&](int i) {
            Floats<PACK> values = logits[i].widened();
            span.hide_target(values, hidden());
            logits[i] = Pack<Held, PACK>::narrowed(values);
        });
    }

    DEVICE void cap(const Formula& formula, Given& given) {
        const auto apply = [&](auto function) {
            EACH_PACK(i, span) {
                given.logits[i].keep_packed();
                Floats<PACK> values = given.logits[i].widened();
                UNROLL for (float& value : values.values) value = function(value);
                logits[i] = Pack<Held, PACK>::narrowed(values);
            }
        };
        Largest<T, true> farthest;
        UNROLL for (int i = 0; i < PACKS; i++) farthest.add(given.logits[i]);
        if (__all_sync(ALL_LANES, formula.is_near(farthest.get())))
            apply([&](float logit) { return formula.capped_if_near(logit); });
        else apply([&](float logit) { return formula.capped(logit); });
    }

    // The target's share is left as it is.
    DEVICE Classes<PACK> get(const Row& row, int i) const {
        const Floats<PACK> weights = STAGES_WEIGHTS ? WeightSlots::read(i).widened()
                                     : WEIGHTED     ? ::load<PACK>(row.weights + span.first + i * STRIDE)
                                                    : Floats<PACK>();
        return {logits[i].widened(), row.shares(SOFT ? labels[i].widened() : Floats<PACK>(), weights)};
    }

    DEVICE void keep_packed(int i) {
        logits[i].keep_packed();
        if (SOFT) labels[i].keep_packed();
    }
};
