use backfuse_elementwise::full;
use backfuse_embed_grad_add::{Options, backward, forward};
use backfuse_tensor::Error;
use candle_core::{Result, Tensor};

use crate::{
    Wrap,
    call::{
        Call,
        Input::{Constant, Differentiable, Written},
    },
};

const OP: &str = "embedding";

/// The rows of `table [vocabulary, width]` that `ids [..]` name, as `candle_nn::Embedding` gives them. The gradients
/// of a repeated id are summed in f32, in a fixed order.
pub fn embedding(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    embedding_with(table, ids, Options::default())
}

/// [`embedding`] with options.
pub fn embedding_with(table: &Tensor, ids: &Tensor, options: Options) -> Result<Tensor> {
    let inputs = [Differentiable("table", table), Constant("ids", ids)];
    let (call, (rows, saved)) = Call::forward(OP, inputs, rows_len(table, ids), |ctx, [table, ids]| {
        forward(ctx, table, ids, options)
    })?;
    let (shape, dtype) = (table.shape().clone(), rows.dtype());
    call.output(rows, [table], move |ctx, upstream| {
        let grad = full(ctx, shape.dims(), dtype, 0.0)?;
        backward(ctx, &saved, upstream, &grad).map(|()| [Some(grad)])
    })
}

/// As [`embedding_with`], but backward adds the gradient into `main_grad`, as [`embed_grad_add`] does, and leaves
/// it out of candle's `GradStore`. That spares every pass over the whole table, which must be a `Var` itself.
pub fn embedding_into(table: &Tensor, ids: &Tensor, main_grad: &Tensor, options: Options) -> Result<Tensor> {
    if table.track_op() && !table.is_variable() {
        return Err(Error::argument(OP, "table", "computed from a `Var`", "a `Var` itself")).wrap();
    }
    let inputs = [Differentiable("table", table), Constant("ids", ids), Written("main_grad", main_grad)];
    let (call, ((rows, saved), main_grad)) =
        Call::forward(OP, inputs, rows_len(table, ids), |ctx, [table, ids, main_grad]| {
            Ok((forward(ctx, table, ids, options)?, main_grad.clone()))
        })?;
    call.output(rows, [table], move |ctx, upstream| {
        backward(ctx, &saved, upstream, &main_grad).map(|()| [None])
    })
}

/// `main_grad[ids[t]] += out_grad[t]` for every token, in place and outside the graph. Both may have any float
/// dtype. If an id is out of range, nothing changes.
pub fn embed_grad_add(main_grad: &Tensor, ids: &Tensor, out_grad: &Tensor, options: Options) -> Result<()> {
    let out_grad = &out_grad.detach();
    let inputs = [Written("main_grad", main_grad), Constant("ids", ids), Constant("out_grad", out_grad)];
    let added = Call::forward("embed_grad_add", inputs, 0, |ctx, [main_grad, ids, out_grad]| {
        backfuse_embed_grad_add::embed_grad_add(ctx, main_grad, ids, out_grad, options)
    });
    added.map(drop)
}

fn rows_len(table: &Tensor, ids: &Tensor) -> usize {
    ids.elem_count().saturating_mul(super::width(table))
}
