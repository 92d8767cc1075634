//! Hopper's kernels take the usual cases, and the portable ones all the rest. Both save the same statistics.

mod hopper;
mod portable;

use std::{f32::consts::LOG2_E, sync::Arc};

use backfuse_cuda::{Arg, Program, Specs, Stream};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{BackwardPass, Problem};

const FRAGMENTS: (&str, &str) = ("fragments.cuh", include_str!("fragments.cuh"));
const PLACES: (&str, &str) = ("places.cuh", include_str!("places.cuh"));

/// A program for each regime of this crate's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    [portable::programs(specs, dtype), hopper::programs(specs, dtype)].concat()
}

/// Returns each query's log sum in base 2 and, with a float mask, its largest exponent apart from that.
pub fn forward(ctx: &Context, stream: &Arc<Stream>, problem: &Problem<'_>, out: &Tensor) -> Result<Tensor> {
    let planes = 1 + usize::from(problem.has_bias());
    let statistics = ctx.empty(&[planes, problem.batch, problem.heads, problem.queries], DType::F32)?;
    if hopper::takes_if_long(stream, problem) {
        let gpu = stream.gpu();
        backfuse_elementwise::prepare_fill(stream, DType::F32)?;
        gpu.prepare(&hopper::forward_program(problem, false), || {
            vec![hopper::forward_program(problem, true), portable::forward_program(gpu.specs(), problem)]
        })?;
    }
    match hopper::takes(stream, problem) {
        true => hopper::forward(ctx, stream, problem, out, &statistics),
        false => portable::forward(stream, problem, out, &statistics),
    }?;
    Ok(statistics)
}

pub fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    problem: &Problem<'_>,
    pass: &BackwardPass<'_>,
) -> Result<()> {
    let [grad_q, grad_k, grad_v] = pass.grads.each_ref().map(Option::is_some);
    let suits_hopper =
        hopper::takes_if_long(stream, problem) && hopper::can_map(&pass.upstream) && (grad_k || grad_v);
    // Hopper's kernel adds up q's gradient in no fixed order.
    let is_ordered = grad_q && (problem.deterministic || stream.gpu().is_deterministic());
    if suits_hopper {
        let program = |is_split| hopper::backward_program(problem, grad_q && !is_ordered, is_split);
        stream.gpu().prepare(&program(problem.group() > 1), || {
            [&portable::backward_programs(stream.gpu().specs(), problem)[..], &[program(false)]].concat()
        })?;
    }
    if !(suits_hopper && hopper::takes(stream, problem)) {
        return portable::backward(ctx, stream, problem, pass, grad_k || grad_v).map(drop);
    }
    let expected = is_ordered.then(|| portable::backward(ctx, stream, problem, pass, false)).transpose()?;
    hopper::backward(ctx, stream, problem, pass, grad_q && !is_ordered, expected.as_ref())
}

/// What a kernel keeps a tile of, while the other side streams past.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Queries,
    Keys,
}

impl Problem<'_> {
    fn sequence_count(&self) -> usize {
        self.packed.map_or(self.batch, |packed| packed.ranges.len())
    }

    /// Of all sequences and heads, as `Place` counts them.
    fn tiles(&self, side: Side, height: usize) -> usize {
        let (heads, tokens) =
            if side == Side::Keys { (self.key_heads, self.keys) } else { (self.heads, self.queries) };
        match self.packed {
            Some(_) => heads * (tokens / height + self.sequence_count()),
            None => heads * tokens.div_ceil(height) * self.batch,
        }
    }

    /// The tokens, counted once for each head that has jobs, whose streamed inputs fill `bytes` of the cache.
    fn section(&self, side: Side, bytes: usize) -> usize {
        let tokens = bytes / ((self.size + self.value_size) * self.inputs[0].dtype().size());
        if side == Side::Queries { tokens * self.group() } else { tokens / self.group() }
    }

    /// Device code's `Problem`, with the tokens of a section and of the last one.
    fn arg(&self, stream: &Arc<Stream>, sections: [usize; 2]) -> Result<impl Arg> {
        let Problem { heads, key_heads, queries, keys, size, value_size, window, scale, .. } = *self;
        let sizes = [self.sequence_count(), heads, key_heads, queries, keys, size, value_size];
        let band = [window.before, window.after, self.is_bottom_right.into()];
        let table = Tensor::optional_address(self.packed.map(|packed| &packed.table), stream)?;
        Ok(((sizes, band), ((sections.map(|tokens| tokens.min(1 << 30)), table), [scale, scale * LOG2_E])))
    }
}

/// Device code's `Heads` for each gradient, or a null one.
fn grads_arg(stream: &Arc<Stream>, pass: &BackwardPass<'_>) -> Result<[(u64, [usize; 3]); 3]> {
    let arg = |which: usize| {
        pass.grads[which].as_ref().map_or(Ok(Default::default()), |it| it.heads_arg_mut(stream))
    };
    Ok([arg(0)?, arg(1)?, arg(2)?])
}
