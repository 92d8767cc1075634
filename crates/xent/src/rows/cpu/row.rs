//! A row is read once, in chunks that fit the first-level cache. Each chunk's exponentials are kept against
//! the largest logit so far, and rescaled as the gradient is written. An option adds a loop over the chunk.

use std::f32::consts::LOG2_E;

use backfuse_cpu::{
    Floats, FloatsMut,
    simd::{Block, Simd, Vectors, Wide},
};
use backfuse_tensor::DType;

use crate::rows::summary::{Formula, Slopes, Summary};

pub const CHUNK: usize = 1024;

/// A thread's scratch, which holds the whole row if something is to be written, and otherwise a chunk.
pub struct Row<'a, S: Simd> {
    pub vectors: Vectors<S>,
    pub formula: Formula,
    pub has_entropy: bool,
    pub weights: Option<&'a [f32]>,
    /// `exp(logit - base)`, with each chunk's own base; 0 for the target.
    pub terms: &'a mut [f32],
    pub bases: &'a mut [f32],
    /// After the cap. This and `shares` are empty if no option needs them.
    pub logits: &'a mut [f32],
    pub shares: &'a mut [f32],
}

impl<S: Simd> Row<'_, S> {
    #[inline(always)]
    pub fn scan(
        &mut self,
        logits: Floats<'_>,
        target: Option<usize>,
        soft: Option<Floats<'_>>,
        predicts: bool,
    ) -> Summary {
        let (vectors, formula, classes, mut row) =
            (self.vectors, self.formula, logits.count(), Summary::EMPTY);
        for (index, start) in (0..classes).step_by(CHUNK).enumerate() {
            let (given, at) = (
                logits.slice(start..classes.min(start + CHUNK)),
                if self.terms.len() < classes { 0 } else { start },
            );
            let (len, mut chunk) = (given.count(), given);
            if !self.logits.is_empty() {
                chunk = copy_capped(vectors, given, formula.cap, &mut self.logits[at..at + len]);
            }
            let target = target.and_then(|target| target.checked_sub(start)).filter(|&target| target < len);
            let mut largest = vectors.splat(row.max);
            vectors.blocks(
                len,
                #[inline(always)]
                |block| largest = largest.max(block.load_or(chunk, f32::MIN)),
            );
            let mut part = Summary {
                max: largest.largest(),
                target: target.map_or(0.0, |at| chunk.get(at)),
                ..Summary::EMPTY
            };
            self.bases[index] = part.max;

            if formula.use_softmax {
                let terms = &mut self.terms[at..at + len];
                part.others =
                    exponentiate(vectors, [given, chunk], part.max, formula.sharpness, target, terms);
                if self.has_entropy {
                    part.likely_gaps = weighted_gaps(vectors, terms, chunk, Some(part.max))[1];
                }
            }
            if !self.shares.is_empty() {
                let (shares, weights) =
                    (&mut self.shares[at..at + len], self.weights.map(|all| &all[start..]));
                share_out(vectors, &formula, weights, soft.map(|all| all.skip(start)), shares);
                target.into_iter().for_each(|target| shares[target] = 0.0);
                [part.shares, part.shared_gaps] =
                    weighted_gaps(vectors, shares, chunk, formula.use_softmax.then_some(part.max));
            }
            if predicts && part.max > row.max {
                part.best = (start + first_equal(vectors, chunk, part.max)) as i32;
            }
            row = if start == 0 { part } else { formula.merge(row, part) };
        }
        row
    }

    #[inline(always)]
    pub fn write_softmax(&self, row: &Summary, total: f32, target: Option<usize>, mut out: FloatsMut<'_>) {
        let classes = out.read().count();
        for (start, base) in (0..classes).step_by(CHUNK).zip(&*self.bases) {
            let (part, factor) = (start..classes.min(start + CHUNK), (base - row.max).exp() / total);
            self.vectors.convert(self.terms[part.clone()].into(), factor, &mut out.slice(part));
        }
        target.into_iter().for_each(|target| out.set(target, (row.target - row.max).exp() / total));
    }

    /// The gradient, times `upstream` just as a stored one would be. `next` is the row that will be read next.
    #[inline(always)]
    pub fn write_gradient(
        &self,
        row: &Summary,
        slopes: &Slopes,
        target: Option<usize>,
        upstream: Option<f32>,
        out: &mut FloatsMut<'_>,
        next: Option<Floats<'_>>,
    ) {
        let (vectors, formula, classes) = (self.vectors, self.formula, out.read().count());
        let has_options = !self.logits.is_empty() || !self.shares.is_empty();
        for (start, base) in (0..classes).step_by(CHUNK).zip(&*self.bases) {
            let (terms, shrink) = (&self.terms[start..], formula.shrink(row.max - base));
            let (out, next) =
                (out.slice(start..classes.min(start + CHUNK)), next.map(|next| next.skip(start)));
            if !has_options {
                let factor = shrink * slopes.term;
                write(
                    vectors,
                    upstream,
                    out,
                    next,
                    #[inline(always)]
                    |block| block.load(terms) * factor,
                );
                continue;
            }
            let (logits, shares) = (
                self.logits.get(start..).filter(|rest| !rest.is_empty()),
                self.shares.get(start..).filter(|rest| !rest.is_empty()),
            );
            write(
                vectors,
                upstream,
                out,
                next,
                #[inline(always)]
                |block| {
                    let zero = vectors.splat(0.0);
                    let logit = if let Some(logits) = logits { block.load(logits) } else { zero };
                    let share = if let Some(shares) = shares { block.load(shares) } else { zero };
                    if !formula.use_softmax {
                        return share.if_equal(zero, zero, share / logit * -slopes.share);
                    }
                    let term = block.load(terms) * shrink;
                    let mut gradient = term * slopes.term - share * slopes.share;
                    if self.has_entropy {
                        gradient += term.if_equal(zero, zero, term * (vectors.splat(row.max) - logit))
                            * slopes.term_gap;
                    }
                    let Some(cap) = formula.cap else { return gradient };
                    let ratio = logit / cap;
                    gradient * (vectors.splat(1.0) - ratio * ratio)
                },
            );
        }
        if let Some(target) = target {
            let gradient = slopes.target * formula.cap.map_or(1.0, |cap| 1.0 - (row.target / cap).powi(2));
            write(
                vectors,
                upstream,
                out.slice(target..target + 1),
                None,
                #[inline(always)]
                |_| vectors.splat(gradient),
            );
        }
    }
}

#[inline(always)]
fn copy_capped<'a, S: Simd>(
    vectors: Vectors<S>,
    logits: Floats<'_>,
    cap: Option<f32>,
    copy: &'a mut [f32],
) -> Floats<'a> {
    vectors.blocks(
        copy.len(),
        #[inline(always)]
        |block| {
            let logit = block.load(logits);
            block.keep(copy, if let Some(cap) = cap { (logit * cap.recip()).tanh() * cap } else { logit });
        },
    );
    Floats::from(&*copy)
}

/// Fills `terms`, and returns their sum. `given` is where `chunk` came from.
#[inline(always)]
fn exponentiate<S: Simd>(
    vectors: Vectors<S>,
    [given, chunk]: [Floats<'_>; 2],
    base: f32,
    sharpness: f32,
    target: Option<usize>,
    terms: &mut [f32],
) -> f32 {
    let (target, ahead, mut sum) =
        (target.unwrap_or(usize::MAX), 2 * CHUNK * given.dtype().size(), vectors.splat(0.0));
    vectors.blocks(
        chunk.count(),
        #[inline(always)]
        |block| {
            block.prefetch(given, ahead);
            let mut term = ((block.load_or(chunk, f32::NEG_INFINITY) - base) * (LOG2_E * sharpness)).exp2();
            let target_lane = target.wrapping_sub(block.start);
            if target_lane < block.len {
                term = vectors.lane_numbers().if_equal(
                    vectors.splat(target_lane as f32),
                    vectors.splat(0.0),
                    term,
                );
            }
            block.keep(terms, term);
            sum += term;
        },
    );
    sum.sum()
}

#[inline(always)]
fn share_out<S: Simd>(
    vectors: Vectors<S>,
    formula: &Formula,
    weights: Option<&[f32]>,
    soft: Option<Floats<'_>>,
    shares: &mut [f32],
) {
    vectors.blocks(
        shares.len(),
        #[inline(always)]
        |block| {
            let mut share = vectors.splat(formula.even);
            if let Some(soft) = soft {
                block.prefetch(soft, 2 * CHUNK * soft.dtype().size());
                share = block.load(soft).mul_add(vectors.splat(formula.given), share);
            }
            block.keep(shares, if let Some(weights) = weights { share * block.load(weights) } else { share });
        },
    );
}

/// The sum of `factors`, and of each times its class's gap. Without a `max`, the chunk holds probabilities,
/// whose gap is minus their logarithm. A factor of 0 adds nothing, even to an infinite gap.
#[inline(always)]
fn weighted_gaps<S: Simd>(
    vectors: Vectors<S>,
    factors: &[f32],
    chunk: Floats<'_>,
    max: Option<f32>,
) -> [f32; 2] {
    let zero = vectors.splat(0.0);
    let (mut sum, mut gaps) = (zero, zero);
    vectors.blocks(
        factors.len(),
        #[inline(always)]
        |block| {
            let (factor, value) = (block.load(factors), block.load(chunk));
            let gap = if let Some(max) = max { vectors.splat(max) - value } else { zero - value.ln() };
            sum += factor;
            gaps += factor.if_equal(zero, zero, factor * gap);
        },
    );
    [sum.sum(), gaps.sum()]
}

/// The first position of `value`, or the last position if it is not there.
#[inline(always)]
fn first_equal<S: Simd>(vectors: Vectors<S>, chunk: Floats<'_>, value: f32) -> usize {
    let mut negated = vectors.splat(1.0 - chunk.count() as f32);
    vectors.blocks(
        chunk.count(),
        #[inline(always)]
        |block| {
            let positions = vectors.splat(-(block.start as f32)) - vectors.lane_numbers();
            negated = negated.max(block.load(chunk).if_equal(vectors.splat(value), positions, negated));
        },
    );
    -negated.largest() as usize
}

#[inline(always)]
fn write<S: Simd>(
    vectors: Vectors<S>,
    upstream: Option<f32>,
    mut out: FloatsMut<'_>,
    next: Option<Floats<'_>>,
    gradient: impl Fn(Block<S>) -> Wide<S>,
) {
    let stored_as = if out.read().dtype() == DType::Bf16 { DType::Bf16 } else { DType::F32 };
    vectors.output_blocks(
        &mut out,
        #[inline(always)]
        |block, out| {
            // Reading the next row now keeps memory busy in both directions.
            if let Some(next) = next {
                block.prefetch(next, 0);
            }
            let mut gradient = gradient(block);
            if let Some(upstream) = upstream {
                gradient = vectors.round(gradient, stored_as) * upstream;
            }
            block.emit(out, gradient);
        },
    );
}
