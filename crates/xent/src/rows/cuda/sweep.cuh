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

// Stops the compiler from turning a rare branch into selects, which every thread would run.
DEVICE void keep_branch() { asm volatile(""); }

// The largest of some packs' elements.
template <class E> DEVICE float largest(const Pack<E, PACK>* packs, int count) {
    constexpr int WORDS = Pack<E, PACK>::WORDS;
    u32 best = packs[0].words[0];
    UNROLL for (int i = 1; i < count * WORDS; i++) {
        const u32 word = packs[i / WORDS].words[i % WORDS];
        if constexpr (SAME<E, f32>) best = __float_as_uint(fmaxf(__uint_as_float(best), __uint_as_float(word)));
        else if constexpr (SAME<E, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
        else asm("max.f16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
    }
    if constexpr (SAME<E, f32>) return __uint_as_float(best);
    else return fmaxf(widen_pair<E>(best).x, widen_pair<E>(best).y);
}

// The packs that a thread holds at once.
struct Span {
    int first, packs_left;
    // Which of them has the target, if any, and where.
    int target_pack, target_lane;

    DEVICE bool has(int i) const { return i * THREADS < packs_left; }

    DEVICE void hide_target(int i, Floats<PACK>& values, float stand_in) const {
        if (i != target_pack) return;
        keep_branch();
        UNROLL for (int j = 0; j < PACK; j++) values[j] = j == target_lane ? stand_in : values[j];
    }
};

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

    DEVICE bool has_sweep(int sweep) const { return RESIDENT ? sweep == 0 : sweep < packs; }

    DEVICE Span span(int sweep, int target = -1) const {
        const int pack = sweep + blockIdx.x % CLUSTER * PACKS * THREADS + threadIdx.x, first = head + pack * PACK;
        const u32 distance = target - first, lane = distance % STRIDE;
        return {first, packs - pack, lane < PACK && distance < PACKS * STRIDE ? int(distance / STRIDE) : -1, int(lane)};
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
        UNROLL for (int i = 0; i < PACKS; i++) UNROLL for (int piece = 0; piece < BYTES / PIECE; piece++) {
            const u32 to = __cvta_generic_to_shared(slot(i, piece));
            const char* from = (const char*)(row + span.first + i * STRIDE) + piece * PIECE;
            if (!span.has(i)) continue;
            if constexpr (PIECE == 16)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
            else asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
        }
    }

    // Fills the slots past the row's end, so that reading needs no test.
    static DEVICE void pad(const Span& span, float value) {
        UNROLL for (int i = 0; i < PACKS; i++) UNROLL for (int piece = 0; piece < BYTES / PIECE; piece++)
            if (!span.has(i)) store(slot(i, piece), splat<PIECE / sizeof(E)>(value));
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

    DEVICE Classes<1> single(int at, int classes) const {
        if (at >= classes || at == target) return {splat<1>(hidden()), splat<1>(0.f)};
        const Floats<1> label = SOFT ? load<1>(soft_labels + at) : Floats<1>(),
                        weight = WEIGHTED ? load<1>(weights + at) : Floats<1>();
        return {splat<1>(formula.capped(widen(logits[at]))), shares(label, weight)};
    }
};

// A span as it lies in memory.
struct Given {
    Pack<T, PACK> logits[PACKS];
    Pack<Soft, PACK> labels[PACKS];

    DEVICE void load(const Row& row, const Span& span) {
        UNROLL for (int i = 0; i < PACKS; i++) {
            logits[i] = Pack<T, PACK>::narrowed(splat<PACK>(-infinity()));
            if (SOFT) labels[i] = {};
            if (!span.has(i)) continue;
            load_pack(logits[i], row.logits + span.first + i * STRIDE);
            if (SOFT) load_pack(labels[i], row.soft_labels + span.first + i * STRIDE);
        }
    }

    DEVICE void read_slots() {
        UNROLL for (int i = 0; i < PACKS; i++) {
            logits[i] = LogitSlots::read(i);
            if (SOFT) labels[i] = LabelSlots::read(i);
        }
    }
};

// Logits stay packed, unless they are capped: a second tanh would cost more than the registers.
struct Sweep {
    Span span;
    Pack<Held, PACK> logits[PACKS];
    Pack<Soft, PACK> labels[PACKS];

    // `given` is already filled if rows are staged.
    DEVICE void load(const Row& row, const Cut& cut, int sweep, Given& given) {
        span = cut.span(sweep, row.target);
        if (!STAGES_ROWS) given.load(row, span);
        UNROLL for (int i = 0; i < PACKS; i++) {
            if (SOFT) labels[i] = given.labels[i];
            if (CAPPED) {
                const Floats<PACK> raw = given.logits[i].widened();
                Floats<PACK> values;
                bool is_usual = span.has(i) && (SOFT || i != span.target_pack);
                UNROLL for (int j = 0; j < PACK; j++)
                    values[j] = row.formula.capped_if_near(raw[j]), is_usual &= row.formula.is_near(raw[j]);
                if (!is_usual) {
                    keep_branch();
                    UNROLL for (int j = 0; j < PACK; j++)
                        values[j] = !span.has(i)                  ? hidden()
                                    : row.formula.is_near(raw[j]) ? values[j]
                                                                  : row.formula.capped_if_far(raw[j]);
                    if (!SOFT) span.hide_target(i, values, hidden());
                }
                logits[i] = Pack<Held, PACK>::narrowed(values);
            } else if (!SOFT && i == span.target_pack) {
                Floats<PACK> values = given.logits[i].widened();
                span.hide_target(i, values, hidden());
                logits[i] = Pack<Held, PACK>::narrowed(values);
            } else {
                UNROLL for (int word = 0; word < 4; word++) logits[i].words[word] = given.logits[i].words[word];
            }
        }
    }

    DEVICE Classes<PACK> get(const Row& row, int i) const {
        Classes<PACK> classes = {logits[i].widened(), splat<PACK>(0.f)};
        // Padding gives a share of 0 by itself where it is a weight, or an unsmoothed label.
        if (!SHARES || !(WEIGHTED ? STAGES_WEIGHTS : !SMOOTHED) && !span.has(i)) return classes;
        const Floats<PACK> weights = STAGES_WEIGHTS ? WeightSlots::read(i).widened()
                                     : WEIGHTED     ? ::load<PACK>(row.weights + span.first + i * STRIDE)
                                                    : Floats<PACK>();
        classes.shares = row.shares(SOFT ? labels[i].widened() : Floats<PACK>(), weights);
        if (!SOFT) span.hide_target(i, classes.shares, 0.f);
        return classes;
    }

    DEVICE void keep_packed(int i) {
        logits[i].keep_packed();
        if (SOFT) labels[i].keep_packed();
    }
};
