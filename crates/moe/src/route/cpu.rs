use backfuse_cpu::{
    FloatsMut, Matrix,
    parallel::{self, if_wanted},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Reader, Result, Tensor};

use super::{MOST_CHOSEN, MOST_EXPERTS, Options, Pass};

pub(super) fn run(pass: &Pass) -> Result<()> {
    let (logits, upstream) = (pass.logits.read()?, pass.upstream.as_ref().map(Tensor::read).transpose()?);
    let (logits, upstream, options) = (logits.matrix(), upstream.as_ref().map(Reader::matrix), pass.options);
    let (mut out, mut experts) = (pass.out.write()?, pass.experts.as_ref().map(Tensor::write).transpose()?);
    let (work, width) =
        (logits.cols * options.top_k, if upstream.is_some() { logits.cols } else { options.top_k });
    let height = parallel::rows_per_task(work);
    let experts = if_wanted(experts.as_mut().map(|all| all.elements().chunks_mut(height * options.top_k)));
    let tasks = out.floats().chunks(height * width).zip(experts).enumerate();
    parallel::for_each(parallel::workers(logits.rows * work), tasks, |(task, (out, experts))| {
        simd::run(
            Stores::Cached,
            Task { logits, upstream, options, first: task * height, width, out, experts },
        );
    });
    Ok(())
}

struct Task<'a> {
    logits: Matrix<'a>,
    upstream: Option<Matrix<'a>>,
    options: Options,
    first: usize,
    /// Of `out`'s rows.
    width: usize,
    out: FloatsMut<'a>,
    experts: Option<&'a mut [i32]>,
}

/// Larger for a better expert, and never the same for two.
#[inline(always)]
fn rank(logit: f32, expert: usize) -> i64 {
    // With a negative number's other bits flipped, floats order as integers do. Adding 0 turns -0 into 0.
    let bits = if logit.is_nan() { i32::MAX } else { (logit + 0.0).to_bits() as i32 };
    i64::from(bits ^ (bits >> 31 & i32::MAX)) << 32 | i64::from(!(expert as u32))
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
            (0..count).for_each(|expert| ranks[expert] = rank(values[expert], expert));
            // Each round takes the best rank below the last, without a branch to mispredict.
            let (mut chosen, mut chances, mut last) = ([0; MOST_CHOSEN], [0.0; MOST_CHOSEN], None);
            for slot in 0..top_k {
                let bound = last.map_or(i64::MAX, |last: i64| last - 1);
                let best = ranks
                    .iter()
                    .fold(i64::MIN, |best, &rank| best.max(if rank <= bound { rank } else { i64::MIN }));
                (chosen[slot], last) = (!(best as u32) as usize, Some(best));
                chances[slot] = values[chosen[slot]];
            }
            let (chosen, chances, largest) = (&chosen[..top_k], &mut chances[..top_k], values[chosen[0]]);
            let mut total = exponentiate(vectors, chances, largest);
            if !renormalise {
                total = exponentiate(vectors, values, largest);
            }
            chances.iter_mut().for_each(|chance| *chance /= total);

            let Some(upstream) = self.upstream.map(|all| all.row(self.first + index)) else {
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
