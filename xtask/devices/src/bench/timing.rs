//! Taking times.

use std::time::Instant;

use anyhow::Result;
use backfuse::Context;

use super::{peers::Peers, report::Row};

/// Each implementation gets one sample a round, so that drift touches all alike.
const ROUNDS: usize = 9;

/// A sample repeats the step for about this long.
const SAMPLE_MS: f64 = 20.0;

pub const OURS: &str = "backfuse";

/// Times one of our steps by the wall clock.
pub struct Timer<F> {
    ctx: Context,
    step: F,
    repeats: usize,
    last_ms: f64,
}

impl<F: FnMut() -> backfuse::Result<()>> Timer<F> {
    /// Warms up, and finds how many steps make a sample.
    pub fn new(ctx: Context, step: F) -> Result<Self> {
        let mut timer = Timer { ctx, step, repeats: 1, last_ms: 0.0 };
        for _ in 0..3 {
            timer.repeats = (SAMPLE_MS / timer.sample()?).ceil().clamp(1.0, 2000.0) as usize;
        }
        Ok(timer)
    }

    /// Milliseconds per step. Before short steps goes one more, to refill the caches and wake the device.
    pub fn sample(&mut self) -> Result<f64> {
        if self.last_ms <= SAMPLE_MS {
            (self.step)()?;
        }
        self.ctx.synchronize()?;
        let start = Instant::now();
        (0..self.repeats).try_for_each(|_| (self.step)())?;
        self.ctx.synchronize()?;
        self.last_ms = start.elapsed().as_secs_f64() * 1e3 / self.repeats as f64;
        Ok(self.last_ms)
    }
}

/// Fills in the row's median times. The peers come with the number of input sets to rotate.
pub fn interleave(
    mut row: Row,
    mut ours: Timer<impl FnMut() -> backfuse::Result<()>>,
    mut peers: Option<(&mut Peers, usize)>,
) -> Result<Row> {
    let mut samples = std::collections::BTreeMap::<_, Vec<_>>::new();
    if let Some((peers, sets)) = &mut peers {
        peers.prepare(&row.job, *sets)?;
    }
    for _ in 0..ROUNDS {
        samples.entry(OURS.to_owned()).or_default().push(ours.sample()?);
        if let Some((peers, _)) = &mut peers {
            peers.sample()?.into_iter().for_each(|(name, time)| samples.entry(name).or_default().push(time));
        }
    }
    row.ms = samples.into_iter().map(|(name, times)| (name, median(times))).collect();
    Ok(row)
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
