//! How fast each pair turns.

use std::f64::consts::TAU;

use backfuse_tensor::{Error, Result};

use crate::{plan::LARGEST_HEAD, tables::OP};

/// How a model's context was stretched. The fields are named as in transformers' `rope_parameters`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Scaling {
    /// Not at all.
    #[default]
    None,
    /// Every pair is slowed by `factor`.
    Linear {
        /// Divides each frequency.
        factor: f64,
    },
    /// A pair that turns fewer than `low_freq_factor` times in the original context is slowed by `factor`. One
    /// that turns more than `high_freq_factor` times is kept, and those between are blended.
    Llama3 {
        /// Slows the slow pairs.
        factor: f64,
        /// The turns below which a pair is slowed in full.
        low_freq_factor: f64,
        /// The turns above which a pair is kept.
        high_freq_factor: f64,
        /// The original context.
        original_max_position_embeddings: usize,
    },
    /// As Llama 3's, but blended by the pairs' numbers, and with longer vectors.
    Yarn(Yarn),
}

/// The settings of YaRN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// Slows the slow pairs.
    pub factor: f64,
    /// The original context.
    pub original_max_position_embeddings: usize,
    /// A pair that turns this often in it is kept.
    pub beta_fast: f64,
    /// A pair that turns this seldom in it is slowed in full.
    pub beta_slow: f64,
    /// Whether those two limits are moved outwards to whole pairs.
    pub truncate: bool,
    /// Multiplies both tables.
    pub attention_factor: f64,
}

impl Yarn {
    /// With transformers' defaults: 32 and 1 turns, truncated, and an attention factor of `1 + ln(factor) / 10`.
    pub fn new(factor: f64, original_max_position_embeddings: usize) -> Yarn {
        let attention_factor = 1.0 + 0.1 * factor.max(1.0).ln();
        Yarn {
            factor,
            original_max_position_embeddings,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: true,
            attention_factor,
        }
    }

    /// How far `pair` is slowed, from 0 to 1.
    fn slowed(&self, pair: usize, rotary: usize, theta: f64) -> f64 {
        let pair_that_turns = |turns: f64| {
            rotary as f64 / 2.0 * (self.original_max_position_embeddings as f64 / (turns * TAU)).log(theta)
        };
        let (first, last) = (pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow));
        let (first, last) = if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(rotary as f64 - 1.0));
        ((pair as f64 - first) / if first == last { 0.001 } else { last - first }).clamp(0.0, 1.0)
    }
}

/// Each pair's angle per position, from which [`Tables`](crate::Tables) are built.
#[derive(Clone, Debug, PartialEq)]
pub struct Frequencies {
    pub(crate) radians: Vec<f64>,
    /// Multiplies the cosines and the sines.
    pub(crate) magnitude: f64,
}

impl Frequencies {
    /// For `rotary` turning elements: pair `i` turns by `theta^(-2i / rotary)`, before `scaling`.
    pub fn new(rotary: usize, theta: f64, scaling: Scaling) -> Result<Frequencies> {
        if rotary == 0 || rotary > LARGEST_HEAD || !rotary.is_multiple_of(2) {
            let expected = format_args!("an even number from 2 to {LARGEST_HEAD}");
            return Err(Error::argument(OP, "rotary", rotary, expected));
        }
        scaling.check(theta)?;
        let frequency = |pair: usize| {
            let plain = theta.powf(-2.0 * pair as f64 / rotary as f64);
            let (factor, slowed) = match scaling {
                Scaling::None => (1.0, 0.0),
                Scaling::Linear { factor } => (factor, 1.0),
                Scaling::Llama3 {
                    factor,
                    low_freq_factor,
                    high_freq_factor,
                    original_max_position_embeddings,
                } => {
                    let turns = original_max_position_embeddings as f64 * plain / TAU;
                    (
                        factor,
                        ((high_freq_factor - turns) / (high_freq_factor - low_freq_factor)).clamp(0.0, 1.0),
                    )
                }
                Scaling::Yarn(yarn) => (yarn.factor, yarn.slowed(pair, rotary, theta)),
            };
            plain * (1.0 - slowed + slowed / factor)
        };
        let magnitude = if let Scaling::Yarn(yarn) = scaling { yarn.attention_factor } else { 1.0 };
        Ok(Frequencies { radians: (0..rotary / 2).map(frequency).collect(), magnitude })
    }
}

impl Scaling {
    fn check(&self, theta: f64) -> Result<()> {
        let above = |name, value: f64, least: f64| match value.is_finite() && value > least {
            true => Ok(()),
            false => Err(Error::argument(OP, name, value, format_args!("a finite number above {least}"))),
        };
        let context = |tokens: usize| above("original_max_position_embeddings", tokens as f64, 0.0);
        above("theta", theta, if matches!(self, Scaling::Yarn(_)) { 1.0 } else { 0.0 })?;
        match *self {
            Scaling::None => Ok(()),
            Scaling::Linear { factor } => above("factor", factor, 0.0),
            Scaling::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_max_position_embeddings,
            } => {
                above("factor", factor, 0.0)?;
                above("low_freq_factor", low_freq_factor, 0.0)?;
                above("high_freq_factor", high_freq_factor, low_freq_factor)?;
                context(original_max_position_embeddings)
            }
            Scaling::Yarn(yarn) => {
                above("factor", yarn.factor, 0.0)?;
                above("beta_slow", yarn.beta_slow, 0.0)?;
                above("beta_fast", yarn.beta_fast, 0.0)?;
                above("attention_factor", yarn.attention_factor, 0.0)?;
                context(yarn.original_max_position_embeddings)
            }
        }
    }
}
