//! The formulas in f64, for one token that is not ignored.

use backfuse_tensor::{DType, Real};

/// A token's input and label, with the options that shape its loss.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    /// Logits, or probabilities without `use_softmax`.
    pub input: &'a [Real],
    /// A distribution over the classes: one-hot for a hard label.
    pub label: &'a [Real],
    /// The class of a hard label.
    pub target: Option<usize>,
    /// The classes' weights.
    pub weight: Option<&'a [Real]>,
    /// `label_smoothing`.
    pub smoothing: f32,
    /// `lse_square_scale`.
    pub z_scale: f32,
    /// `softcap`.
    pub cap: Option<f32>,
    /// Divides the logits after the cap.
    pub temperature: Option<f32>,
    /// Whether the input is logits.
    pub use_softmax: bool,
    /// What the cross entropy is divided by, and the z-loss.
    pub divisors: [Real; 2],
}

/// A token's distribution and what follows from it, before rounding.
pub struct Distribution<'a> {
    token: Token<'a>,
    /// After the cap and the temperature.
    pub logits: Vec<Real>,
    /// The softmax.
    pub probabilities: Vec<Real>,
    /// Minus the logarithm of each probability.
    surprises: Vec<Real>,
    /// The smoothed label times the weight.
    shares: Vec<Real>,
    log_sum: Real,
}

impl<'a> Token<'a> {
    /// Works out the distribution.
    pub fn distribution(self) -> Distribution<'a> {
        let capped =
            |&logit: &Real| self.cap.map(Real::exact).map_or(logit, |cap| cap * (logit / cap).tanh());
        let capped: Vec<_> = self.input.iter().map(capped).collect();
        let cooled = |logit| self.temperature.map_or(logit, |temperature| logit / Real::exact(temperature));
        let leader =
            (0..capped.len()).max_by(|&a, &b| capped[a].value.total_cmp(&capped[b].value)).unwrap_or(0);
        // Any shift gives the same softmax, so its own error does not count.
        let max = Real::exact(capped[leader].value);
        let shifted: Vec<_> = capped.iter().map(|&logit| cooled(logit - max)).collect();
        let terms: Vec<_> = shifted.iter().map(|logit| logit.exp()).collect();
        // The leader's own term is left to `ln_1p`: a confident row keeps its tiny loss.
        let others = all_but(leader, &terms).sum::<Real>();
        let (total, log_total) = (others + terms[leader], (others / terms[leader]).ln_1p());
        let surprise = |class: usize| match self.use_softmax {
            true if class == leader => log_total,
            true => log_total + (shifted[leader] - shifted[class]),
            false => -self.input[class].ln(),
        };
        let smoothing = Real::exact(self.smoothing);
        let even = smoothing / Real::exact(capped.len() as f64);
        let share = |class: usize| {
            let label = if self.smoothing > 0.0 {
                (Real::exact(1.0) - smoothing) * self.label[class] + even
            } else {
                self.label[class]
            };
            self.weight.map_or(label, |weight| weight[class] * label)
        };
        Distribution {
            token: self,
            probabilities: terms.iter().map(|&term| term / total).collect(),
            surprises: (0..capped.len()).map(surprise).collect(),
            shares: (0..capped.len()).map(share).collect(),
            log_sum: cooled(capped[leader]) + log_total,
            logits: capped.into_iter().map(cooled).collect(),
        }
    }
}

impl Distribution<'_> {
    /// The loss, which includes the z-loss.
    pub fn loss(&self) -> Real {
        let terms = self.shares.iter().zip(&self.surprises).filter(|(share, _)| share.value != 0.0);
        terms.map(|(&share, &surprise)| share * surprise).sum::<Real>() / self.token.divisors[0]
            + self.z_loss()
    }

    /// The z-loss, which is never weighted.
    pub fn z_loss(&self) -> Real {
        Real::exact(self.token.z_scale) * self.log_sum * self.log_sum / self.token.divisors[1]
    }

    /// The entropy.
    pub fn entropy(&self) -> Real {
        let about = |centre: Real| {
            let terms = self.probabilities.iter().zip(&self.surprises);
            centre + terms.map(|(&p, &surprise)| p * (surprise - centre)).sum()
        };
        // Probabilities sum to 1, so any centre gives the same value. The mean gives the tightest bound.
        about(Real::exact(about(Real::default()).value))
    }

    /// The gradient of the input, for upstream values of the loss and of the entropy.
    pub fn gradient(&self, upstream: Real, by_entropy: Option<Real>, dtype: DType) -> Vec<Real> {
        let Token { input, target, divisors, cap, temperature, .. } = self.token;
        let (p, shares) = (&self.probabilities, &self.shares);
        let sum =
            |values: &mut dyn Iterator<Item = Real>| values.filter(|value| value.value != 0.0).sum::<Real>();
        let (all_shares, entropy) = (sum(&mut shares.iter().copied()), self.entropy());
        let z_slope = Real::exact(2.0 * f64::from(self.token.z_scale)) * self.log_sum / divisors[1];
        let element = |class: usize| {
            let by_loss = match self.token.use_softmax {
                // `p - 1` would lose every digit as p nears 1.
                true if Some(class) == target => {
                    sum(&mut all_but(class, shares)) * p[class] - shares[class] * sum(&mut all_but(class, p))
                }
                true => all_shares * p[class] - shares[class],
                false => -shares[class] / input[class],
            };
            let unit = by_loss / divisors[0] + z_slope * p[class];
            let chain = |mut slope: Real| {
                if let Some(tanh) = cap.map(|cap| (input[class] / Real::exact(cap)).tanh()) {
                    slope = slope * (Real::exact(1.0) - tanh * tanh);
                }
                temperature.map_or(slope, |temperature| slope / Real::exact(temperature))
            };
            match by_entropy {
                Some(by_entropy) => {
                    chain(unit * upstream + p[class] * (self.surprises[class] - entropy) * by_entropy)
                }
                // f16 is rounded only after the upstream value, which may carry a loss scale.
                None if dtype == DType::F16 => chain(unit) * upstream,
                None => chain(unit).rounded(dtype) * upstream,
            }
            .rounded(dtype)
        };
        (0..input.len()).map(element).collect()
    }
}

fn all_but(skipped: usize, values: &[Real]) -> impl Iterator<Item = Real> {
    values[..skipped].iter().chain(&values[skipped + 1..]).copied()
}
