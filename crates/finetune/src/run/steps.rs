//! The loop, which keeps the device one step ahead of the log.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use backfuse::no_grad;

use super::{Entry, Folder, Interval, Record, Schedule};
use crate::{
    data::{Batch, Corpus},
    train::{Pending, Requests, Trainer},
};

/// A run that ends sooner, and has no checkpoint, leaves none: if it is extended, it starts over.
const WORTH_A_CHECKPOINT: Duration = Duration::from_secs(60);

/// What each step takes, and what happens between steps.
pub struct Plan {
    /// What to train on.
    pub corpus: Corpus,
    /// Shuffles each pass over it.
    pub seed: Option<u64>,
    /// The rows of a micro-batch.
    pub batch: usize,
    /// The rates, and the number of steps.
    pub schedule: Schedule,
    /// A corpus, and the steps between its evaluations. It is also evaluated after the last.
    pub held_out: Option<(Corpus, usize)>,
    /// The distance between checkpoints.
    pub save_every: Interval,
}

impl Plan {
    fn held_out_after(&self, step: usize) -> Option<&Corpus> {
        let (corpus, every) = self.held_out.as_ref()?;
        (step.is_multiple_of(*every) || step == self.schedule.steps).then_some(corpus)
    }

    fn saves_after(&self, step: usize) -> bool {
        matches!(self.save_every, Interval::Steps(every) if step.is_multiple_of(every.get()))
    }

    /// Whether something needs the weights as they are after this step.
    fn pauses_after(&self, step: usize) -> bool {
        step == self.schedule.steps || self.saves_after(step) || self.held_out_after(step).is_some()
    }
}

/// One rank's part in a run.
pub struct Run {
    /// As the checkpoint left it, if there is one.
    pub trainer: Trainer,
    /// For the checkpoints.
    pub record: Record,
    /// Only the first rank has it.
    pub folder: Option<Folder>,
    /// The step of the checkpoint, or 0.
    pub saved: usize,
}

/// A step that the device has been given.
struct Queued {
    pending: Pending,
    tokens: usize,
    /// What the host took to queue it.
    took: Duration,
}

impl Run {
    /// Trains from the checkpoint to the last step, or until `stop` is set on any rank, and returns the step reached.
    /// A run that stops has a checkpoint of that step.
    pub fn train(&mut self, plan: &Plan, stop: &AtomicBool, progress: impl FnMut(&Entry)) -> Result<usize> {
        let reached = self.take_steps(plan, stop, progress);
        // The curve of a failed run shows what went wrong.
        let drawn = self.folder.iter().try_for_each(Folder::draw);
        reached.and_then(|step| drawn.map(|()| step))
    }

    fn take_steps(
        &mut self,
        plan: &Plan,
        stop: &AtomicBool,
        mut progress: impl FnMut(&Entry),
    ) -> Result<usize> {
        let (steps, rows_per_step) = (plan.schedule.steps, self.record.rows_per_step);
        let mut order = plan.corpus.order(plan.seed).skip(self.saved * rows_per_step);
        let (mut queue, mut asked) = (VecDeque::new(), Requests::default());
        let [started, mut last_saved, mut last_report] = [Instant::now(); 3];
        let own_requests = |last_saved: Instant| Requests {
            save: matches!(plan.save_every, Interval::Time(every) if last_saved.elapsed() >= every),
            stop: stop.load(Ordering::Relaxed),
        };
        for step in self.saved + 1..=steps {
            let runs_ahead = !(self.trainer.waits() || asked.save || asked.stop || plan.pauses_after(step));
            for next in step + queue.len()..=step + usize::from(runs_ahead) {
                self.trainer.requests = own_requests(last_saved);
                let rows = Vec::from_iter(order.by_ref().take(rows_per_step));
                queue.push_back(self.queue(plan, &rows, next).with_context(|| format!("at step {next}"))?);
            }
            let Queued { pending, tokens, took } = queue.pop_front().expect("this step is queued");
            let report = pending.wait().with_context(|| format!("at step {step}"))?;
            // Where the host is the slower, the report before a pause comes on the heels of the one before it.
            let seconds = last_report.elapsed().max(took).as_secs_f64();
            last_report = Instant::now();
            // A rank that is alone need not wait for its own wishes to come back.
            asked = if self.trainer.place().1 == 1 { own_requests(last_saved) } else { report.requests };

            let entry = Entry {
                step,
                loss: report.loss.into(),
                grad_norm: report.grad_norm.into(),
                lr: plan.schedule.rate(step),
                tokens_per_s: tokens as f64 / seconds,
                peak_bytes: self.trainer.device().memory()?.peak,
                eval_loss: plan
                    .held_out_after(step)
                    .map(|corpus| finite(self.trainer.evaluate(corpus)?, step))
                    .transpose()?,
            };
            self.folder.iter_mut().try_for_each(|folder| folder.log(entry))?;
            progress(&entry);
            if !queue.is_empty() {
                continue;
            }

            let keeps_end = step == steps && (self.saved > 0 || started.elapsed() >= WORTH_A_CHECKPOINT);
            if asked.save || asked.stop || plan.saves_after(step) || keeps_end {
                self.save(plan, step)?;
                last_saved = Instant::now();
            } else if step == steps {
                self.check_weights(plan, step)?;
            }
            if std::mem::take(&mut asked).stop {
                return Ok(step);
            }
            last_report = Instant::now();
        }
        Ok(steps)
    }

    fn queue(&mut self, plan: &Plan, rows: &[usize], step: usize) -> Result<Queued> {
        let start = Instant::now();
        let batches =
            Vec::from_iter(rows.chunks(plan.batch).map(|rows| plan.corpus.batch(rows.iter().copied())));
        let pending = self.trainer.step(&batches, plan.schedule.rate(step) as f32)?;
        let read =
            |batch: &Batch| batch.lengths.as_ref().map_or(batch.inputs.len(), |lengths| lengths.iter().sum());
        Ok(Queued { pending, tokens: batches.iter().map(read).sum(), took: start.elapsed() })
    }

    fn save(&mut self, plan: &Plan, step: usize) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        self.check_weights(plan, step)?;
        folder.save_checkpoint(&self.trainer, step, &self.record)?;
        self.saved = step;
        folder.draw()
    }

    /// An update that ruins the weights shows only in the next loss, by when they would have replaced good ones.
    fn check_weights(&self, plan: &Plan, step: usize) -> Result<()> {
        let loss = no_grad(|| self.trainer.model.loss(&plan.corpus.batch(0..1)))?.item()?;
        finite(loss.into(), step).map(drop)
    }
}

fn finite(loss: f64, step: usize) -> Result<f64> {
    ensure!(loss.is_finite(), "after step {step} the loss is {loss}; try a lower --lr or another --dtype");
    Ok(loss)
}
