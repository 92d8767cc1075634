//! RMS normalisation, whose variants round at different points.

use super::sum::{column_sums, dot};
use super::{require_non_empty, statistics_shape};
use crate::op::*;

/// Up to this width AddRmsNorm has another kernel, which normalises the sum that it stored.
const NARROW_WIDTH: usize = 2000;

operator!(
    fn aclnnRmsNorm(x: Tensor, gamma: Tensor, epsilon: f64, y_out: Out, rstd_out: Out) {
        let norm = Norm::new(&x, gamma, epsilon, y_out, rstd_out)?;
        Ok(kernel(move || norm.apply(x.read()?, |normalised, gamma| normalised * gamma)))
    }

    fn aclnnGemmaRmsNorm(x: Tensor, gamma: Tensor, epsilon: f64, y_out: Out, rstd_out: Out) {
        gamma.require_dtype(&[x.dtype()])?;
        let norm = Norm::new(&x, gamma, epsilon, y_out, rstd_out)?;
        Ok(kernel(move || norm.apply(x.read()?, |normalised, gamma| normalised * (1.0 + gamma))))
    }

    fn aclnnAddRmsNorm(
        x1: Tensor,
        x2: Tensor,
        gamma: Tensor,
        epsilon: f64,
        y_out: Out,
        rstd_out: Out,
        x_out: Out,
    ) {
        let dtype = x1.dtype();
        gamma.require_dtype(&[dtype])?;
        x2.require_like(&x1)?;
        x_out.require_like(&x1)?;
        let sum_dtype = if dtype == DType::BF16 && gamma.numel() > NARROW_WIDTH { DType::F32 } else { dtype };
        let norm = Norm::new(&x1, gamma, epsilon, y_out, rstd_out)?;
        Ok(kernel(move || {
            let mut sums = x1.read::<f32>()?;
            sums.iter_mut().zip(x2.read::<f32>()?).for_each(|(sum, x2)| *sum = sum_dtype.round(*sum + x2));
            x_out.write(&sums)?;
            norm.apply(sums, |normalised, gamma| dtype.round(normalised) * gamma)
        }))
    }

    fn aclnnRmsNormGrad(dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor, dx_out: Out, dgamma_out: Out) {
        check_operands(&x, &gamma, &rstd)?;
        require!(x.rank() >= 2, "x has shape {:?}, but needs rank 2 or more", x.shape());
        dy.require_like(&x)?;
        dx_out.require_like(&x)?;
        dgamma_out.require_dtype(&[DType::F32])?;
        dgamma_out.require_shape(gamma.shape())?;
        let (width, is_deterministic) = (gamma.numel(), deterministic());
        Ok(kernel(move || {
            let (mut grads, mut terms, gamma) = (dy.read::<f32>()?, x.read::<f32>()?, gamma.read::<f32>()?);
            for ((grads, terms), rstd) in
                grads.chunks_mut(width).zip(terms.chunks_mut(width)).zip(rstd.read::<f32>()?)
            {
                let normalised: Vec<f32> = terms.iter().map(|x| x * rstd).collect();
                for column in 0..width {
                    terms[column] = grads[column] * normalised[column];
                    grads[column] *= gamma[column];
                }
                let projection = dot(grads, &normalised) * (1.0 / width as f32);
                grads
                    .iter_mut()
                    .zip(normalised)
                    .for_each(|(grad, x)| *grad = (*grad - x * projection) * rstd);
            }
            dx_out.write(&grads)?;
            dgamma_out.write(&column_sums(&terms, width, is_deterministic))
        }))
    }
);

fn check_operands(x: &Tensor, gamma: &Tensor, rstd: &Tensor) -> Result {
    x.require_dtype(DType::FLOATS)?;
    require_non_empty(x)?;
    require!(u32::try_from(x.numel()).is_ok(), "{} has too many elements for 32-bit offsets", x.name);
    gamma.require_dtype(&[x.dtype(), DType::F32])?;
    rstd.require_dtype(&[DType::F32])?;
    rstd.require_shape(&statistics_shape(x, gamma.shape())?)
}

struct Norm {
    gamma: Tensor,
    epsilon: f32,
    y_out: Out,
    rstd_out: Out,
}

impl Norm {
    fn new(x: &Tensor, gamma: Tensor, epsilon: f64, y_out: Out, rstd_out: Out) -> Result<Self> {
        check_operands(x, &gamma, &rstd_out)?;
        require!(epsilon >= 0.0, "epsilon {epsilon} is negative");
        y_out.require_like(x)?;
        Ok(Self { gamma, epsilon: epsilon as f32, y_out, rstd_out })
    }

    fn apply(&self, mut values: Vec<f32>, scale: impl Fn(f32, f32) -> f32) -> Result {
        let (gamma, mut rstds) = (self.gamma.read()?, Vec::new());
        for row in values.chunks_mut(gamma.len()) {
            let rstd = 1.0 / (dot(row, row) * (1.0 / row.len() as f32) + self.epsilon).sqrt();
            row.iter_mut().zip(&gamma).for_each(|(x, &gamma)| *x = scale(*x * rstd, gamma));
            rstds.push(rstd);
        }
        self.y_out.write(&values)?;
        self.rstd_out.write(&rstds)
    }
}
