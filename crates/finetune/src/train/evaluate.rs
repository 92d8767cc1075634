//! The loss on a corpus, without training.

use anyhow::Result;
use backfuse::{Context, Tensor, no_grad};

use super::Trainer;
use crate::{
    data::Corpus,
    model::{Loader, Model, Recompute},
};

/// The tokens that one forward pass of an evaluation takes, unless a single row is longer.
const EVALUATED_AT_ONCE: usize = 2048;

/// The mean loss over the corpus's predicted tokens, and their number. `progress` is told how many rows
/// each pass took.
pub fn evaluate(model: &Model, corpus: &Corpus, progress: impl FnMut(usize)) -> Result<(f64, usize)> {
    let (total, tokens) = total_loss(model, corpus, (0, 1), progress)?;
    Ok((total / tokens as f64, tokens))
}

impl Trainer {
    /// The mean loss over the corpus's predicted tokens. Every rank must call it, and takes a part.
    pub fn evaluate(&self, corpus: &Corpus) -> Result<f64> {
        let (total, tokens) = total_loss(&self.model, corpus, self.place(), |_| {})?;
        let Some(group) = &self.group else { return Ok(total / tokens as f64) };
        let own = Tensor::from_slice(&[total as f32, tokens as f32], &[2], self.device())?;
        let sums = group.all_reduce(&Context::current(self.device())?, &own)?.to_vec::<f32>()?;
        Ok(f64::from(sums[0] / sums[1]))
    }
}

fn total_loss(
    model: &Model,
    corpus: &Corpus,
    (rank, ranks): (usize, usize),
    mut progress: impl FnMut(usize),
) -> Result<(f64, usize)> {
    let per_batch = (EVALUATED_AT_ONCE / corpus.batch(0..0).shape[1]).max(1);
    let (mut total, mut tokens, mut loader) = (0.0, 0, Loader::default());
    for first in (0..corpus.rows()).step_by(per_batch).skip(rank).step_by(ranks) {
        let batch = corpus.batch(first..corpus.rows().min(first + per_batch));
        let loss = no_grad(|| model.loss_of(&loader.load(model, &batch)?, None, Recompute::None))?;
        total += f64::from(loss.item()?) * batch.tokens() as f64;
        tokens += batch.tokens();
        progress(batch.shape[0]);
    }
    Ok((total, tokens))
}
