use backfuse_embed_grad_add::{Saved, backward, forward};
use backfuse_tensor::{Result, Tensor};

use crate::{Gradient, Var, apply};

super::saved_state!(Saved);

/// The rows of `table [vocabulary, width]` that `ids` name. Their gradient is added straight into the table's.
pub fn embedding(table: &Var, ids: &Tensor) -> Result<Var> {
    apply(
        "embedding",
        [table],
        |ctx, [table], _| forward(ctx, table, ids),
        |_, saved, upstream, _| {
            let (saved, upstream) = (saved.clone(), upstream.clone());
            Ok([Some(Gradient::AddInto(Box::new(move |ctx, total| backward(ctx, &saved, &upstream, total))))])
        },
    )
}
