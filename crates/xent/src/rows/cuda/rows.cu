// Results and gradient of one row at a time in each cluster. The row stays in registers between the two, so it is read
// once and the gradient may overwrite it. Null pointers stand for what is not given or not wanted.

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
    i64 rows, rows_per_cluster, ranks, first_token, first_class, classes, all_classes, skew, stretch, ignore_index;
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

// Adds classes to a summary whose `max` covers them.
template <int N> DEVICE void add(Summary& sums, const Formula& formula, const Classes<N>& classes) {
    float terms[2] = {0.f, 0.f};
    UNROLL for (int j = 0; j < N; j++) {
        const float logit = classes.logits[j], share = classes.shares[j],
                    term = PROBABILITIES ? 0.f : formula.term(logit, sums.max);
        terms[j % 2] = j < 2 ? term : terms[j % 2] + term;
        if (SHARES) sums.shares += share;
        if (SHARES && (CAPPED || share != 0.f))
            sums.shared_gaps += share * (PROBABILITIES ? -logf(logit) : sums.max - logit);
        if (ENTROPY && term != 0.f) sums.likely_gaps += term * (sums.max - logit);
    }
    sums.others += terms[0] + terms[1];
}

template <int N> DEVICE void find_best(Summary& sums, const Floats<N>& logits, int first) {
    UNROLL for (int j = 0; j < N; j++)
        if (logits[j] == sums.max) sums.best = min(sums.best, first + j);
}

using Summaries = Exchange<Summary, THREADS, CLUSTER>;

// Raises `own` to the warp's largest logit, so that its lanes' sums simply add, and adds what the thread holds.
DEVICE void add_sweep(Summary& own, Sweep& held, const Row& row, int first_class) {
    const Span& span = held.span;
    Largest<Held> all;
    float max = own.max, by_pack[PACKS];
    UNROLL for (int i = 0; i < PACKS; i++) by_pack[i] = -infinity();
    EACH_PACK(i, span) {
        if (PREDICTS) max = fmaxf(max, by_pack[i] = Largest<Held>().add(held.logits[i]).get());
        else all.add(held.logits[i]);
    }
    max = largest_in_warp(PREDICTS ? max : fmaxf(max, all.get()));
    own = RESIDENT ? Summary{max} : row.formula.raised(own, max);

    int best_pack = -1;
    if (PREDICTS) UNROLL for (int i = PACKS - 1; i >= 0; i--) best_pack = by_pack[i] == max ? i : best_pack;
    if (best_pack >= 0) with_pack(best_pack, [&](int i) {
        find_best(own, held.logits[i].widened(), first_class + span.first + i * STRIDE);
    });
    EACH_PACK(i, span) {
        held.keep_packed(i);
        Classes<PACK> part = held.get(row, i);
        if (SHARES && !SOFT && !STAGES_WEIGHTS && i == span.target_pack) {
            span.hide_target(part.shares, 0.f);
            // Or the compiler turns this rare branch into selects, which every thread would run.
            asm volatile("");
        }
        add(own, row.formula, part);
        held.keep_packed(i);
    }
}

// A resident row is already held.
DEVICE Summary summarise(Summaries& exchange, Sweep& held, Given& given, const Row& row, const Cut& cut,
                         const Classes<1>& edge, float target_logit, int first_class) {
    const Formula& formula = row.formula;
    Summary own = {fmaxf(fmaxf(edge.logits[0], row.target >= 0 ? target_logit : LOWEST), formula.floor())};
    for (int sweep = 0; cut.has_sweep(sweep); sweep += TEAM * PACKS) {
        if (!RESIDENT) held.load(row, cut, sweep, given);
        add_sweep(own, held, row, first_class);
    }
    if (cut.member < 2 * PACK) {
        add(own, formula, edge);
        if (PREDICTS) find_best(own, edge.logits, first_class + cut.edge);
    }
    if (PREDICTS && row.target >= 0) find_best(own, splat<1>(target_logit), first_class + row.target);
    own = add_lanes(own);
    if constexpr (TEAM > 32) {
        const Summary* warps = exchange(own);
        Summary parts[(TEAM / 32 + 31) / 32];
        int warp = threadIdx.x % 32;
        float max = LOWEST;
        UNROLL for (Summary& part : parts) {
            if (warp < TEAM / 32) part = warps[warp];
            max = fmaxf(max, part.max), warp += 32;
        }
        own = {largest_in_warp(max)};
        UNROLL for (const Summary& part : parts) own = own + formula.raised(part, own.max);
        own = add_lanes(own);
    }
    own.shares *= formula.share_unit(), own.shared_gaps *= formula.share_unit();
    return own;
}

template <int N>
DEVICE Floats<N> gradient_of(const Classes<N>& classes, const Formula& formula, float max, const Slopes& slopes) {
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
    for (int pack = cut.member; pack < cut.packs; pack += TEAM)
        store_pack(out + cut.head + pack * PACK, splat<PACK>(value));
    if (cut.edge < classes) out[cut.edge] = narrow<E>(value);
}

// A row, with its token and that token's target.
struct Turn {
    u32 number, token;
    i64 target;

    DEVICE Turn(const Inputs& in, i64 row) : number(min(row, in.rows)), token(0), target(in.ignore_index) {
        if (row >= in.rows) return;
        token = in.tokens ? in.tokens[row] : in.first_token + row;
        if (!SOFT) target = in.targets[token];
    }
};

// `scales` gives `formula.scales()`: a lone row must not wait for them before its own loads have started.
template <class Scales>
DEVICE void process(const Inputs& in, const Outputs& out, const Formula& formula, Scales scales, FaultSite fault,
                    Summaries& exchange, const Cut& cut, const float* weights, const Turn& turn, Given& given) {
    const i64 number = turn.number, token = turn.token, target = turn.target;
    const int classes = in.classes;
    const bool is_ignored = !SOFT && target == in.ignore_index,
               is_bad = !SOFT && !is_ignored && u64(target) >= in.all_classes;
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
    const Row row = {formula, in.logits[number], in.soft_labels[token], weights,
                     owns_target ? int(target - in.first_class) : -1};
    const Single given_edge = row.single(cut.edge, cut.edge < classes && cut.edge != row.target),
                 given_target = row.single(row.target, owns_target && !is_gathered);
    const float weight = has_target && in.all_weights ? in.all_weights[target] : 1.f;
    const auto upstream_of = [&](int which, float absent) {
        return in.upstream[which].first ? *in.upstream[which][token] : absent;
    };
    // With an entropy there are two upstream values, so neither can be applied last.
    const float2 folded = ENTROPY ? make_float2(upstream_of(0, 0.f), upstream_of(1, 0.f)) : make_float2(1.f, 0.f);
    const float upstream = ENTROPY ? 1.f : upstream_of(0, 1.f);

    Sweep held;
    if (RESIDENT && (writes || !is_gathered)) held.load(row, cut, 0, given);
    // Only now, so that nothing above waited for their loads.
    const Classes<1> edge = row.widened(given_edge);
    float target_logit = given_target.is_present ? row.widened(given_target).logits[0] : 0.f;

    Summary summary;
    if (is_gathered) {
        for (int rank = 0; rank < in.ranks; rank++) {
            const Summary part = in.gathered[rank * in.rows + number];
            const float max = fmaxf(summary.max, part.max);
            summary = formula.raised(summary, max) + formula.raised(part, max);
            target_logit += part.target;
        }
    } else {
        if (STAGES_WEIGHTS && !SOFT) WeightSlots::set_target(held.span, 0.f);
        summary = summarise(exchange, held, given, row, cut, edge, target_logit, in.first_class);
        if (STAGES_WEIGHTS && !SOFT) WeightSlots::set_target(held.span, weight);
    }
    summary.target = target_logit;
    if (SHARDED && out.summaries && cut.member == 0) out.summaries[number] = summary;

    Outcome outcome;
    Slopes slopes;
    formula.conclude(summary, has_target, weight, scales(), folded, outcome, slopes);
    if (cut.member == 0 && !is_ignored) out.report(token, outcome, target);
    if (!writes) return;

    const auto write_softmax = [&](int first, int offset, auto logits) {
        if (!SOFTMAX || !out.softmax.first) return;
        UNROLL for (float& value : logits.values) value = formula.term(value, summary.max) * slopes.over_total;
        store_pack(out.softmax[number] + first + offset, logits);
    };
    // Times the upstream value, just as a stored gradient would be.
    const auto write_gradient = [&](int first, int offset, auto values, bool is_scaled) {
        if (SOFTMAX && !out.gradient.first) return;
        if (is_scaled) {
            if constexpr (SAME<T, bf16>) values = rounded<T>(values);
            UNROLL for (float& value : values.values) value *= upstream;
        }
        if (SOFTMAX && is_ignored) values = {};
        store_pack(out.gradient[number] + first + offset, values);
    };
    const auto write_held = [&](bool is_scaled) {
        EACH_PACK(i, held.span) {
            held.keep_packed(i);
            const Classes<PACK> part = held.get(row, i);
            write_softmax(held.span.first, i * STRIDE, part.logits);
            write_gradient(held.span.first, i * STRIDE, gradient_of(part, formula, summary.max, slopes), is_scaled);
        }
    };
    bool wrote_over_target = cut.edge == row.target;
    for (int sweep = 0; cut.has_sweep(sweep); sweep += TEAM * PACKS) {
        if constexpr (!RESIDENT) held.load(row, cut, sweep, given);
        // Two copies, so that neither has a branch for each pack.
        if (upstream == 1.f) write_held(false);
        else write_held(true);
        wrote_over_target |= held.span.target_pack >= 0;
    }
    if (cut.edge < classes) {
        write_softmax(cut.edge, 0, edge.logits);
        write_gradient(cut.edge, 0, gradient_of(edge, formula, summary.max, slopes), true);
    }
    // By the thread that has just written there. The clobber keeps the two stores in order.
    asm volatile("" ::: "memory");
    if (wrote_over_target) {
        write_softmax(row.target, 0, splat<1>(target_logit));
        write_gradient(row.target, 0, splat<1>(slopes.target * formula.cap_slope(target_logit)), true);
    }
}

// With REPEATS, a cluster takes several rows that are PACK apart and so cut alike. It then stages its weights
// once, and the next row is on its way while this one is computed.
KERNEL(THREADS, MIN_BLOCKS)
cross_entropy(const __grid_constant__ Inputs in, const __grid_constant__ Outputs out,
              const __grid_constant__ Formula formula, FaultSite fault) {
    const u32 cluster = blockIdx.x / CLUSTER;
    const i64 first = REPEATS ? cluster / PACK * PACK * in.rows_per_cluster + cluster % PACK : cluster;
    if (first >= in.rows) return;
    Turn turn(in, first);
    Summaries exchange;
    Cut cut(first, in.classes, in.skew, in.stretch);
    const float* weights = in.weights[first % PACK];
    if (!REPEATS) {
        Given given;
        return process(in, out, formula, [&] { return formula.scales(); }, fault, exchange, cut, weights, turn, given);
    }

    const float2 scales = formula.scales();
    const auto fetch = [&](const Turn& row) {
        if (!RESIDENT || row.number == in.rows || !(SOFT || SOFTMAX || row.target != in.ignore_index)) return;
        if (!STAGES_ROWS) return prefetch(in.logits[row.number], cut.span(0));
        LogitSlots::fetch(in.logits[row.number], cut.span(0));
        if (SOFT) LabelSlots::fetch(in.soft_labels[row.token], cut.span(0));
    };
    if (STAGES_WEIGHTS) WeightSlots::fetch(weights, cut.span(0));
    fetch(turn);
    Turn next(in, in.rows_per_cluster > 1 ? first + PACK : in.rows);
    for (int left = in.rows_per_cluster; turn.number < in.rows; left--) {
        // Its row must not look the same for a whole warp, or the compiler waits here to move its target into a
        // uniform register.
        const Turn later(in, (left > 2 ? i64(next.number) + PACK : in.rows) + (cut.member >> 30));
        // Or the compiler would hoist every pack's address and bounds out of the loop, and run out of registers.
        asm volatile("" : "+r"(cut.head), "+r"(cut.packs));
        await_slots();
        Given given;
        if (STAGES_ROWS) given.read_slots(cut.span(0));
        fetch(next);
        process(in, out, formula, [&] { return scales; }, fault, exchange, cut, weights, turn, given);
        turn = next, next = later;
    }
}
