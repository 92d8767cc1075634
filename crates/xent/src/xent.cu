// Loss and gradient of one row per cluster. The row stays in registers between the two, so it is read once
// and the gradient may overwrite it. Probabilities are never stored.

constexpr int PACK = 16 / sizeof(T), TEAM = THREADS * CLUSTER;
using Logits = Pack<T, PACK>;

// (largest, sum of exp(logit - largest)). Written without a fused multiply-add, so that it commutes.
struct MergeSoftmax {
    DEVICE float2 operator()(float2 a, float2 b) const {
        const float scale = exp_fast(-fabsf(a.x - b.x));
        return make_float2(fmaxf(a.x, b.x), __fadd_rn(a.x < b.x ? b.y : a.y, __fmul_rn(a.x < b.x ? a.y : b.y, scale)));
    }
};

DEVICE void load_pack(Logits& pack, const T* from) {
    if constexpr (ALIGNED) return pack.load(from);
    Floats<PACK> values;
    UNROLL for (int i = 0; i < PACK; i++) values[i] = widen(from[i]);
    pack = Logits::narrowed(values);
}

DEVICE void store_pack(T* to, const Floats<PACK>& values) {
    if constexpr (ALIGNED) return store(to, values);
    UNROLL for (int i = 0; i < PACK; i++) to[i] = narrow<T>(values[i]);
}

// A row's whole packs, and the fewer than 2 × PACK elements at its ends, of which a thread takes at most one.
struct Cut {
    int member, head, packs, edge;

    DEVICE Cut(i64 row, int classes) {
        member = blockIdx.x % CLUSTER * THREADS + threadIdx.x;
        head = min(int(-(row * classes) & (PACK - 1)), classes);
        packs = (classes - head) / PACK;
        edge = member < head ? member : member + packs * PACK;
    }

    // A block reads one unbroken stretch.
    DEVICE int pack(int sweep, int i) const { return sweep + (blockIdx.x % CLUSTER * PACKS + i) * THREADS + threadIdx.x; }
    DEVICE int first_class(int pack) const { return head + pack * PACK; }
    DEVICE bool has_sweep(int sweep) const { return RESIDENT ? sweep == 0 : sweep < packs; }
};

// Missing packs and the target read as -∞. Leaving the target out of the sum keeps the small loss and
// gradient of a confident row.
DEVICE void load_sweep(Logits (&held)[PACKS], const T* logits, const Cut& cut, int sweep, int target) {
    UNROLL for (int i = 0; i < PACKS; i++) {
        held[i] = Logits::narrowed(splat<PACK>(-infinity()));
        if (cut.pack(sweep, i) < cut.packs) load_pack(held[i], logits + cut.first_class(cut.pack(sweep, i)));
    }
    UNROLL for (int i = 0; i < PACKS; i++) {
        const u32 lane = target - cut.first_class(cut.pack(sweep, i));
        if (lane < PACK) {
            Floats<PACK> values = held[i].widened();
            UNROLL for (int j = 0; j < PACK; j++) values[j] = j == lane ? -infinity() : values[j];
            held[i] = Logits::narrowed(values);
        }
    }
}

DEVICE float largest(const Logits (&held)[PACKS]) {
    u32 best = held[0].words[0];
    UNROLL for (int i = 1; i < PACKS * 4; i++) {
        const u32 word = held[i / 4].words[i % 4];
        if constexpr (SAME<T, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
        else if constexpr (SAME<T, f16>) asm("max.f16x2 %0, %0, %1;" : "+r"(best) : "r"(word));
        else best = __float_as_uint(fmaxf(__uint_as_float(best), __uint_as_float(word)));
    }
    if constexpr (SAME<T, f32>) return __uint_as_float(best);
    else return fmaxf(widen_pair<T>(best).x, widen_pair<T>(best).y);
}

DEVICE void fill_row(T* gradient, const Cut& cut, int classes, float value) {
    for (int pack = cut.member; pack < cut.packs; pack += TEAM) store_pack(gradient + cut.first_class(pack), splat<PACK>(value));
    if (cut.edge < classes) gradient[cut.edge] = narrow<T>(value);
}

#if __CUDA_ARCH__ >= 900
#define IN_CLUSTERS __cluster_dims__(CLUSTER)
#else
#define IN_CLUSTERS
#endif

KERNEL(THREADS, MIN_BLOCKS) IN_CLUSTERS
cross_entropy(Rows<const T> all_logits, const Index* targets, int classes, i64 ignore_index, Scalar divisor,
              float* losses, Rows<T> gradients, Rows<const float> upstreams, FaultSite fault) {
    const i64 row = blockIdx.x / CLUSTER, given = targets[row];
    const Cut cut(row, classes);
    if (given == ignore_index || given < 0 || given >= classes) {
        const float value = given == ignore_index ? 0.f : not_a_number();
        if (cut.member == 0 && given != ignore_index) fault.raise(row, given, classes);
        if (cut.member == 0 && losses) losses[row] = value;
        if (gradients.first) fill_row(gradients[row], cut, classes, value);
        return;
    }
    announce_start<CLUSTER>();
    const T* logits = all_logits[row];
    const int target = given;
    const float target_logit = widen(logits[target]), scale = 1.f / divisor.get();
    const float upstream = upstreams.first ? *upstreams[row] : 1.f;
    const float edge = cut.edge < classes && cut.edge != target ? widen(logits[cut.edge]) : -infinity();

    Logits held[PACKS];
    float2 stats = make_float2(LOWEST, 0.f);
    for (int sweep = 0; cut.has_sweep(sweep); sweep += TEAM * PACKS) {
        load_sweep(held, logits, cut, sweep, target);
        const float max = fmaxf(stats.x, largest(held));
        Floats<2> sums = {stats.y * exp_fast(stats.x - max), 0.f};
        UNROLL for (int i = 0; i < PACKS; i++) {
            const Floats<PACK> values = held[i].widened();
            UNROLL for (int j = 0; j < PACK; j++) sums[j % 2] += exp_fast(values[j] - max);
            held[i].keep_packed();
        }
        stats = make_float2(max, sums[0] + sums[1]);
    }
    const float rest = fmaxf(fmaxf(edge, target_logit), LOWEST);
    stats = MergeSoftmax()(stats, make_float2(rest, exp_fast(edge - rest)));
    stats = reduce_team<THREADS, CLUSTER>(stats, make_float2(LOWEST, 0.f), MergeSoftmax());

    const float max = stats.x, others = stats.y, lead = max - target_logit, total = others + exp_fast(-lead);
    if (cut.member == 0 && losses) losses[row] = scale * (lead == 0.f ? log1pf(others) : logf(total) + lead);
    if (!gradients.first) return;

    T* gradient = gradients[row];
    const float factor = scale / total;
    // Times the upstream value, just as a stored gradient would be.
    const auto finish = [&](auto values) {
        if (upstream == 1.f) return values;
        if constexpr (SAME<T, bf16>) values = rounded<T>(values);
        UNROLL for (float& value : values.values) value *= upstream;
        return values;
    };
    bool owns_target = cut.edge == target;
    for (int sweep = 0; cut.has_sweep(sweep); sweep += TEAM * PACKS) {
        if constexpr (!RESIDENT) load_sweep(held, logits, cut, sweep, target);
        UNROLL for (int i = 0; i < PACKS; i++) {
            const int pack = cut.pack(sweep, i);
            if (pack >= cut.packs) break;
            Floats<PACK> values = held[i].widened();
            UNROLL for (int j = 0; j < PACK; j++) values[j] = exp_fast(values[j] - max) * factor;
            store_pack(gradient + cut.first_class(pack), finish(values));
            owns_target |= u32(target - cut.first_class(pack)) < PACK;
        }
    }
    if (cut.edge < classes) store(gradient + cut.edge, finish(splat<1>(exp_fast(edge - max) * factor)));
    // By the thread that has just put a zero there. The clobber keeps the two stores in order.
    asm volatile("" ::: "memory");
    if (owns_target) store(gradient + target, finish(splat<1>(-others * factor)));
}
