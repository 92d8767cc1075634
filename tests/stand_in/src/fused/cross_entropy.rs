//! Cross entropy per row. The z-loss arguments are accepted and ignored, as on the device.

use super::sum::{dot, sum};
use super::{read_or_fill, require_non_empty};
use crate::op::*;

/// Each core keeps a few values per row in its own small memory, and nothing checks that they fit.
const MAX_ROWS: usize = 200_000;

operator!(
    fn aclnnCrossEntropyLoss(
        input: Tensor,
        target: Tensor,
        weight: Option<Tensor>,
        reduction: String,
        ignore_index: i64,
        label_smoothing: f64,
        _z_loss_scale: f64,
        _return_z_loss: bool,
        loss_out: Out,
        log_prob_out: Out,
        z_loss_out: Out,
        lse_out: Out,
    ) {
        let labels = Labels::new(&input, target, weight, &reduction, &loss_out)?;
        require!(
            (0.0..=1.0).contains(&label_smoothing),
            "label smoothing {label_smoothing} is not in [0, 1]"
        );
        log_prob_out.require_like(&input)?;
        z_loss_out.require_like(&loss_out)?;
        lse_out.require_like(&loss_out)?;
        let smoothing = label_smoothing as f32;
        Ok(kernel(move || {
            let (mut values, weights, mut losses) = (input.read::<f32>()?, labels.weights()?, Vec::new());
            for (row, label) in values.chunks_mut(labels.classes).zip(labels.read(ignore_index)?) {
                // Adding the maximum back first costs precision when the logits are far from zero.
                let max = row.iter().copied().fold(f32::MIN, f32::max);
                let log_sum = sum(row, |logit| (logit - max).exp()).ln() + max;
                row.iter_mut().for_each(|logit| *logit -= log_sum);
                losses.push(label.map_or(0.0, |label| {
                    let uniform = if smoothing > 0.0 { dot(row, &weights) / row.len() as f32 } else { 0.0 };
                    (smoothing - 1.0) * (row[label] * weights[label]) - smoothing * uniform
                }));
            }
            loss_out.write(&losses)?;
            log_prob_out.write(&values)
        }))
    }

    fn aclnnCrossEntropyLossGrad(
        grad_loss: Tensor,
        log_prob: Tensor,
        target: Tensor,
        weight: Option<Tensor>,
        _grad_z_loss: Option<Tensor>,
        _lse: Option<Tensor>,
        reduction: String,
        ignore_index: i64,
        label_smoothing: f64,
        _z_loss_scale: f64,
        out: Out,
    ) {
        let labels = Labels::new(&log_prob, target, weight, &reduction, &grad_loss)?;
        require!(label_smoothing == 0.0, "the gradient has no label smoothing, but got {label_smoothing}");
        out.require_like(&log_prob)?;
        Ok(kernel(move || {
            let (mut values, weights) = (log_prob.read::<f32>()?, labels.weights()?);
            let rows = values.chunks_mut(labels.classes).zip(labels.read(ignore_index)?);
            for ((row, label), grad) in rows.zip(grad_loss.read::<f32>()?) {
                let scale = grad * label.map_or(0.0, |label| weights[label]);
                row.iter_mut().for_each(|value| *value = value.exp() * scale);
                if let Some(label) = label {
                    row[label] -= scale;
                }
            }
            out.write(&values)
        }))
    }
);

struct Labels {
    target: Tensor,
    weight: Option<Tensor>,
    classes: usize,
}

impl Labels {
    /// Checks what both directions share. `loss` is the loss or its gradient.
    fn new(
        scores: &Tensor,
        target: Tensor,
        weight: Option<Tensor>,
        reduction: &str,
        loss: &Tensor,
    ) -> Result<Self> {
        require!(reduction == "none", "the stand-in lacks the reduction {reduction:?}");
        let [rows, classes] = scores.dims()?;
        scores.require_dtype(DType::FLOATS)?;
        require_non_empty(scores)?;
        require!(rows <= MAX_ROWS, "{rows} rows are more than {MAX_ROWS}");
        target.require_dtype(&[DType::I64])?;
        target.require_shape(&[rows])?;
        loss.require_dtype(&[scores.dtype()])?;
        loss.require_shape(&[rows])?;
        if let Some(weight) = &weight {
            weight.require_dtype(&[DType::F32])?;
            weight.require_shape(&[classes])?;
        }
        Ok(Self { target, weight, classes })
    }

    /// `None` for an ignored row. The device indexes with a label before it asks whether it is ignored.
    fn read(&self, ignore_index: i64) -> Result<Vec<Option<usize>>> {
        let check = |label: i64| {
            require!(
                (0..self.classes as i64).contains(&label),
                "label {label} is not in [0, {})",
                self.classes
            );
            Ok((label != ignore_index).then_some(label as usize))
        };
        self.target.read()?.into_iter().map(check).collect()
    }

    fn weights(&self) -> Result<Vec<f32>> {
        read_or_fill(&self.weight, 1.0, self.classes)
    }
}
