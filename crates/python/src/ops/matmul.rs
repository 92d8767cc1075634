use backfuse_matmul::{Options, backward, forward};
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

pub fn matmul(call: &Call<'_>) -> PyResult<Outcome> {
    let (options, needs) = (Options { allow_tf32: call.option("allow_tf32")? }, call.needs());
    call.run(&["a", "b"], |ctx, [a, b], []| {
        let (out, saved) = forward(ctx, a, b, options, needs)?;
        Ok(Done::new([out]).with_simple_backward(saved, backward))
    })
}
