use std::ops::Range;

use backfuse_cpu::{
    Floats, Matrix, MatrixMut,
    parallel::{self, if_wanted},
    simd::{self, Kernel, READ_AHEAD, Simd, Stores, Vectors},
};
use backfuse_elementwise::Key;
use backfuse_tensor::{Context, DType, Reader, Result, Tensor};

use super::{Dispatch, Pass};

pub(super) fn index(dispatch: &Dispatch) -> Result<()> {
    let (keys, mut rows, mut experts) =
        (dispatch.keys.read()?, dispatch.rows.write()?, dispatch.experts.write()?);
    let (keys, rows, experts) = (keys.elements::<i64>(), rows.elements::<i32>(), experts.elements::<i32>());
    for (row, &key) in keys.iter().enumerate() {
        (rows[Key(key).position()], experts[row]) = (row as i32, Key(key).id() as i32);
    }
    for (expert, end) in dispatch.offsets.write()?.elements::<i32>().iter_mut().enumerate() {
        *end = experts.partition_point(|&other| other as usize <= expert) as i32;
    }
    Ok(())
}

/// Goes by sorted rows, so that each task writes a band of its own.
pub(super) fn spread(ctx: &Context, pass: &Pass<'_>) -> Result<()> {
    let (keys, from) = (pass.dispatch.keys.read()?, pass.from.read()?);
    let weights = pass.weights.as_ref().map(Tensor::read).transpose()?;
    let others = pass.dots.as_ref().map(|[others, _]| others.read()).transpose()?;
    let (keys, from, count) = (keys.elements::<i64>(), from.matrix(), pass.dispatch.keys.numel());
    let sorted_dots = ctx.empty(&[if others.is_some() { count } else { 0 }], DType::F32)?;
    let (mut to, mut dots) = (pass.to.as_ref().map(Tensor::write).transpose()?, sorted_dots.write()?);
    let height = parallel::rows_per_task(from.cols);
    let bands = if_wanted(to.as_mut().map(|to| to.matrix().bands(height).map(|(_, band)| band)));
    let tasks =
        (0..count).step_by(height).zip(bands.zip(if_wanted(Some(dots.elements().chunks_mut(height)))));
    parallel::for_each(parallel::workers(count * from.cols), tasks, |(first, (to, dots))| {
        let (weights, others) = (weights.as_ref().map(Reader::floats), others.as_ref().map(Reader::matrix));
        let (rows, top_k) = (first..count.min(first + height), pass.dispatch.top_k());
        let task = Spread { keys, rows, top_k, from, weights, to, dots: others.zip(dots) };
        simd::run(Stores::for_output(pass.from.bytes() * top_k), task);
    });
    if let Some([_, out]) = &pass.dots {
        let mut out = out.write()?;
        keys.iter()
            .zip(dots.elements())
            .for_each(|(&key, &mut dot)| out.floats().set(Key(key).position(), dot));
    }
    Ok(())
}

struct Spread<'a> {
    keys: &'a [i64],
    rows: Range<usize>,
    top_k: usize,
    from: Matrix<'a>,
    weights: Option<Floats<'a>>,
    to: Option<MatrixMut<'a>>,
    dots: Option<(Matrix<'a>, &'a mut [f32])>,
}

impl Kernel for Spread<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let slot = |row: usize| Key(self.keys[row.min(self.keys.len() - 1)]).position();
        for (index, row) in self.rows.enumerate() {
            let [token, next] = [row, row + 1].map(|row| self.from.row(slot(row) / self.top_k));
            let weight = self.weights.map_or(1.0, |weights| weights.get(slot(row)));
            let other = self.dots.as_ref().map(|(others, _)| others.row(row));
            let (mut to, mut dot) = (self.to.as_mut().map(|to| to.row(index)), vectors.splat(0.0));
            vectors.blocks(
                self.from.cols,
                #[inline(always)]
                |block| {
                    block.prefetch(next, 0);
                    if let Some(to) = &mut to {
                        block.emit(to, block.load(token) * weight);
                    }
                    if let Some(other) = other {
                        block.prefetch(other, READ_AHEAD);
                        dot = block.load(token).mul_add(block.load(other), dot);
                    }
                },
            );
            if let Some((_, dots)) = &mut self.dots {
                dots[index] = dot.sum();
            }
        }
    }
}

pub(super) fn combine(pass: &Pass<'_>) -> Result<()> {
    let (rows, from, top_k) = (pass.dispatch.rows.read()?, pass.from.read()?, pass.dispatch.top_k());
    let (weights, to) =
        (pass.weights.as_ref().map(Tensor::read).transpose()?, pass.to.as_ref().expect("a result"));
    let (rows, from, weights) = (rows.elements(), from.matrix(), weights.as_ref().map(Reader::floats));
    let mut tokens = to.write()?;
    let bands = tokens.matrix().bands(parallel::rows_per_task(from.cols * top_k));
    parallel::for_each(parallel::workers(pass.from.numel()), bands, |(first, band)| {
        simd::run(Stores::for_output(to.bytes()), Combine { rows, top_k, from, weights, first, band });
    });
    Ok(())
}

struct Combine<'a> {
    rows: &'a [i32],
    top_k: usize,
    from: Matrix<'a>,
    weights: Option<Floats<'a>>,
    first: usize,
    band: MatrixMut<'a>,
}

impl Kernel for Combine<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let row = |slot: usize| self.from.row(self.rows[slot.min(self.rows.len() - 1)] as usize);
        let mut terms = Vec::with_capacity(self.top_k);
        for index in 0..self.band.rows() {
            let term =
                |slot| (row(slot), row(slot + self.top_k), self.weights.map_or(1.0, |all| all.get(slot)));
            terms.clear();
            terms.extend(((self.first + index) * self.top_k..).take(self.top_k).map(term));
            vectors.output_blocks(
                &mut self.band.row(index),
                #[inline(always)]
                |block, out| {
                    let mut sum = vectors.splat(0.0);
                    for &(row, next_tokens, weight) in &terms {
                        block.prefetch(next_tokens, 0);
                        sum = block.load(row).mul_add(vectors.splat(weight), sum);
                    }
                    block.emit(out, sum);
                },
            );
        }
    }
}
