use backfuse_embed_grad_add::{Options, Saved, backward, forward};
use backfuse_tensor::{Result, Tensor};

use crate::{Gradient, Var, apply};

super::saved_state!(Saved);

/// The rows of `table [vocabulary, width]` that `ids` name. Their gradient is added straight into the table's.
pub fn embedding(table: &Var, ids: &Tensor) -> Result<Var> {
    embedding_with(table, ids, Options::default())
}

/// [`embedding`] with options.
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
