use backfuse_rope::{Options, Pairing, Tables, backward, forward};
use candle_core::{Result, Tensor};

use crate::{
    Array,
    call::{
        Call,
        Input::{Constant, Differentiable},
    },
};

/// Rotates `x [batch, heads, tokens, size]` by half rotation, as `candle_nn::rotary_emb::rope`. The tables are
/// `[positions, size / 2]` or `[batch, positions, size / 2]`, and their first `tokens` positions are used.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rope_with(x, cos, sin, Options::default())
}

/// As [`rope`], turning neighbours together, as `candle_nn::rotary_emb::rope_i`.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rope_with(x, cos, sin, Options { pairing: Pairing::Interleaved, ..Options::default() })
}

/// As [`rope`], for `x [batch, tokens, heads, size]`, as `candle_nn::rotary_emb::rope_thd`.
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rope_with(x, cos, sin, Options { tokens_first: true, ..Options::default() })
}

/// [`rope`] with options. By default the whole head turns, and `in_place` is ignored. The result lies in memory
/// as `x` does.
pub fn rope_with(x: &Tensor, cos: &Tensor, sin: &Tensor, options: Options) -> Result<Tensor> {
    let options = Options { rotary: options.rotary.or(Some(super::width(x))), in_place: false, ..options };
    let (token_axis, head_axis) = if options.tokens_first { (3, 2) } else { (2, 3) };
    let (inputs, needs) =
        ([Differentiable("x", x), Constant("cos", cos), Constant("sin", sin)], x.track_op());
    let (call, ([out, _], saved)) = Call::forward("rope", inputs, x.elem_count(), |ctx, [x, cos, sin]| {
        let tokens = x.rank().checked_sub(token_axis).map_or(0, |axis| x.shape()[axis]);
        let used = |table| {
            if matches!(Array::rank(table), 2 | 3) { at_most(table, 2, tokens) } else { Ok(table.clone()) }
        };
        let tables = Tables { cos: used(cos)?, sin: used(sin)? };
        // The library turns q and k together, so `x` goes with a k that has no heads.
        forward(ctx, [x, &at_most(x, head_axis, 0)?], None, &tables, options, [needs, false, false, false])
    })?;
    call.output(out, [x], move |ctx, upstream| {
        backward(ctx, &saved, [Some(upstream), None], [false; 2]).map(|[x, ..]| [x])
    })
}

/// Cuts an axis, counted from 1 at the end, to `len`. A shape that does not fit is left for the op to refuse.
fn at_most(array: &Array, from_end: usize, len: usize) -> backfuse_tensor::Result<Array> {
    match array.rank().checked_sub(from_end) {
        Some(axis) => array.narrow(axis, 0, len.min(array.shape()[axis])),
        None => Ok(array.clone()),
    }
}
