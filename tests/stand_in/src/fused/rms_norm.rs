//! RMS normalisation, which rounds only its result.

use super::sum::{column_sums, dot};
use super::{require_non_empty, statistics_shape};
use crate::op::*;

operator!(
    fn aclnnRmsNorm(x: Tensor, gamma: Tensor, epsilon: f64, y_out: Out, rstd_out: Out) {
        check_operands(&x, &gamma, &rstd_out)?;
        require!(epsilon >= 0.0, "epsilon {epsilon} is negative");
        y_out.require_like(&x)?;
        Ok(kernel(move || {
            let (mut values, gamma, mut rstds) = (x.read::<f32>()?, gamma.read::<f32>()?, Vec::new());
            for row in values.chunks_mut(gamma.len()) {
                let rstd = 1.0 / (dot(row, row) * (1.0 / row.len() as f32) + epsilon as f32).sqrt();
                row.iter_mut().zip(&gamma).for_each(|(x, gamma)| *x = *x * rstd * gamma);
                rstds.push(rstd);
            }
            y_out.write(&values)?;
            rstd_out.write(&rstds)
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
