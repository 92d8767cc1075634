//! Sharing rows among threads, and writing their tokens' results.

mod row;

use backfuse_cpu::{
    Floats, FloatsMut, Matrix, MatrixMut, parallel,
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Reader, Result, Tensor, Writer};

use self::row::{CHUNK, Row};
use super::{
    Pass, Tokens,
    summary::{Formula, Outcome, Summary},
};
use crate::criterion::Criterion;

/// What a row costs whatever its length, in elements.
const ROW_COST: usize = 256;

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
    let (share, height) = (parallel::scratch_len(&lens), parallel::rows_per_task(classes / 4 + ROW_COST));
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
            let scratch = parallel::carve(scratch, lens);
            simd::run(
                stores,
                Task { job: &job, first: task * height, outcomes, summaries, gradient, softmax, scratch },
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
        even: options.label_smoothing / criterion.classes.all as f32,
        given: 1.0 - options.label_smoothing,
        cap: options.softcap,
        sharpness: criterion.temperature.map_or(1.0, f32::recip),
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
    fn token(&self, row: usize) -> usize {
        self.listed.map_or(self.first_token + row, |listed| listed[row] as usize)
    }

    fn is_ignored(&self, row: usize) -> bool {
        !self.has_soft_labels && self.labels.index(self.token(row)) == self.criterion.options.ignore_index
    }

    /// Among all ranks' classes.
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
        let len = if keeps_row { classes } else { CHUNK };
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
    scratch: [&'a mut [f32]; 4],
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let (job, own, count) = (self.job, &self.job.criterion.classes.own, self.outcomes.len());
        let [terms, bases, logits, shares] = self.scratch;
        let (weights, has_entropy) =
            (job.weights.map(|all| &all[own.clone()]), job.criterion.temperature.is_some());
        let mut row =
            Row { vectors, formula: job.formula, has_entropy, weights, terms, bases, logits, shares };
        for (index, number) in (self.first..self.first + count).enumerate() {
            let (token, target) = (job.token(number), job.target(number));
            let own_target = target.filter(|target| own.contains(target)).map(|target| target - own.start);
            let mut gradient = self.gradient.as_mut().map(|rows| rows.row(index));
            let (is_ignored, mut summary) = (job.is_ignored(number), Summary::EMPTY);
            let writes = gradient.is_some() && !is_ignored || self.softmax.is_some();
            let is_summarised = !is_ignored || job.criterion.returns.softmax;
            if writes || is_summarised && job.gathered.is_none() {
                let logits: Option<Floats> =
                    job.logits.map(|all| all.row(number)).or(gradient.as_ref().map(FloatsMut::read));
                let soft = job.has_soft_labels.then(|| job.labels.matrix().row(token));
                summary = row.scan(
                    logits.expect("logits or a gradient"),
                    own_target,
                    soft,
                    job.criterion.predicts(),
                );
                summary.best = summary.best.saturating_add(own.start as i32);
            }
            if let Some(summaries) = &mut self.summaries {
                summaries[index] = summary;
                continue;
            }
            if let Some(gathered) = job.gathered {
                summary = gathered[number..]
                    .iter()
                    .step_by(job.rows)
                    .fold(Summary::EMPTY, |all, &part| job.formula.merge(all, part));
            }

            let upstream =
                job.upstream.map(|values| values.map(|values| values[token.min(values.len() - 1)]));
            // With an entropy there are two upstream values, so neither can be applied last.
            let (folded, last) = if has_entropy {
                (upstream.map(|value| value.unwrap_or(0.0)), None)
            } else {
                ([1.0, 0.0], upstream[0])
            };
            let weight = target.map(|target| job.weights.map_or(1.0, |weights| weights[target]));
            let (outcome, slopes) = job.formula.conclude(&summary, weight, folded);
            self.outcomes[index] = if is_ignored { Outcome::default() } else { outcome };
            if let Some(softmax) = &mut self.softmax {
                row.write_softmax(&summary, slopes.total, own_target, softmax.row(index));
            }
            match &mut gradient {
                Some(gradient) if is_ignored => gradient.bytes_mut().fill(0),
                Some(gradient) => {
                    let next = job.logits.filter(|_| index + 1 < count).map(|all| all.row(number + 1));
                    row.write_gradient(&summary, &slopes, own_target, last, gradient, next);
                }
                None => {}
            }
        }
    }
}
