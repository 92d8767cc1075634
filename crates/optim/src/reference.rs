//! The formula in f64.

use backfuse_tensor::{Real, Result};

use crate::{Options, clip::EPS};

/// One weight, before rounding, after a step with each of `grads`.
pub fn adamw(mut weight: Real, grads: &[Real], options: &Options) -> Result<Real> {
    // Constants that a kernel holds in f32.
    let constant = |value: f64| Real::exact(value) * Real::exact(1.0);
    let ([beta1, beta2], lr) = (options.betas, Real::exact(options.lr.get()?));
    let (mut mean, mut mean_square) = (Real::default(), Real::default());
    for (step, &grad) in (1..).zip(grads) {
        let grad = grad * Real::exact(options.grad_scale.get()?);
        mean = constant(beta1) * mean + constant(1.0 - beta1) * grad;
        mean_square = constant(beta2) * mean_square + constant(1.0 - beta2) * grad * grad;
        let unbiased_mean = mean / constant(1.0 - beta1.powi(step));
        let unbiased_square = mean_square / constant(1.0 - beta2.powi(step));
        let decayed = weight * (Real::exact(1.0) - lr * Real::exact(options.weight_decay));
        weight = decayed - lr * unbiased_mean / (unbiased_square.sqrt() + Real::exact(options.eps));
    }
    Ok(weight)
}

/// Shrinks `grad` so that, times `grad_scale`, its norm is at most `largest`.
pub fn clip(grad: &mut [Real], grad_scale: f32, largest: f32) {
    let norm = grad.iter().map(|&value| value * value).sum::<Real>().sqrt() * Real::exact(grad_scale);
    let factor = Real::exact(largest) / (norm + Real::exact(EPS));
    let factor = Real { value: factor.value.min(1.0), ..factor };
    grad.iter_mut().for_each(|value| *value = *value * factor);
}
