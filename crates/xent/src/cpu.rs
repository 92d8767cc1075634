//! A row is read once, in chunks that fit the first-level cache. Each chunk's exponentials are kept against
//! the largest logit so far, and rescaled as the gradient is written.

use backfuse_cpu::{
    Floats, FloatsMut, Matrix, MatrixMut, parallel,
    simd::{self, Kernel, Simd, Stores, Vectors, Wide},
};
use backfuse_tensor::{Context, DType, Error, Reader, Result, Tensor};

use crate::{OP, Pass};

const CHUNK: usize = 1024;

pub fn count_kept(target: &Tensor, classes: usize, ignore_index: i64) -> Result<usize> {
    let targets = target.read()?;
    let mut kept =
        (0..target.numel()).map(|row| (row, targets.index(row))).filter(|&(_, value)| value != ignore_index);
    kept.try_fold(0, |count, (row, value)| match usize::try_from(value) {
        Ok(class) if class < classes => Ok(count + 1),
        _ => Err(Error::Index { op: OP, row, value, limit: classes }),
    })
}

pub fn run(ctx: &Context, pass: &Pass<'_>) -> Result<()> {
    let (rows, classes) = (pass.logits.shape()[0], pass.logits.shape()[1]);
    let overwrites = pass.gradient.is_some_and(|gradient| gradient.shares_storage(pass.logits));
    let logits = (!overwrites).then(|| pass.logits.read()).transpose()?;
    let (target, upstream) = (pass.target.read()?, pass.upstream.map(Tensor::read).transpose()?);
    let (mut losses, mut gradient) =
        (pass.losses.map(Tensor::write).transpose()?, pass.gradient.map(Tensor::write).transpose()?);
    let job = Job {
        logits: logits.as_ref().map(Reader::matrix),
        target: &target,
        upstream: upstream.as_ref().map(Reader::elements),
        ignore_index: pass.ignore_index,
        scale: 1.0 / pass.divisor.get()?,
        classes,
    };

    let (workers, height) =
        (parallel::workers(2 * rows * classes).min(rows), parallel::rows_per_task(classes / 4));
    let lens = [if gradient.is_some() { classes } else { CHUNK }, classes.div_ceil(CHUNK)];
    let scratch = ctx.empty(&[workers, parallel::scratch_len(&lens)], DType::F32)?;
    let stores = if overwrites { Stores::Cached } else { Stores::for_output(pass.logits.bytes()) };
    let losses = parallel::if_wanted(losses.as_mut().map(|losses| losses.elements().chunks_mut(height)));
    let gradients = parallel::if_wanted(
        gradient.as_mut().map(|gradient| gradient.matrix().bands(height).map(|(_, band)| band)),
    );
    let tasks = (0..rows).step_by(height).zip(losses.zip(gradients));
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks,
        |scratch, (first, (losses, gradient))| {
            let [terms, bases] = parallel::carve(scratch, lens);
            simd::run(
                stores,
                Task { job: &job, first, rows: height.min(rows - first), losses, gradient, terms, bases },
            );
        },
    );
    Ok(())
}

struct Job<'a> {
    /// `None` if they lie where the gradient goes.
    logits: Option<Matrix<'a>>,
    target: &'a Reader<'a>,
    upstream: Option<&'a [f32]>,
    ignore_index: i64,
    scale: f32,
    classes: usize,
}

struct Task<'a> {
    job: &'a Job<'a>,
    first: usize,
    rows: usize,
    losses: Option<&'a mut [f32]>,
    gradient: Option<MatrixMut<'a>>,
    /// `exp(logit - base)`, with each chunk's own base.
    terms: &'a mut [f32],
    bases: &'a mut [f32],
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let job = self.job;
        for index in 0..self.rows {
            let (row, mut gradient) =
                (self.first + index, self.gradient.as_mut().map(|rows| rows.row(index)));
            let target = job.target.index(row);
            let mut loss = 0.0;
            if target == job.ignore_index {
                gradient.iter_mut().for_each(|gradient| gradient.bytes_mut().fill(0));
            } else {
                let logits =
                    job.logits.map(|logits| logits.row(row)).or(gradient.as_ref().map(FloatsMut::read));
                let (logits, target) = (logits.expect("logits or a gradient"), target as usize);
                let (max, others) = scan(vectors, logits, target, self.terms, self.bases);
                let lead = max - logits.get(target);
                let total = others + (-lead).exp();
                loss = job.scale * if lead == 0.0 { others.ln_1p() } else { total.ln() + lead };
                if let Some(gradient) = &mut gradient {
                    let upstream = job.upstream.map(|upstream| upstream[row.min(upstream.len() - 1)]);
                    let factor = job.scale / total;
                    let next = job.logits.filter(|_| index + 1 < self.rows).map(|logits| logits.row(row + 1));
                    for (chunk, terms) in self.terms[..job.classes].chunks(CHUNK).enumerate() {
                        let out = gradient.slice(chunk * CHUNK..chunk * CHUNK + terms.len());
                        write(
                            vectors,
                            terms,
                            (self.bases[chunk] - max).exp() * factor,
                            upstream,
                            out,
                            next.map(|next| next.skip(chunk * CHUNK)),
                        );
                    }
                    write(vectors, &[-others], factor, upstream, gradient.slice(target..target + 1), None);
                }
            }
            if let Some(losses) = &mut self.losses {
                losses[index] = loss;
            }
        }
    }
}

/// The largest logit, and the sum of `exp(logit - largest)` over all classes but the target. Leaving the
/// target out keeps the small loss and gradient of a confident row.
#[inline(always)]
fn scan<S: Simd>(
    vectors: Vectors<S>,
    logits: Floats<'_>,
    target: usize,
    terms: &mut [f32],
    bases: &mut [f32],
) -> (f32, f32) {
    let (classes, mut max, mut others) = (logits.count(), f32::MIN, 0.0);
    let ahead = 2 * CHUNK * logits.dtype().size();
    for (start, base) in (0..classes).step_by(CHUNK).zip(bases) {
        let chunk = logits.slice(start..classes.min(start + CHUNK));
        let terms = if terms.len() < classes { &mut *terms } else { &mut terms[start..] };
        let mut largest = vectors.splat(max);
        vectors.blocks(
            chunk.count(),
            #[inline(always)]
            |block| largest = largest.max(block.load_or(chunk, f32::MIN)),
        );
        *base = largest.largest();
        let (base, mut sum) = (*base, vectors.splat(0.0));
        vectors.blocks(
            chunk.count(),
            #[inline(always)]
            |block| {
                block.prefetch(chunk, ahead);
                let mut term: Wide<S> = (block.load_or(chunk, f32::NEG_INFINITY) - base).exp();
                let target_lane = target.wrapping_sub(start + block.start);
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
        if base != max {
            others *= (max - base).exp();
        }
        (max, others) = (base, others + sum.sum());
    }
    (max, others)
}

/// `out = terms * factor`, times `upstream` just as a stored gradient would be.
#[inline(always)]
fn write<S: Simd>(
    vectors: Vectors<S>,
    terms: &[f32],
    factor: f32,
    upstream: Option<f32>,
    mut out: FloatsMut<'_>,
    next: Option<Floats<'_>>,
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
            let mut gradient = block.load(terms) * factor;
            if let Some(upstream) = upstream {
                gradient = vectors.round(gradient, stored_as) * upstream;
            }
            block.emit(out, gradient);
        },
    );
}
