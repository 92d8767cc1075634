use backfuse::{DType, Device, Reduction, Result, Var, l1_loss};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select};

use super::size;
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, rounded, shared},
};

const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::None];

pub const OP: Op = Op {
    name: "l1_loss",
    cases: |dtype| {
        let shapes = [[1, 1], [3, 67], [2, 8192], [3, 22_001], [0, 3]];
        all(shapes.into_iter().flat_map(|shape| REDUCTIONS.map(|reduction| L1::new(shape, dtype, reduction))))
    },
    arbitrary: |dtype| {
        let case = move |(rows, width, reduction)| shared(L1::new([rows, width], dtype, reduction));
        (size(20), size(70), select(&REDUCTIONS[..])).prop_map(case).boxed()
    },
    large: |device| {
        all((device != Device::Cpu).then(|| L1::new([1_048_577, 4096], DType::Bf16, Reduction::None)))
    },
    axes: "rows x width",
    shapes: |device| if device == Device::Cpu { &[&[4096, 4096]] } else { &[&[32_768, 4096]] },
    benchmark: |shape, dtype| {
        let case = L1::new(shape.try_into().ok()?, dtype, Reduction::Mean);
        Some(Benchmark::moving(case, 6 * case.count * dtype.size()))
    },
};

#[derive(Clone, Copy, Debug)]
struct L1 {
    shape: [usize; 2],
    dtype: DType,
    reduction: Reduction,
    /// What a mean divides by, also in a window.
    count: usize,
}

impl L1 {
    fn new(shape: [usize; 2], dtype: DType, reduction: Reduction) -> L1 {
        L1 { shape, dtype, reduction, count: shape[0] * shape[1] }
    }
}

impl Case for L1 {
    /// Small enough for f16 to hold their sum.
    fn operands(&self) -> Vec<Operand> {
        vec![Operand::normal(&self.shape, self.dtype).filled(Fill::Normal(0.25)); 2]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        Ok(vec![l1_loss(&inputs[0], &inputs[1], self.reduction)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let differences = inputs[0].iter().zip(&inputs[1]).map(|(&x, &target)| x - target);
        let sign = |difference: Real| {
            Real::exact(i32::from(difference.value > 0.0) - i32::from(difference.value < 0.0))
        };
        let losses = differences.clone().map(|difference| difference * sign(difference));
        let divisor = Real::exact(if self.reduction == Reduction::Mean { self.count as f64 } else { 1.0 });
        let loss = if self.reduction == Reduction::None {
            losses.collect()
        } else {
            vec![losses.sum::<Real>() / divisor]
        };
        let grad = differences
            .zip(upstream[0].iter().cycle())
            .map(|(difference, &dy)| dy * sign(difference) / divisor);
        let grad = rounded(grad, self.dtype);
        Expected {
            outputs: vec![rounded(loss, self.dtype)],
            grads: vec![grad.clone(), grad.into_iter().map(|grad| -grad).collect()],
        }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = vec![part(self.shape[0], 3, at)];
        Some(Window {
            case: Box::new(L1 { shape: [rows[0].len(), self.shape[1]], ..*self }),
            inputs: vec![rows.clone(); 2],
            outputs: vec![(self.reduction == Reduction::None).then_some(rows)],
        })
    }
}
