//! Sharing rows among threads, and writing their tokens' results.

mod row;

use backfuse_cpu::{
    Floats, FloatsMut, Matrix, MatrixMut, parallel,
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Reader, Result, Tensor, Writer};
use smallvec::SmallVec;

use self::row::{CHUNK, Row};
use super::{
    Pass, Tokens,
    summary::{Formula, Outcome, Slopes, Summary},
};
use crate::criterion::Criterion;

/// What a row costs whatever its length, in elements.
const ROW_COST: usize = 256;

/// The most short rows that take each step together. Alone, such a row is one long chain of waits.
const MOST_TOGETHER: usize = 8;

pub fn run(ctx: &Context, pass: &Pass<'_>, labels: &Tensor, summaries: Option<&Tensor>) -> Result<()> {
    let (criterion, rows, classes) = (pass.criterion, pass.logits.shape()[0], pass.logits.shape()[1]);
    let overwrites = pass.gradient.is_some_and(|gradient| gradient.shares_storage(pass.logits));
    let listed = if let Tokens::Listed(listed) = pass.tokens { Some(listed) } else { None };
    let [logits, listed, weights, gathered, by_loss, by_entropy] = [
        (!overwrites).then_some(pass.logits),
        listed,
        criterion.options.weight.as_ref(),
        pass.gathered,
        pass.upstream[0],
        pass.upstream[1],
    ]
    .map(|tensor| tensor.map(Tensor::read).transpose());
    let (logits, listed, weights, gathered, upstream) =
        (logits?, listed?, weights?, gathered?, [by_loss?, by_entropy?]);
    let job = Job {
        criterion,
        formula: formula(criterion)?,
        logits: logits.as_ref().map(Reader::matrix),
        labels: &labels.read()?,
        has_soft_labels: labels.dtype().is_float(),
        first_token: if let Tokens::From(first) = pass.tokens { *first } else { 0 },
        listed: listed.as_ref().map(Reader::elements),
        weights: weights.as_ref().map(Reader::elements),
        gathered: gathered.as_ref().map(|gathered| bytemuck::cast_slice(gathered.bytes())),
        upstream: upstream.each_ref().map(|upstream| upstream.as_ref().map(Reader::elements)),
        rows,
    };

    let lens = job.scratch_lens(classes, pass.gradient.is_some() || pass.softmax.is_some());
    let together = (CHUNK / classes).clamp(1, MOST_TOGETHER);
    let share = together * parallel::scratch_len(&lens);
    let height = parallel::rows_per_task(classes / 4 + ROW_COST);
    let workers =
        parallel::workers(rows * (2 * classes + ROW_COST)).min(rows).min(pass.workspace / (4 * share)).max(1);
    let (scratch, outcomes) = (
        ctx.empty(&[workers, share], DType::F32)?,
        ctx.empty(&[rows, size_of::<Outcome>() / 4], DType::F32)?,
    );
    let (mut outcomes, stores) = (
        outcomes.write()?,
        if overwrites { Stores::Cached } else { Stores::for_output(pass.logits.bytes()) },
    );
    let outcomes: &mut [Outcome] = bytemuck::cast_slice_mut(outcomes.bytes());
    let (mut summaries, mut gradient, mut softmax) =
        (write(summaries)?, write(pass.gradient)?, write(pass.softmax)?);
    let summaries = parallel::if_wanted(
        summaries.as_mut().map(|all| bytemuck::cast_slice_mut(all.bytes()).chunks_mut(height)),
    );
    let [gradients, softmaxes] = [&mut gradient, &mut softmax].map(|out| {
        parallel::if_wanted(out.as_mut().map(|out| out.matrix().bands(height).map(|(_, band)| band)))
    });
    let tasks = outcomes.chunks_mut(height).enumerate().zip(summaries).zip(gradients.zip(softmaxes));
    parallel::for_each_with_scratch(
        workers,
        scratch.write()?.elements(),
        tasks,
        |scratch, (((task, outcomes), summaries), (gradient, softmax))| {
            let first = task * height;
            simd::run(
                stores,
                Task { job: &job, first, outcomes, summaries, gradient, softmax, scratch, lens },
            );
        },
    );

    let Some(results) = pass.results else { return Ok(()) };
    let predicted = |row: usize| if job.is_ignored(row) { -1 } else { i64::from(outcomes[row].best) };
    job.scatter(Some(&results.losses), |row| outcomes[row].loss)?;
    job.scatter(results.z_losses.as_ref(), |row| outcomes[row].z_loss)?;
    job.scatter(results.entropies.as_ref(), |row| outcomes[row].entropy)?;
    job.scatter(results.hits.as_ref(), |row| {
        f32::from(job.target(row).is_some_and(|target| target as i64 == predicted(row)))
    })?;
    job.scatter(results.predicted.as_ref(), predicted)
}

fn write(tensor: Option<&Tensor>) -> Result<Option<Writer<'_>>> {
    tensor.map(Tensor::write).transpose()
}

fn formula(criterion: &Criterion) -> Result<Formula> {
    let (options, divisors) =
        (&criterion.options, [criterion.divisors[0].get()?, criterion.divisors[1].get()?]);
    let scales = divisors.map(|divisor| if divisor == 0.0 { 0.0 } else { divisor.recip() });
    Ok(Formula {
        scales: [scales[0], scales[1] * options.lse_square_scale],
        even: criterion.even_share(),
        given: 1.0 - options.label_smoothing,
        cap: options.softcap,
        sharpness: criterion.sharpness(),
        use_softmax: options.use_softmax,
    })
}

struct Job<'a> {
    criterion: &'a Criterion,
    formula: Formula,
    /// `None` if they lie where the gradient goes.
    logits: Option<Matrix<'a>>,
    labels: &'a Reader<'a>,
    has_soft_labels: bool,
    first_token: usize,
    listed: Option<&'a [i64]>,
    weights: Option<&'a [f32]>,
    gathered: Option<&'a [Summary]>,
    upstream: [Option<&'a [f32]>; 2],
    rows: usize,
}

impl Job<'_> {
    #[inline(always)]
    fn token(&self, row: usize) -> usize {
        self.listed.map_or(self.first_token + row, |listed| listed[row] as usize)
    }

    #[inline(always)]
    fn is_ignored(&self, row: usize) -> bool {
        !self.has_soft_labels && self.labels.index(self.token(row)) == self.criterion.options.ignore_index
    }

    /// Among all ranks' classes.
    #[inline(always)]
    fn target(&self, row: usize) -> Option<usize> {
        (!self.has_soft_labels && !self.is_ignored(row)).then(|| self.labels.index(self.token(row)) as usize)
    }

    fn has_shares(&self) -> bool {
        self.has_soft_labels || self.criterion.options.label_smoothing > 0.0
    }

    /// Whether the gradient needs the logits themselves, which it may have overwritten.
    fn copies_logits(&self) -> bool {
        self.formula.cap.is_some() || self.criterion.temperature.is_some() || !self.formula.use_softmax
    }

    fn scratch_lens(&self, classes: usize, keeps_row: bool) -> [usize; 4] {
        let len = if keeps_row { classes } else { classes.min(CHUNK) };
        [
            len,
            classes.div_ceil(CHUNK),
            if self.copies_logits() { len } else { 0 },
            if self.has_shares() { len } else { 0 },
        ]
    }

    fn scatter<T: backfuse_tensor::Element>(
        &self,
        out: Option<&Tensor>,
        value: impl Fn(usize) -> T,
    ) -> Result<()> {
        let Some(mut out) = write(out)? else { return Ok(()) };
        let out = out.elements();
        (0..self.rows).for_each(|row| out[self.token(row)] = value(row));
        Ok(())
    }
}

struct Task<'a> {
    job: &'a Job<'a>,
    first: usize,
    outcomes: &'a mut [Outcome],
    summaries: Option<&'a mut [Summary]>,
    gradient: Option<MatrixMut<'a>>,
    softmax: Option<MatrixMut<'a>>,
    /// Room for one or more rows, each with parts of these lengths.
    scratch: &'a mut [f32],
    lens: [usize; 4],
}

/// What one step of a row leaves for the next.
struct Progress<'a, S: Simd> {
    row: Row<'a, S>,
    /// Among all ranks' classes, and among this rank's.
    target: Option<usize>,
    own_target: Option<usize>,
    is_ignored: bool,
    summary: Summary,
    slopes: Slopes,
    /// What multiplies the rounded gradient.
    upstream: Option<f32>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let (job, lens) = (self.job, self.lens);
        let weights = job.weights.map(|all| &all[job.criterion.classes.own.clone()]);
        let has_entropy = job.criterion.temperature.is_some();
        let start = |scratch| {
            let [terms, bases, logits, shares] = parallel::carve(scratch, lens);
            let row =
                Row { vectors, formula: job.formula, has_entropy, weights, terms, bases, logits, shares };
            let (summary, slopes) = (Summary::EMPTY, Slopes::default());
            Progress {
                row,
                target: None,
                own_target: None,
                is_ignored: false,
                summary,
                slopes,
                upstream: None,
            }
        };
        let rooms = std::mem::take(&mut self.scratch).chunks_exact_mut(parallel::scratch_len(&lens));
        let mut rows: SmallVec<_, MOST_TOGETHER> = rooms.map(start).collect();
        for first in (0..self.outcomes.len()).step_by(rows.len()) {
            let indices = first..self.outcomes.len();
            for (row, index) in rows.iter_mut().zip(indices.clone()) {
                self.scan(index, row);
            }
            if let Some(summaries) = &mut self.summaries {
                rows.iter().zip(indices).for_each(|(row, index)| summaries[index] = row.summary);
                continue;
            }
            for (row, index) in rows.iter_mut().zip(indices.clone()) {
                self.conclude(index, row);
            }
            for (row, index) in rows.iter().zip(indices) {
                self.write(index, row);
            }
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn scan<S: Simd>(&mut self, index: usize, at: &mut Progress<'_, S>) {
        let (job, own, number) = (self.job, &self.job.criterion.classes.own, self.first + index);
        (at.target, at.is_ignored, at.summary) = (job.target(number), job.is_ignored(number), Summary::EMPTY);
        at.own_target = at.target.filter(|target| own.contains(target)).map(|target| target - own.start);
        let gradient = self.gradient.as_mut().map(|rows| rows.row(index));
        let writes = gradient.is_some() && !at.is_ignored || self.softmax.is_some();
        let is_summarised = !at.is_ignored || job.criterion.returns.softmax;
        if writes || is_summarised && job.gathered.is_none() {
            let logits: Option<Floats> =
                job.logits.map(|all| all.row(number)).or(gradient.as_ref().map(FloatsMut::read));
            let soft = job.has_soft_labels.then(|| job.labels.matrix().row(job.token(number)));
            at.summary = at.row.scan(
                logits.expect("logits or a gradient"),
                at.own_target,
                soft,
                job.criterion.predicts(),
            );
            at.summary.best = at.summary.best.saturating_add(own.start as i32);
        }
    }

    #[inline(always)]
    fn conclude<S: Simd>(&mut self, index: usize, at: &mut Progress<'_, S>) {
        let (job, number) = (self.job, self.first + index);
        if let Some(gathered) = job.gathered {
            let parts = gathered[number..].iter().step_by(job.rows);
            at.summary = parts.fold(Summary::EMPTY, |all, &part| job.formula.merge(all, part));
        }
        let upstream =
            job.upstream.map(|values| values.map(|values| values[job.token(number).min(values.len() - 1)]));
        // With an entropy there are two upstream values, so neither can be applied last.
        let (folded, last) = match at.row.has_entropy {
            true => (upstream.map(|value| value.unwrap_or(0.0)), None),
            false => ([1.0, 0.0], upstream[0]),
        };
        let weight = at.target.map(|target| job.weights.map_or(1.0, |weights| weights[target]));
        let (outcome, slopes) = job.formula.conclude(&at.summary, weight, folded);
        self.outcomes[index] = if at.is_ignored { Outcome::default() } else { outcome };
        (at.slopes, at.upstream) = (slopes, last);
    }

    #[inline(always)]
    fn write<S: Simd>(&mut self, index: usize, at: &Progress<'_, S>) {
        if let Some(softmax) = &mut self.softmax {
            at.row.write_softmax(&at.summary, at.slopes.total, at.own_target, softmax.row(index));
        }
        let Some(mut gradient) = self.gradient.as_mut().map(|rows| rows.row(index)) else { return };
        if at.is_ignored {
            return gradient.bytes_mut().fill(0);
        }
        let next = self.job.logits.filter(|_| index + 1 < self.outcomes.len());
        let next = next.map(|all| all.row(self.first + index + 1));
        at.row.write_gradient(&at.summary, &at.slopes, at.own_target, at.upstream, &mut gradient, next);
    }
}
