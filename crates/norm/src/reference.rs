//! The formula in f64, for one row.

use backfuse_tensor::{DType, Real};

use crate::Options;

/// The normalised row.
pub fn forward(x: &[Real], weight: &[Real], options: Options, dtype: DType) -> Vec<Real> {
    let (r, offset) = (inverse_rms(x, options), Real::exact(options.offset));
    x.iter().zip(weight).map(|(&x, &w)| ((x * r).rounded(dtype) * (offset + w)).rounded(dtype)).collect()
}

/// The row's gradient, and its terms of the weight's gradient.
pub fn backward(
    x: &[Real],
    weight: &[Real],
    upstream: &[Real],
    options: Options,
    dtype: DType,
) -> [Vec<Real>; 2] {
    let (r, offset) = (inverse_rms(x, options), Real::exact(options.offset));
    let m: Vec<_> = upstream.iter().zip(weight).map(|(&dy, &w)| dy * (offset + w)).collect();
    let along_x = r * r * mean_product(&m, x);
    [
        x.iter().zip(&m).map(|(&x, &m)| (r * (m - x * along_x)).rounded(dtype)).collect(),
        x.iter().zip(upstream).map(|(&x, &dy)| dy * (x * r).rounded(dtype)).collect(),
    ]
}

fn inverse_rms(x: &[Real], options: Options) -> Real {
    Real::exact(1.0) / (mean_product(x, x) + Real::exact(options.eps)).sqrt()
}

fn mean_product(a: &[Real], b: &[Real]) -> Real {
    a.iter().zip(b).map(|(&a, &b)| a * b).sum::<Real>() / Real::exact(a.len() as f64)
}
