//! The learning rate of each step, and when checkpoints are due.

use std::{f64::consts::PI, num::NonZeroUsize, str::FromStr, time::Duration};

/// How the rate falls after the warm-up.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Decay {
    None,
    Linear,
    Cosine,
}

/// transformers' constant, linear and cosine schedules with warm-up.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// The highest rate.
    pub lr: f64,
    /// The steps over which the rate rises from 0.
    pub warmup: usize,
    /// It would reach 0 one step after the last.
    pub decay: Decay,
    /// Of the whole run.
    pub steps: usize,
}

impl Schedule {
    /// The rate of `step`, which counts from 1.
    pub fn rate(&self, step: usize) -> f64 {
        let Some(since_warmup) = (step - 1).checked_sub(self.warmup) else {
            return self.lr * (step - 1) as f64 / self.warmup as f64;
        };
        let progress = since_warmup as f64 / self.steps.saturating_sub(self.warmup).max(1) as f64;
        match self.decay {
            Decay::None => self.lr,
            Decay::Linear => self.lr * (1.0 - progress),
            Decay::Cosine => self.lr * 0.5 * (1.0 + (PI * progress).cos()),
        }
    }
}

/// The distance between checkpoints.
#[derive(Clone, Copy, Debug)]
pub enum Interval {
    /// After each multiple of this many steps.
    Steps(NonZeroUsize),
    /// After the first step that ends this long after the last checkpoint.
    Time(Duration),
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Interval, Self::Err> {
        let time = |(unit, seconds): (char, f64)| {
            Duration::try_from_secs_f64(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds).ok()
        };
        let time = [('s', 1.0), ('m', 60.0), ('h', 3600.0)].into_iter().find_map(time);
        (time.map(Interval::Time).or_else(|| text.parse().ok().map(Interval::Steps)))
            .ok_or("expected a number of steps above 0, or a time such as 90s, 10m or 2h")
    }
}
