use backfuse_elementwise as elementwise;
use backfuse_embed_grad_add::{self as embed, Options};
use backfuse_tensor::{DType, dims};
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

pub fn embedding(call: &Call<'_>) -> PyResult<Outcome> {
    let options = Options { padding_index: call.option("padding_index")? };
    call.run(&["table", "ids"], |ctx, [table, ids], []| {
        let ((rows, saved), shape, dtype) =
            (embed::forward(ctx, table, ids, options)?, dims(table.shape()), table.dtype());
        Ok(Done::new([rows]).with_backward(saved, move |ctx, saved, given| match given {
            [Some(upstream), Some(main_grad)] => {
                ctx.begin("embedding", main_grad).shape("main_grad", main_grad, &shape)?;
                embed::backward(ctx, saved, upstream, main_grad).map(|()| [None])
            }
            [Some(upstream), None] => {
                let grad = elementwise::full(ctx, &shape, dtype, 0.0)?;
                embed::backward(ctx, saved, upstream, &grad).map(|()| [Some(grad)])
            }
            _ => Ok([None]),
        }))
    })
}

pub fn embed_grad_add(call: &Call<'_>) -> PyResult<Outcome> {
    let options = Options { padding_index: call.option("padding_index")? };
    call.run(&["main_grad", "ids", "out_grad"], |ctx, [main_grad, ids, out_grad], []| {
        embed::embed_grad_add(ctx, main_grad, ids, out_grad, options).map(|()| Done::new([]))
    })
}

pub fn round_to_integers(call: &Call<'_>) -> PyResult<Outcome> {
    let dtype = call.dtype("dtype")?.unwrap_or(DType::I64);
    call.run(&["input"], |ctx, [input], []| {
        Ok(Done::new([elementwise::round_to_integers(ctx, input, dtype)?]))
    })
}
