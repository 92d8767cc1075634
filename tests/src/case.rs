//! What an op supplies in order to be tested and timed.

use std::{fmt::Debug, ops::Range, sync::Arc};

use backfuse::{DType, Device, Result, Var};
use backfuse_core::Real;
use proptest::strategy::BoxedStrategy;

use crate::Operand;

/// An op with its sizes, dtype and options chosen.
pub trait Case: Debug + Send + Sync {
    /// Its inputs.
    fn operands(&self) -> Vec<Operand>;

    /// Runs it under autograd.
    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>>;

    /// What the reference gives for these inputs and upstream gradients, all in row-major order.
    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected;

    /// For a case too large for the reference: a small part of it, `at` (0 to 1) of the way through.
    fn window(&self, _at: f64) -> Option<Window> {
        None
    }

    /// For a large case with no small part: the same outputs from ops that the reference has checked.
    fn run_unfused(&self, _inputs: &[Var]) -> Option<Result<Vec<Var>>> {
        None
    }

    /// Whether a vendor's fused operator is allowed a 16-bit rounding in what it makes of this input.
    fn vendor_may_round(&self, _input: usize) -> bool {
        true
    }

    /// How many of the outputs, which come first, have a gradient.
    fn differentiable_outputs(&self) -> usize {
        usize::MAX
    }
}

/// The right results, each with its tolerance.
pub struct Expected {
    /// One for each output.
    pub outputs: Vec<Vec<Real>>,
    /// One for each of the differentiable inputs, which come first.
    pub grads: Vec<Vec<Real>>,
}

/// A small case that gives the same numbers as part of a large one, provided that the upstream gradient
/// is zero elsewhere. A part is a range for each of the leading axes.
pub struct Window {
    /// The small case.
    pub case: Box<dyn Case>,
    /// Its part of each input.
    pub inputs: Vec<Vec<Range<usize>>>,
    /// Its part of each output; `None` for one that depends on everything.
    pub outputs: Vec<Option<Vec<Range<usize>>>>,
}

/// `len` positions out of `size`, `at` of the way through.
pub fn part(size: usize, len: usize, at: f64) -> Range<usize> {
    let start = (size.saturating_sub(len) as f64 * at) as usize;
    start..size.min(start + len)
}

/// A case to time, with the least work that any implementation must do.
pub struct Benchmark {
    /// The case.
    pub case: Arc<dyn Case>,
    /// Bytes read and written, forward and backward.
    pub bytes: usize,
    /// Floating-point operations in matrix products.
    pub flops: usize,
    /// Those of them in forward.
    pub forward_flops: usize,
}

impl Benchmark {
    /// For an op with no matrix product.
    pub(crate) fn moving(case: impl Case + 'static, bytes: usize) -> Benchmark {
        Benchmark { case: shared(case), bytes, flops: 0, forward_flops: 0 }
    }

    /// For an op that is one matrix product of this many multiply-adds, and two more in backward.
    pub(crate) fn product(case: impl Case + 'static, bytes: usize, products: usize) -> Benchmark {
        Benchmark { case: shared(case), bytes, flops: 6 * products, forward_flops: 2 * products }
    }
}

/// Everything that is run of one op.
pub struct Op {
    /// The name that `--op` takes.
    pub name: &'static str,
    /// Every option, and both sides of each kernel's thresholds.
    pub cases: fn(DType) -> Vec<Arc<dyn Case>>,
    /// Small random cases.
    pub arbitrary: fn(DType) -> BoxedStrategy<Arc<dyn Case>>,
    /// Cases past 2³¹ elements, or past 2³² where the device has room.
    pub large: fn(Device) -> Vec<Arc<dyn Case>>,
    /// What the numbers of a benchmark's shape are.
    pub axes: &'static str,
    /// The shapes that are timed by default.
    pub shapes: fn(Device) -> &'static [&'static [usize]],
    /// The benchmark of a shape, if it has the right axes.
    pub benchmark: fn(&[usize], DType) -> Option<Benchmark>,
}

impl Op {
    /// The defaults, for an op with no large cases and no benchmark.
    pub(crate) const SMALL: Op = Op {
        name: "",
        cases: |_| Vec::new(),
        arbitrary: |_| unreachable!("every op has random cases"),
        large: |_| Vec::new(),
        axes: "",
        shapes: |_| &[],
        benchmark: |_, _| None,
    };
}

pub fn shared(case: impl Case + 'static) -> Arc<dyn Case> {
    Arc::new(case)
}

pub fn all(cases: impl IntoIterator<Item = impl Case + 'static>) -> Vec<Arc<dyn Case>> {
    cases.into_iter().map(shared).collect()
}

/// Rounds every value once more.
pub fn rounded(values: impl IntoIterator<Item = Real>, dtype: DType) -> Vec<Real> {
    values.into_iter().map(|value| value.rounded(dtype)).collect()
}

/// The rounded sum of each column of a matrix, taken row by row.
pub fn column_sums(terms: &[Real], width: usize, dtype: DType) -> Vec<Real> {
    rounded((0..width).map(|col| Real::sum_in_order(terms.iter().skip(col).step_by(width).copied())), dtype)
}

/// Row `index` of a matrix.
pub fn row(values: &[Real], width: usize, index: usize) -> &[Real] {
    &values[index * width..][..width]
}
