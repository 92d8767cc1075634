//! Layer normalisation: two passes in F32, rounded once.

use super::sum::{column_sums, dot, sum};
use super::{read_or_fill, statistics_shape};
use crate::error::NULL_ARGUMENT;
use crate::op::*;

/// Unlike those of RmsNorm, the parameter gradients are always summed in one order.
const IS_DETERMINISTIC: bool = true;

operator!(
    fn aclnnLayerNorm(
        input: Tensor,
        normalized_shape: Vec<i64>,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        eps: f64,
        out: Out,
        mean_out: Option<Out>,
        rstd_out: Option<Out>,
    ) {
        let statistics = [mean_out.as_deref(), rstd_out.as_deref()];
        let width = check_operands(&input, &normalized_shape, [weight.as_ref(), bias.as_ref()], statistics)?;
        out.require_like(&input)?;
        Ok(kernel(move || {
            let (weight, bias) = (read_or_fill(&weight, 1.0, width)?, read_or_fill(&bias, 0.0, width)?);
            let (mut values, mut means, mut rstds) = (input.read::<f32>()?, Vec::new(), Vec::new());
            let share = 1.0 / width as f32;
            for row in values.chunks_mut(width) {
                let mean = sum(row, |x| x * share);
                let rstd = 1.0 / (sum(row, |x| (x - mean) * (x - mean) * share) + eps as f32).sqrt();
                for ((x, weight), bias) in row.iter_mut().zip(&weight).zip(&bias) {
                    *x = (*x - mean) * rstd * weight + bias;
                }
                means.push(mean);
                rstds.push(rstd);
            }
            mean_out.iter().try_for_each(|out| out.write(&means))?;
            rstd_out.iter().try_for_each(|out| out.write(&rstds))?;
            out.write(&values)
        }))
    }

    fn aclnnLayerNormBackward(
        grad_out: Tensor,
        input: Tensor,
        normalized_shape: Vec<i64>,
        mean: Tensor,
        rstd: Tensor,
        weight: Option<Tensor>,
        bias: Option<Tensor>,
        output_mask: Vec<bool>,
        grad_input_out: Option<Out>,
        grad_weight_out: Option<Out>,
        grad_bias_out: Option<Out>,
    ) {
        let statistics = [Some(&mean), Some(&rstd)];
        let width = check_operands(&input, &normalized_shape, [weight.as_ref(), bias.as_ref()], statistics)?;
        grad_out.require_like(&input)?;
        require!(output_mask.len() == 3, "output_mask has {} entries, not 3", output_mask.len());
        let wanted = |index: usize, out: Option<Out>| match out {
            None if output_mask[index] => {
                Err(Error::new(NULL_ARGUMENT, format!("wanted output {index} is NULL")))
            }
            out => Ok(out.filter(|_| output_mask[index])),
        };
        let (dx, dweight, dbias) =
            (wanted(0, grad_input_out)?, wanted(1, grad_weight_out)?, wanted(2, grad_bias_out)?);
        dx.iter().try_for_each(|dx| dx.require_like(&input))?;
        check_operands(&input, &normalized_shape, [dweight.as_deref(), dbias.as_deref()], [None, None])?;
        Ok(kernel(move || {
            let (mut grads, mut terms) = (grad_out.read::<f32>()?, input.read::<f32>()?);
            let weight = read_or_fill(&weight, 1.0, width)?;
            let statistics = mean.read::<f32>()?.into_iter().zip(rstd.read::<f32>()?);
            dbias.iter().try_for_each(|out| out.write(&column_sums(&grads, width, IS_DETERMINISTIC)))?;
            for ((grads, terms), (mean, rstd)) in
                grads.chunks_mut(width).zip(terms.chunks_mut(width)).zip(statistics)
            {
                let normalised: Vec<f32> = terms.iter().map(|x| (x - mean) * rstd).collect();
                for column in 0..width {
                    terms[column] = grads[column] * normalised[column];
                    grads[column] *= weight[column];
                }
                let shift = sum(grads, |grad| grad) / width as f32;
                let projection = dot(grads, &normalised) / width as f32;
                for (grad, x) in grads.iter_mut().zip(normalised) {
                    *grad = (*grad - shift - x * projection) * rstd;
                }
            }
            dweight.iter().try_for_each(|out| out.write(&column_sums(&terms, width, IS_DETERMINISTIC)))?;
            dx.iter().try_for_each(|out| out.write(&grads))
        }))
    }
);

/// Returns the number of elements in a row. `parameters` are the weight and bias, or their gradients.
fn check_operands(
    input: &Tensor,
    normalized_shape: &[i64],
    parameters: [Option<&Tensor>; 2],
    statistics: [Option<&Tensor>; 2],
) -> Result<usize> {
    input.require_dtype(DType::FLOATS)?;
    let row: Vec<usize> = normalized_shape.iter().map(|&size| size as usize).collect();
    for (pair, shape) in [(statistics, &statistics_shape(input, &row)?), (parameters, &row)] {
        for tensor in pair.into_iter().flatten() {
            tensor.require_dtype(&[input.dtype(), DType::F32])?;
            tensor.require_shape(shape)?;
        }
        if let [Some(first), Some(second)] = pair {
            second.require_like(first)?;
        }
    }
    require!(!row.contains(&0), "the stand-in lacks the normalisation of empty rows");
    Ok(row.iter().product())
}
