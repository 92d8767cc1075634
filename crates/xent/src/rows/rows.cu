// Results and gradient of one row per cluster. The row stays in registers between the two, so it is read once
// and the gradient may overwrite it. Null pointers stand for what is not given or not wanted.

struct Inputs {
    Rows<const T> logits;
    Rows<const Soft> soft_labels;
    // This rank's classes, once for each way in which a row can lie against the packs.
    Rows<const float> weights;
    Rows<const float> upstream[2];
    const Index* targets;
    const i64* tokens;
    const float* all_weights;
    const Summary* gathered;
    i64 rows, ranks, first_token, first_class, classes, all_classes, skew, ignore_index;
};

struct Outputs {
    Rows<T> gradient;
    Rows<Probability> softmax;
    float *losses, *z_losses, *hits, *entropies;
    i64* predicted;
    Summary* summaries;

    DEVICE void report(i64 token, const Outcome& outcome, i64 target) const {
        if (losses) losses[token] = outcome.loss;
        if (z_losses) z_losses[token] = outcome.z_loss;
        if (ENTROPY && entropies) entropies[token] = outcome.entropy;
        if (PREDICTS && hits) hits[token] = outcome.best >= 0 && outcome.best == target;
        if (PREDICTS && predicted) predicted[token] = outcome.best;
    }
};

// Adds classes to a summary whose `max` covers them. Called from the last class to the first, so that the
// first of equal logits is found last.
template <int N> DEVICE void add(Summary& sums, const Formula& formula, const Classes<N>& classes, int first) {
    float terms[2] = {0.f, 0.f};
    UNROLL for (int j = N - 1; j >= 0; j--) {
        const float logit = classes.logits[j], share = classes.shares[j], term = PROBABILITIES ? 0.f : formula.term(logit, sums.max);
        terms[j % 2] = j >= N - 2 ? term : terms[j % 2] + term;
        if (SHARES) sums.shares += share;
        if (SHARES && share != 0.f) sums.shared_gaps += share * (PROBABILITIES ? -logf(logit) : sums.max - logit);
        if (ENTROPY && term != 0.f) sums.likely_gaps += term * (sums.max - logit);
        if (PREDICTS && logit == sums.max) sums.best = first + j;
    }
    sums.others += terms[0] + terms[1];
}

DEVICE Summary summarise(Sweep& held, const Row& row, const Cut& cut, const Classes<1>& edge, float target_logit, int first_class) {
    Summary all = {fmaxf(edge.logits[0], LOWEST)};
    add(all, row.formula, edge, first_class + cut.edge);
    for (int sweep = 0; cut.has_sweep(sweep); sweep += TEAM * PACKS) {
        held.load(row, cut, sweep);
        Summary part = {fmaxf(held.largest(), LOWEST)};
        UNROLL for (int i = PACKS - 1; i >= 0; i--) {
            add(part, row.formula, held.get(row, cut, sweep, i), first_class + cut.first_class(cut.pack(sweep, i)));
            held.keep_packed(i);
        }
        all = row.formula(all, part);
    }
    if (row.target >= 0) {
        Summary target = {fmaxf(target_logit, LOWEST)};
        if (target_logit == target.max) target.best = first_class + row.target;
        all = row.formula(all, target);
    }
    return reduce_team<THREADS, CLUSTER>(all, Summary(), row.formula);
}

template <int N> DEVICE Floats<N> gradient_of(const Classes<N>& classes, const Formula& formula, float max, const Slopes& slopes) {
    Floats<N> values;
    UNROLL for (int j = 0; j < N; j++) {
        const float logit = classes.logits[j], share = classes.shares[j], term = formula.term(logit, max);
        values[j] = SHARES ? fmaf(term, slopes.term, -slopes.share * share) : term * slopes.term;
        if (ENTROPY && term != 0.f) values[j] += term * (max - logit) * slopes.term_gap;
        if (CAPPED) values[j] *= formula.cap_slope(logit);
        if (PROBABILITIES) values[j] = share == 0.f ? 0.f : -slopes.share * share / logit;
    }
    return values;
}

template <class E> DEVICE void fill_row(E* out, const Cut& cut, int classes, float value) {
    for (int pack = cut.member; pack < cut.packs; pack += TEAM) store_pack(out + cut.first_class(pack), splat<PACK>(value));
    if (cut.edge < classes) out[cut.edge] = narrow<E>(value);
}

#if __CUDA_ARCH__ >= 900
#define IN_CLUSTERS __cluster_dims__(CLUSTER)
#else
#define IN_CLUSTERS
#endif

KERNEL(THREADS, MIN_BLOCKS) IN_CLUSTERS
cross_entropy(const __grid_constant__ Inputs in, const __grid_constant__ Outputs out, const __grid_constant__ Formula formula, FaultSite fault) {
    const i64 number = blockIdx.x / CLUSTER, token = in.tokens ? in.tokens[number] : in.first_token + number;
    const i64 target = SOFT ? -1 : in.targets[token];
    const int classes = in.classes;
    const Cut cut(number, classes, in.skew);
    const bool is_ignored = !SOFT && target == in.ignore_index, is_bad = !SOFT && !is_ignored && u64(target) >= in.all_classes;
    if (is_ignored || is_bad) {
        const float value = is_bad ? not_a_number() : 0.f;
        if (cut.member == 0 && is_bad) fault.raise(token, target, in.all_classes);
        if (cut.member == 0) out.report(token, {value, value, value, -1}, target);
        if (SOFTMAX && is_bad && out.softmax.first) fill_row(out.softmax[number], cut, classes, value);
        // An ignored token still has a softmax.
        if (!SOFTMAX || is_bad) {
            if (out.gradient.first) fill_row(out.gradient[number], cut, classes, value);
            return;
        }
    }
    const bool has_target = !SOFT && !is_ignored, owns_target = has_target && u64(target - in.first_class) < classes;
    const bool is_gathered = SHARDED && in.gathered, writes = out.gradient.first || (SOFTMAX && out.softmax.first);
    if (!is_gathered) announce_start<CLUSTER>();
    const Row row = {formula, in.logits[number], in.soft_labels[token], in.weights[number % PACK], owns_target ? int(target - in.first_class) : -PACK};
    const Classes<1> edge = row.single(cut.edge, classes);
    const float weight = has_target && in.all_weights ? in.all_weights[target] : 1.f;
    const auto upstream_of = [&](int which, float absent) { return in.upstream[which].first ? *in.upstream[which][token] : absent; };
    // With an entropy there are two upstream values, so neither can be applied last.
    const float2 folded = ENTROPY ? make_float2(upstream_of(0, 0.f), upstream_of(1, 0.f)) : make_float2(1.f, 0.f);
    const float upstream = ENTROPY ? 1.f : upstream_of(0, 1.f);

    Sweep held;
    Summary summary;
    float target_logit = 0.f;
    if (is_gathered) {
        if (RESIDENT && writes) held.load(row, cut, 0);
        for (int rank = 0; rank < in.ranks; rank++) {
            const Summary part = in.gathered[rank * in.rows + number];
            summary = formula(summary, part);
            target_logit += part.target;
        }
    } else {
        if (owns_target) target_logit = formula.capped(widen(row.logits[row.target]));
        summary = summarise(held, row, cut, edge, target_logit, in.first_class);
    }
    summary.target = target_logit;
    if (SHARDED && out.summaries && cut.member == 0) out.summaries[number] = summary;

    Outcome outcome;
    Slopes slopes;
    formula.conclude(summary, has_target, weight, folded, outcome, slopes);
    if (cut.member == 0 && !is_ignored) out.report(token, outcome, target);
    if (!writes) return;

    const auto write_softmax = [&](int first, auto logits) {
        if (!SOFTMAX || !out.softmax.first) return;
        UNROLL for (float& value : logits.values) value = formula.term(value, summary.max) * (1.f / slopes.total);
        store_pack(out.softmax[number] + first, logits);
    };
    // Times the upstream value, just as a stored gradient would be.
    const auto write_gradient = [&](int first, auto values) {
        if (SOFTMAX && !out.gradient.first) return;
        if (upstream != 1.f) {
            if constexpr (SAME<T, bf16>) values = rounded<T>(values);
            UNROLL for (float& value : values.values) value *= upstream;
        }
        if (SOFTMAX && is_ignored) values = {};
        store_pack(out.gradient[number] + first, values);
    };
    bool wrote_over_target = cut.edge == row.target;
    for (int sweep = 0; cut.has_sweep(sweep); sweep += TEAM * PACKS) {
        if constexpr (!RESIDENT) held.load(row, cut, sweep);
        UNROLL for (int i = 0; i < PACKS; i++) {
            if (cut.pack(sweep, i) >= cut.packs) break;
            const int first = cut.first_class(cut.pack(sweep, i));
            const Classes<PACK> part = held.get(row, cut, sweep, i);
            write_softmax(first, part.logits);
            write_gradient(first, gradient_of(part, formula, summary.max, slopes));
            wrote_over_target |= u32(row.target - first) < PACK;
        }
    }
    if (cut.edge < classes) {
        write_softmax(cut.edge, edge.logits);
        write_gradient(cut.edge, gradient_of(edge, formula, summary.max, slopes));
    }
    // By the thread that has just written there. The clobber keeps the two stores in order.
    asm volatile("" ::: "memory");
    if (wrote_over_target) {
        write_softmax(row.target, splat<1>(target_logit));
        write_gradient(row.target, splat<1>(slopes.target * formula.cap_slope(target_logit)));
    }
}
