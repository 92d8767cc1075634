use backfuse_cpu::{
    FloatsMut, Matrix,
    parallel::{self, if_wanted},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Reader, Result};

use super::{MOST_CHOSEN, MOST_EXPERTS, Options, Pass};

pub(super) fn run(pass: &Pass) -> Result<()> {
    let (logits, options, mut out) = (pass.logits.read()?, pass.options, pass.out.write()?);
    let (logits, top_k) = (logits.matrix(), options.top_k);
    let (upstream, given, mut chosen) = match &pass.upstream {
        Some(upstream) => (Some(upstream.read()?), Some(pass.experts.read()?), None),
        None => (None, None, Some(pass.experts.write()?)),
    };
    let backward = upstream.as_ref().map(Reader::matrix).zip(given.as_ref().map(Reader::elements));
    let (work, width) = (logits.cols * top_k, if backward.is_some() { logits.cols } else { top_k });
    let height = parallel::rows_per_task(work);
    let experts = if_wanted(chosen.as_mut().map(|all| all.elements().chunks_mut(height * top_k)));
    let tasks = out.floats().chunks(height * width).zip(experts).enumerate();
    parallel::for_each(parallel::workers(logits.rows * work), tasks, |(task, (out, experts))| {
        simd::run(
            Stores::Cached,
            Task { logits, backward, options, first: task * height, width, out, experts },
        );
    });
    Ok(())
}

struct Task<'a> {
    logits: Matrix<'a>,
    /// The upstream gradient, and the experts that forward chose.
    backward: Option<(Matrix<'a>, &'a [i32])>,
    options: Options,
    first: usize,
    /// Of `out`'s rows.
    width: usize,
    out: FloatsMut<'a>,
    experts: Option<&'a mut [i32]>,
}

/// With a negative number's other bits flipped, floats order as integers do. Adding 0 turns -0 into 0.
#[inline(always)]
fn rank(logit: f32) -> i32 {
    let bits = if logit.is_nan() { i32::MAX } else { (logit + 0.0).to_bits() as i32 };
    bits ^ (bits >> 31 & i32::MAX)
}

/// The first place of the best rank, which is then the worst. It has no branch to mispredict.
#[inline(always)]
fn take_best(ranks: &mut [i32]) -> usize {
    let (mut best, mut first) = (i32::MIN, u32::MAX);
    for &rank in &*ranks {
        best = best.max(rank);
    }
    for (place, &rank) in ranks.iter().enumerate() {
        first = first.min(place as u32 | u32::from(rank != best).wrapping_neg());
    }
    let first = first as usize;
    ranks[first] = i32::MIN;
    first
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let (Options { top_k, renormalise }, count) = (self.options, self.logits.cols);
        let (mut values, mut ranks) = ([0.0; MOST_EXPERTS], [0; MOST_EXPERTS]);
        let (values, ranks) = (&mut values[..count], &mut ranks[..count]);
        for (index, mut out) in self.out.chunks(self.width).enumerate() {
            let logits = self.logits.row(self.first + index);
            vectors.convert(logits, 1.0, &mut (&mut *values).into());
            for (own, &logit) in ranks.iter_mut().zip(&*values) {
                *own = rank(logit);
            }
            let (mut chosen, mut chances) = ([0; MOST_CHOSEN], [0.0; MOST_CHOSEN]);
            for slot in 0..top_k {
                chosen[slot] = match self.backward {
                    Some((_, given)) => given[(self.first + index) * top_k + slot] as usize,
                    None => take_best(ranks),
                };
                chances[slot] = values[chosen[slot]];
            }
            let (chosen, chances, largest) = (&chosen[..top_k], &mut chances[..top_k], values[chosen[0]]);
            let mut total = exponentiate(vectors, chances, largest);
            if !renormalise {
                total = exponentiate(vectors, values, largest);
            }
            chances.iter_mut().for_each(|chance| *chance /= total);

            let Some(upstream) = self.backward.map(|(all, _)| all.row(self.first + index)) else {
                vectors.convert((&*chances).into(), 1.0, &mut out);
                let experts = self.experts.iter_mut().flat_map(|all| &mut all[index * top_k..]);
                experts.zip(chosen).for_each(|(out, &expert)| *out = expert as i32);
                continue;
            };
            let expected: f32 = (0..top_k).map(|slot| chances[slot] * upstream.get(slot)).sum();
            match renormalise {
                true => out.bytes_mut().fill(0),
                false => vectors.convert((&*values).into(), -expected / total, &mut out),
            }
            (0..top_k)
                .for_each(|slot| out.set(chosen[slot], chances[slot] * (upstream.get(slot) - expected)));
        }
    }
}

/// Replaces each value by `exp(value - largest)`, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(vectors: Vectors<S>, values: &mut [f32], largest: f32) -> f32 {
    let mut total = vectors.splat(0.0);
    vectors.blocks(
        values.len(),
        #[inline(always)]
        |block| {
            let terms = (block.load_or((&*values).into(), f32::NEG_INFINITY) - largest).exp();
            block.keep(values, terms);
            total += terms;
        },
    );
    total.sum()
}
