// What a row's results and gradient need to know of its logits. `summary.rs` explains the fields.

constexpr int NO_CLASS = 0x7fffffff;

struct alignas(16) Summary {
    float max = LOWEST, others = 0.f, shares = 0.f, shared_gaps = 0.f, likely_gaps = 0.f, target = 0.f;
    int best = NO_CLASS, unused = 0;

    // Both have the same `max`. The target's logit is left to the caller.
    DEVICE Summary operator+(const Summary& other) const {
        return {max, others + other.others, shares + other.shares, shared_gaps + other.shared_gaps,
                likely_gaps + other.likely_gaps, 0.f, min(best, other.best)};
    }
};

// Of a warp whose lanes have the same `max`. Only the fields that this program uses travel.
DEVICE Summary add_lanes(const Summary& own) {
    Summary all = {own.max, reduce_lanes<32>(own.others, Add())};
    if (SHARES)
        all.shares = reduce_lanes<32>(own.shares, Add()), all.shared_gaps = reduce_lanes<32>(own.shared_gaps, Add());
    if (ENTROPY) all.likely_gaps = reduce_lanes<32>(own.likely_gaps, Add());
    if (PREDICTS) all.best = __reduce_min_sync(ALL_LANES, own.best);
    return all;
}

struct Outcome { float loss, z_loss, entropy; int best; };

struct Slopes { float term, term_gap, share, target, over_total; };

// With a cap, the logits here are tanh(logit / cap), and the cap is part of the sharpness.
struct Formula {
    Scalar divisors[2];
    Number z_scale, even, given, over_cap, given_sharpness;

    DEVICE float sharpness() const { return ENTROPY || CAPPED ? float(given_sharpness) : 1.f; }
    // Hard labels' shares are summed without this common factor.
    DEVICE float share_unit() const { return SOFT ? 1.f : float(even); }
    // No logit is lower.
    DEVICE float floor() const { return CAPPED ? -1.f : LOWEST; }

    // Rounding the products first would cost large logits their difference, but capped ones are rounded anyway.
    DEVICE float term(float logit, float max) const {
        const float rate = LOG2_E * sharpness();
        return exp2_fast(CAPPED ? fmaf(logit, rate, -__fmul_rn(max, rate)) : (logit - max) * rate);
    }

    // tanh within four units in the last place. Below 1 it is a minimax fit, which spares the special-function
    // unit: that unit would otherwise set the kernel's pace.
    DEVICE bool is_near(float logit) const { return fabsf(logit * over_cap) < 1.f; }

    DEVICE float capped_if_near(float logit) const {
        const float ratio = logit * over_cap, square = ratio * ratio;
        float fit = 1.0582606e-3f;
        constexpr float FIT[6] = {-6.2593284e-3f, 2.0359749e-2f, -5.3498703e-2f, 0.13326409f, -0.33332987f, 1.f};
        UNROLL for (int i = 0; i < 6; i++) fit = fmaf(fit, square, FIT[i]);
        return __fmul_rn(ratio, fit);
    }

    DEVICE float capped(float logit) const {
        if constexpr (!CAPPED) return logit;
        float reciprocal;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.f + exp2_fast(logit * (2.f * LOG2_E * over_cap))));
        const float near = capped_if_near(logit), far = fmaf(reciprocal, -2.f, 1.f);
        return is_near(logit) ? near : far;
    }

    // The rest of the cap's slope, one over the cap, is in `Slopes`.
    DEVICE float cap_slope(float logit) const { return CAPPED ? fmaf(-logit, logit, 1.f) : 1.f; }

    // The same classes, against a `max` that is no lower than their own.
    DEVICE Summary raised(const Summary& part, float max) const {
        const float shift = PROBABILITIES ? 0.f : fminf(max - part.max, -LOWEST),
                    shrink = exp2_fast(-shift * (LOG2_E * sharpness()));
        Summary sums = {max, part.others * shrink};
        if (SHARES) sums.shares = part.shares, sums.shared_gaps = fmaf(part.shares, shift, part.shared_gaps);
        if (ENTROPY) sums.likely_gaps = fmaf(part.others, shift * shrink, part.likely_gaps * shrink);
        if (PREDICTS && part.max == max) sums.best = part.best;
        return sums;
    }

    // What the cross entropy is multiplied by, and the squared log-sum.
    DEVICE float2 scales() const {
        const auto invert = [](float divisor) { return divisor == 0.f ? 0.f : 1.f / divisor; };
        return make_float2(invert(divisors[0].get()), z_scale * invert(divisors[1].get()));
    }

    // `upstream` multiplies the slopes of the loss and the entropy.
    DEVICE void conclude(const Summary& row, bool has_target, float weight, float2 scales, float2 upstream,
                         Outcome& outcome, Slopes& slopes) const {
        const float scale = scales.x, chain = sharpness() * (CAPPED ? float(over_cap) : 1.f);
        const float share = scale * upstream.x * chain;
        const float label = has_target ? weight * (given + even) : 0.f;
        const auto weighted = [&](float value) { return label == 0.f ? 0.f : label * value; };
        const int best = row.best == NO_CLASS ? 0 : row.best;
        if constexpr (PROBABILITIES) {
            outcome = {scale * (weighted(-logf(row.target)) + row.shared_gaps), 0.f, 0.f, best};
            slopes = {0.f, 0.f, share * share_unit(), -share * weighted(1.f / row.target), 1.f};
            return;
        }
        const float lead = has_target ? (row.max - row.target) * sharpness() : infinity(),
                    finite_lead = fminf(lead, -LOWEST);
        const float term = exp_fast(-lead), total = row.others + term,
                    log_total = lead == 0.f ? log1pf(row.others) : logf(total);
        const float log_sum = row.max * sharpness() + log_total, z_factor = scales.y * log_sum;
        const float over_total = 1.f / total,
                    mean_gap = ENTROPY ? (row.likely_gaps * sharpness() + term * finite_lead) * over_total : 0.f;
        const float cross_entropy =
            weighted(log_total + lead) + (SHARES ? row.shares * log_total + row.shared_gaps * sharpness() : 0.f);
        outcome = {scale * cross_entropy + z_factor * log_sum, z_factor * log_sum, log_total + mean_gap, best};

        const float by_entropy = upstream.y * chain,
                    common = share * row.shares + 2.f * z_factor * chain - by_entropy * mean_gap;
        const float target =
            (common * term + by_entropy * (term * finite_lead) - share * label * row.others) * over_total;
        slopes = {(common + share * label) * over_total, by_entropy * sharpness() * over_total, share * share_unit(),
                  target, over_total};
    }
};
