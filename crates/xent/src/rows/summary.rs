//! What a row's results and gradient need to know of its logits. `summary.cuh` is the same for device code.

/// Of some of a row's classes. Its sums leave out the target, which keeps the small loss and gradient of a
/// confident row. A *gap* is `max - logit`, and a *share* the weighted label of a class, without the part
/// that a hard label gives its target.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Summary {
    /// The largest logit.
    pub max: f32,
    /// The sum of `exp(-gap)`.
    pub others: f32,
    /// The sum of the shares.
    pub shares: f32,
    /// The sum of `share * gap`.
    pub shared_gaps: f32,
    /// The sum of `exp(-gap) * gap`.
    pub likely_gaps: f32,
    /// The target's logit, or 0 if it is not among these classes.
    pub target: f32,
    /// The first class whose logit is `max`.
    pub best: i32,
    pub unused: i32,
}

/// The numbers that are the same for every row.
#[derive(Clone, Copy)]
pub struct Formula {
    /// What the cross entropy is multiplied by, and the z-loss.
    pub scales: [f32; 2],
    /// A class's share for a weight of 1 is `even + given * soft_label`.
    pub even: f32,
    pub given: f32,
    pub cap: Option<f32>,
    /// One over the temperature.
    pub sharpness: f32,
    pub use_softmax: bool,
}

/// What follows from a whole row's summary.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Outcome {
    pub loss: f32,
    pub z_loss: f32,
    pub entropy: f32,
    pub best: i32,
}

/// A logit's gradient is `exp(-gap) * (term + gap * term_gap) - share * share`, times the cap's slope.
#[derive(Default)]
pub struct Slopes {
    pub term: f32,
    pub term_gap: f32,
    pub share: f32,
    /// The target's gradient, before the cap's slope.
    pub target: f32,
    /// The sum of `exp(-gap)` over all classes.
    pub total: f32,
}

impl Summary {
    pub const EMPTY: Summary = Summary {
        max: f32::MIN,
        others: 0.0,
        shares: 0.0,
        shared_gaps: 0.0,
        likely_gaps: 0.0,
        target: 0.0,
        best: i32::MAX,
        unused: 0,
    };
}

impl Formula {
    /// What exponentials are multiplied by when their base rises by `shift`.
    #[inline]
    pub fn shrink(&self, shift: f32) -> f32 {
        if shift == 0.0 { 1.0 } else { (-shift * self.sharpness).exp() }
    }

    #[inline]
    pub fn merge(&self, a: Summary, b: Summary) -> Summary {
        let (high, low) = if a.max < b.max { (b, a) } else { (a, b) };
        let shift = if self.use_softmax { (high.max - low.max).min(f32::MAX) } else { 0.0 };
        let shrink = self.shrink(shift);
        Summary {
            others: high.others + low.others * shrink,
            shares: high.shares + low.shares,
            shared_gaps: high.shared_gaps + (low.shared_gaps + low.shares * shift),
            likely_gaps: high.likely_gaps + (low.likely_gaps * shrink + low.others * (shift * shrink)),
            target: high.target + low.target,
            best: if high.max == low.max { high.best.min(low.best) } else { high.best },
            ..high
        }
    }

    /// `target_weight` is `None` for soft labels. `upstream` multiplies the slopes of the loss and the entropy.
    #[inline(always)]
    pub fn conclude(
        &self,
        row: &Summary,
        target_weight: Option<f32>,
        upstream: [f32; 2],
    ) -> (Outcome, Slopes) {
        let Formula { scales: [scale, z_scale], sharpness, .. } = *self;
        let label = target_weight.map_or(0.0, |weight| weight * (self.given + self.even));
        let weighted = |value: f32| if label == 0.0 { 0.0 } else { label * value };
        let (best, share) =
            (if row.best == i32::MAX { 0 } else { row.best }, scale * upstream[0] * sharpness);
        if !self.use_softmax {
            let outcome = Outcome {
                loss: scale * (weighted(-row.target.ln()) + row.shared_gaps),
                best,
                ..Outcome::default()
            };
            return (
                outcome,
                Slopes {
                    term: 0.0,
                    term_gap: 0.0,
                    share,
                    target: -share * weighted(row.target.recip()),
                    total: 1.0,
                },
            );
        }
        let lead = if target_weight.is_some() { (row.max - row.target) * sharpness } else { f32::INFINITY };
        let (term, finite_lead) = ((-lead).exp(), lead.min(f32::MAX));
        let total = row.others + term;
        let log_total = if lead == 0.0 { row.others.ln_1p() } else { total.ln() };
        let (log_sum, mean_gap) =
            (row.max * sharpness + log_total, (row.likely_gaps * sharpness + term * finite_lead) / total);
        let z_loss = z_scale * log_sum * log_sum;
        let cross_entropy = weighted(log_total + lead) + row.shares * log_total + row.shared_gaps * sharpness;
        let outcome =
            Outcome { loss: scale * cross_entropy + z_loss, z_loss, entropy: log_total + mean_gap, best };

        let by_entropy = upstream[1] * sharpness;
        let common = share * row.shares + 2.0 * z_scale * log_sum - by_entropy * mean_gap;
        let target = (common * term + by_entropy * (term * finite_lead) - share * label * row.others) / total;
        (
            outcome,
            Slopes {
                term: (common + share * label) / total,
                term_gap: by_entropy * sharpness / total,
                share,
                target,
                total,
            },
        )
    }
}
