// What a row's results and gradient need to know of its logits. `summary.rs` explains the fields.

constexpr int NO_CLASS = 0x7fffffff;

struct alignas(16) Summary {
    float max = LOWEST, others = 0.f, shares = 0.f, shared_gaps = 0.f, likely_gaps = 0.f, target = 0.f;
    int best = NO_CLASS, unused = 0;
};

// Only the fields that this program uses travel.
DEVICE Summary swap_lanes(Summary own, int distance) {
    Summary other = {swap_lanes(own.max, distance), swap_lanes(own.others, distance)};
    if (SHARES) other.shares = swap_lanes(own.shares, distance), other.shared_gaps = swap_lanes(own.shared_gaps, distance);
    if (ENTROPY) other.likely_gaps = swap_lanes(own.likely_gaps, distance);
    if (PREDICTS) other.best = __shfl_xor_sync(ALL_LANES, own.best, distance);
    return other;
}

struct Outcome { float loss, z_loss, entropy; int best; };

struct Slopes { float term, term_gap, share, target, total; };

struct Formula {
    Scalar divisors[2];
    Number z_scale, even, given, cap, given_sharpness;

    DEVICE float sharpness() const { return ENTROPY ? float(given_sharpness) : 1.f; }
    DEVICE float term(float logit, float max) const { return exp2_fast((logit - max) * (LOG2_E * sharpness())); }
    DEVICE float capped(float logit) const { return CAPPED ? cap * tanhf(logit * (1.f / cap)) : logit; }

    DEVICE float cap_slope(float logit) const {
        const float ratio = logit * (1.f / cap);
        return CAPPED ? 1.f - ratio * ratio : 1.f;
    }

    // Merges two summaries, to the same bits in either order. The target's logit is left to the caller.
    DEVICE Summary operator()(const Summary& a, const Summary& b) const {
        const Summary high = a.max < b.max ? b : a, low = a.max < b.max ? a : b;
        const float shift = PROBABILITIES ? 0.f : fminf(high.max - low.max, -LOWEST), shrink = term(0.f, shift);
        Summary both = {high.max, fmaf(low.others, shrink, high.others)};
        if (SHARES) both.shares = high.shares + low.shares, both.shared_gaps = high.shared_gaps + fmaf(low.shares, shift, low.shared_gaps);
        if (ENTROPY) both.likely_gaps = high.likely_gaps + fmaf(low.others, shift * shrink, low.likely_gaps * shrink);
        if (PREDICTS) both.best = high.max == low.max ? min(high.best, low.best) : high.best;
        return both;
    }

    // `upstream` multiplies the slopes of the loss and the entropy.
    DEVICE void conclude(const Summary& row, bool has_target, float weight, float2 upstream, Outcome& outcome, Slopes& slopes) const {
        const auto invert = [](float divisor) { return divisor == 0.f ? 0.f : 1.f / divisor; };
        const float scale = invert(divisors[0].get()), share = scale * upstream.x * sharpness();
        const float label = has_target ? weight * (given + even) : 0.f;
        const auto weighted = [&](float value) { return label == 0.f ? 0.f : label * value; };
        const int best = row.best == NO_CLASS ? 0 : row.best;
        if constexpr (PROBABILITIES) {
            outcome = {scale * (weighted(-logf(row.target)) + row.shared_gaps), 0.f, 0.f, best};
            slopes = {0.f, 0.f, share, -share * weighted(1.f / row.target), 1.f};
            return;
        }
        const float lead = has_target ? (row.max - row.target) * sharpness() : infinity(), finite_lead = fminf(lead, -LOWEST);
        const float term = exp_fast(-lead), total = row.others + term, log_total = lead == 0.f ? log1pf(row.others) : logf(total);
        const float log_sum = row.max * sharpness() + log_total, z_factor = z_scale * invert(divisors[1].get()) * log_sum;
        const float mean_gap = ENTROPY ? (row.likely_gaps * sharpness() + term * finite_lead) / total : 0.f;
        const float cross_entropy = weighted(log_total + lead) + (SHARES ? row.shares * log_total + row.shared_gaps * sharpness() : 0.f);
        outcome = {scale * cross_entropy + z_factor * log_sum, z_factor * log_sum, log_total + mean_gap, best};

        const float by_entropy = upstream.y * sharpness(), common = share * row.shares + 2.f * z_factor - by_entropy * mean_gap;
        const float target = (common * term + by_entropy * (term * finite_lead) - share * label * row.others) / total;
        slopes = {(common + share * label) / total, by_entropy * sharpness() / total, share, target, total};
    }
};
