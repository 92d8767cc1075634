//! The vendor's flash attention, and a composed form for what that does not take.

mod composed;
mod fused;

use backfuse_aclnn::{Array, Queue};
use backfuse_tensor::{Result, Tensor};

use crate::{BackwardPass, Problem};

/// Each query's largest score and its sum, eight times over. The composed form needs neither.
pub(crate) fn statistics_shape(problem: &Problem) -> [usize; 5] {
    [
        if fused::takes(problem) { 2 } else { 0 },
        problem.batch,
        problem.heads,
        problem.queries - blind(problem),
        8,
    ]
}

pub(crate) fn forward(queue: Queue<'_>, problem: &Problem, out: &Tensor, statistics: &Tensor) -> Result<()> {
    let (attention, out) = (Attention::new(queue, problem), cleared_where_blind(queue, problem, out)?);
    if fused::takes(problem) {
        attention.fused(&out, &queue.array(statistics))
    } else {
        attention.composed(&out)
    }
}

pub(crate) fn backward(queue: Queue<'_>, problem: &Problem, pass: &BackwardPass<'_>) -> Result<()> {
    let (attention, [to_q, to_k, to_v]) =
        (Attention::new(queue, problem), pass.grads.each_ref().map(Option::as_ref));
    let to_q = to_q.map(|grad| cleared_where_blind(queue, problem, grad)).transpose()?;
    let (grads, [out, upstream]) = (
        [to_q, queue.optional(to_k), queue.optional(to_v)],
        [&pass.out, &pass.upstream].map(|tensor| seeing(queue, problem, tensor)),
    );
    match fused::takes(problem) {
        true => attention.fused_backward([&out, &upstream], &queue.array(pass.log_sums), grads),
        false => attention.composed_backward([&out, &upstream], grads),
    }
}

/// Of the queries that see a key: the vendor promises nothing for the others.
struct Attention<'a> {
    problem: &'a Problem,
    /// q, k and v.
    inputs: [Array<'a>; 3],
    /// Query `i` sees key `j` if `j <= i + reach`, or sees them all.
    reach: Option<usize>,
}

impl<'a> Attention<'a> {
    fn new(queue: Queue<'a>, problem: &'a Problem) -> Attention<'a> {
        let [q, k, v] = &problem.inputs;
        let reach = Some(problem.reach.max(0) as usize).filter(|reach| reach + 1 < problem.keys);
        Attention { problem, inputs: [seeing(queue, problem, q), queue.array(k), queue.array(v)], reach }
    }
}

/// The number of queries, which come first, that see no key.
fn blind(problem: &Problem) -> usize {
    (-problem.reach).max(0) as usize
}

fn seeing<'a>(queue: Queue<'a>, problem: &Problem, queries: &Tensor) -> Array<'a> {
    queue.array(queries).narrow(2, blind(problem), problem.queries - blind(problem))
}

/// Returns the rest.
fn cleared_where_blind<'a>(queue: Queue<'a>, problem: &Problem, out: &Tensor) -> Result<Array<'a>> {
    queue.array(out).narrow(2, 0, blind(problem)).assign(0.0).map(|()| seeing(queue, problem, out))
}
