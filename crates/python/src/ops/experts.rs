use std::sync::Arc;

use backfuse_matmul::grouped::{self, Groups};
use backfuse_moe::{
    dispatch::{self, Dispatch},
    route,
};
use pyo3::prelude::*;

use crate::call::{Call, Done, Outcome};

pub fn route(call: &Call<'_>) -> PyResult<Outcome> {
    let options = route::Options { top_k: call.option("top_k")?, renormalise: call.option("renormalise")? };
    call.run(&["logits"], |ctx, [logits], []| {
        let (results, saved) = route::forward(ctx, logits, options)?;
        let backward = |ctx: &_, saved: &_, upstream: &_| Ok([Some(route::backward(ctx, saved, upstream)?)]);
        Ok(Done::new(results).with_simple_backward(saved, backward))
    })
}

pub fn dispatch(call: &Call<'_>) -> PyResult<Outcome> {
    let experts = call.option("experts")?;
    call.run(&["chosen"], |_, [chosen], []| {
        let dispatch = Dispatch::new(chosen, experts)?;
        Ok(Done::new([dispatch.offsets.clone(), dispatch.experts.clone()]).with_object(dispatch))
    })
}

fn given_dispatch(call: &Call<'_>) -> PyResult<Arc<Dispatch>> {
    call.object("dispatch")?.ok_or_else(|| call.refusal("dispatch", "None", "a Dispatch"))
}

pub fn permute_tokens(call: &Call<'_>) -> PyResult<Outcome> {
    let dispatch = given_dispatch(call)?;
    call.run(&["x"], |ctx, [x], []| {
        Ok(Done::new([dispatch::permute(ctx, x, &dispatch)?])
            .with_simple_backward(dispatch, |ctx, dispatch, upstream| {
                Ok([Some(dispatch::permute_backward(ctx, dispatch, upstream)?)])
            }))
    })
}

pub fn grouped_matmul(call: &Call<'_>) -> PyResult<Outcome> {
    let (are_counts, needs): (bool, _) = (call.option("are_counts")?, call.needs());
    call.run(&["x", "weight", "groups"], |ctx, [x, weight, groups], []| {
        let groups = if are_counts { Groups::Counts(groups) } else { Groups::Offsets(groups) };
        let (out, saved) = grouped::forward(ctx, x, weight, groups, needs)?;
        Ok(Done::new([out]).with_simple_backward(saved, grouped::backward))
    })
}

pub fn unpermute_tokens(call: &Call<'_>) -> PyResult<Outcome> {
    let (dispatch, needs) = (given_dispatch(call)?, call.needs());
    call.run(&["rows", "weights"], |ctx, [rows, weights], []| {
        let (out, saved) = dispatch::unpermute(ctx, rows, weights, &dispatch, needs)?;
        Ok(Done::new([out]).with_simple_backward(saved, dispatch::unpermute_backward))
    })
}
