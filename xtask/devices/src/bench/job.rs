//! One thing to time: an op at a shape, and how it is called.

use std::fmt;

use anyhow::{Context, Result};
use backfuse::DType;
use backfuse_tests::{Arrangement, Benchmark, OPS, Op, Operand};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub op: String,
    pub shape: Vec<usize>,
    pub dtype: String,
    #[serde(flatten)]
    pub manner: Manner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
pub struct Manner {
    /// How the first input lies in memory
    #[arg(long, value_enum, default_value_t)]
    pub layout: Layout,
    /// Leave out backward
    #[arg(long)]
    pub forward: bool,
    /// Use one of the processor's threads
    #[arg(long)]
    pub one_thread: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// As in a model: row-major, or heads token by token
    #[default]
    Usual,
    /// A matrix column by column, or heads one after another
    Transposed,
    /// One element into rows that are three wider
    Sliced,
}

impl Layout {
    pub fn arrangement(self, operand: &Operand) -> Arrangement {
        match self {
            Layout::Usual => Arrangement::TokenMajor,
            Layout::Transposed if operand.shape.len() == 2 => Arrangement::Transposed,
            Layout::Transposed => Arrangement::Dense,
            Layout::Sliced => Arrangement::Shifted,
        }
    }
}

impl Job {
    pub fn new(op: &str, shape: &[usize], dtype: DType, manner: Manner) -> Job {
        Job { op: op.into(), shape: shape.into(), dtype: dtype.to_string(), manner }
    }

    pub fn benchmark(&self) -> Result<Benchmark> {
        let op: &Op = OPS.iter().find(|op| op.name == self.op).context("no such op")?;
        (op.benchmark)(&self.shape, self.dtype.parse()?)
            .with_context(|| format!("{} takes a shape of {}", op.name, op.axes))
    }
}

/// As `bench` takes it, without the flags' names.
impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Manner { layout, forward, one_thread } = self.manner;
        let shape = Vec::from_iter(self.shape.iter().map(usize::to_string)).join("x");
        let words = [
            (layout == Layout::Transposed, " transposed"),
            (layout == Layout::Sliced, " sliced"),
            (forward, " forward"),
            (one_thread, " one-thread"),
        ];
        let words = String::from_iter(words.iter().filter(|word| word.0).map(|word| word.1));
        f.pad(&format!("{} {shape} {}{words}", self.op, self.dtype))
    }
}

/// The bytes of a case's inputs, with their main gradients.
pub fn footprint(benchmark: &Benchmark) -> usize {
    let bytes = |operand: &Operand| {
        operand.shape.iter().product::<usize>() * (operand.dtype.size() + operand.main_grad.map_or(0, |_| 4))
    };
    benchmark.case.operands().iter().map(bytes).sum()
}
