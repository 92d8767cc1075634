//! The vendor's flash attention, and a composed form for what that does not take. Packed sequences go one by one.

mod composed;
mod fused;

use std::ops::Range;

use backfuse_aclnn::{Array, Queue};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{BackwardPass, Problem, Sequence};

/// Returns the fused form's statistics. The composed form needs none.
pub(crate) fn forward(
    ctx: &Context,
    queue: Queue<'_>,
    problem: &Problem<'_>,
    out: &Tensor,
) -> Result<Tensor> {
    let parts = Attention::all(queue, problem);
    let statistics = ctx.empty(&[parts.last().map_or(0, |last| last.statistics.end)], DType::F32)?;
    for part in parts {
        match (part.cleared_where_blind(out)?, part.sparsity) {
            _ if part.is_empty() => {}
            (out, Some(sparsity)) => part.fused(sparsity, &out, &queue.array(&statistics))?,
            (out, None) => part.composed(&out)?,
        }
    }
    Ok(statistics)
}

pub(crate) fn backward(queue: Queue<'_>, problem: &Problem<'_>, pass: &BackwardPass<'_>) -> Result<()> {
    let [to_q, to_k, to_v] = pass.grads.each_ref().map(Option::as_ref);
    for part in Attention::all(queue, problem) {
        let to_q = to_q.map(|grad| part.cleared_where_blind(grad)).transpose()?;
        let [to_k, to_v] = [to_k, to_v].map(|grad| grad.map(|grad| tokens(queue, grad, &part.sequence.keys)));
        let [out, upstream] =
            [&pass.out, &pass.upstream].map(|heads| tokens(queue, heads, &part.sequence.queries));
        match part.sparsity {
            _ if part.is_empty() => to_k.iter().chain(&to_v).try_for_each(|grad| grad.assign(0.0)),
            Some(sparsity) => part.fused_backward(
                sparsity,
                [&out, &upstream],
                &queue.array(pass.statistics),
                [to_q, to_k, to_v],
            ),
            None => part.composed_backward([&out, &upstream], [to_q, to_k, to_v]),
        }?;
    }
    Ok(())
}

/// The whole batch, or one packed sequence.
struct Attention<'a> {
    problem: &'a Problem<'a>,
    all_queries: Range<usize>,
    /// Without the queries whose window holds no key: the vendor promises nothing for those.
    sequence: Sequence,
    /// q, k and v.
    inputs: [Array<'a>; 3],
    mask: Option<Array<'a>>,
    /// If the fused form takes it.
    sparsity: Option<fused::Sparsity>,
    /// Its part of the statistics.
    statistics: Range<usize>,
}

impl<'a> Attention<'a> {
    fn all(queue: Queue<'a>, problem: &'a Problem<'a>) -> Vec<Attention<'a>> {
        let sequences = match problem.packed {
            Some(_) => problem.sequences(),
            None => vec![problem.sequence(0, [0..problem.queries, 0..problem.keys])],
        };
        let mut end = 0;
        let part = |sequence| {
            let part = Attention::new(queue, problem, sequence, end);
            end = part.statistics.end;
            part
        };
        sequences.into_iter().map(part).collect()
    }

    fn new(queue: Queue<'a>, problem: &'a Problem<'a>, whole: Sequence, first_statistic: usize) -> Self {
        let (seeing, all_queries) = (whole.queries_for(&(0..whole.keys.len())), whole.queries.clone());
        let sequence = Sequence {
            queries: all_queries.start + seeing.start..all_queries.start + seeing.end,
            low: whole.low + seeing.start as isize,
            high: whole.high + seeing.start as isize,
            ..whole
        };
        let (Sequence { queries, keys, .. }, [q, k, v]) = (&sequence, &problem.inputs);
        let inputs = [tokens(queue, q, queries), tokens(queue, k, keys), tokens(queue, v, keys)];
        let mask =
            problem.mask.as_ref().map(|mask| tokens(queue, mask, queries).narrow(3, keys.start, keys.len()));
        let sparsity = fused::Sparsity::of(problem, &sequence);
        let count = sparsity.map_or(0, |_| fused::statistics_shape(problem, &sequence).iter().product());
        let statistics = first_statistic..first_statistic + count;
        Attention { problem, all_queries, sequence, inputs, mask, sparsity, statistics }
    }

    fn is_empty(&self) -> bool {
        self.sequence.queries.is_empty()
    }

    /// Returns the rest.
    fn cleared_where_blind(&self, out: &Tensor) -> Result<Array<'a>> {
        let (queue, all, seeing) = (self.inputs[0].queue(), &self.all_queries, &self.sequence.queries);
        for blind in [all.start..seeing.start, seeing.end..all.end] {
            tokens(queue, out, &blind).assign(0.0)?;
        }
        Ok(tokens(queue, out, seeing))
    }
}

fn tokens<'a>(queue: Queue<'a>, heads: &Tensor, range: &Range<usize>) -> Array<'a> {
    queue.array(heads).narrow(2, range.start, range.len())
}

/// Whether the window hides a key before any query's own place, and whether it hides one after.
fn hiding_sides(sequence: &Sequence) -> [bool; 2] {
    [sequence.queries.len() as isize - 1 + sequence.low > 0, sequence.high < sequence.keys.len() as isize - 1]
}
