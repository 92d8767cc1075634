use backfuse_embed_grad_add::{Options, Saved, backward, forward};
use backfuse_tensor::{Result, Tensor};

use crate::{Gradient, Var, apply};

super::saved_state!(Saved);

/// The rows of `table [vocabulary, width]` that `ids` name. Their gradient is added straight into the table's.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let table = Var::from_slice(&[1.0f32, 2.0, 3.0], &[3, 1], Cpu)?.trainable()?;
/// let rows = embedding(&table, &Tensor::from_slice(&[2, 0, 2], &[3], Cpu)?)?;
/// assert_eq!(rows.value().to_f32_vec()?, [3.0, 1.0, 3.0]);
/// rows.sum()?.backward()?;
/// assert_eq!(table.grad().unwrap().to_f32_vec()?, [1.0, 0.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn embedding(table: &Var, ids: &Tensor) -> Result<Var> {
    embedding_with(table, ids, Options::default())
}

/// [`embedding`] with options.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let table = Var::from_slice(&[1.0f32, 2.0, 3.0], &[3, 1], Cpu)?.trainable()?;
/// let ids = Tensor::from_slice(&[2, 0, 2], &[3], Cpu)?;
/// embedding_with(&table, &ids, EmbeddingOptions { padding_index: Some(0) })?.sum()?.backward()?;
/// assert_eq!(table.grad().unwrap().to_f32_vec()?, [0.0, 0.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn embedding_with(table: &Var, ids: &Tensor, options: Options) -> Result<Var> {
    apply(
        "embedding",
        [table],
        |ctx, [table], _| forward(ctx, table, ids, options),
        |_, saved, upstream, _| {
            let (saved, upstream) = (saved.clone(), upstream.clone());
            Ok([Some(Gradient::AddInto(Box::new(move |ctx, total| backward(ctx, &saved, &upstream, total))))])
        },
    )
}
