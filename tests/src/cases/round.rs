use backfuse::{DType, Device, Result, Var};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select};

use super::size;
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, shared},
};

const INTEGERS: [DType; 3] = [DType::I16, DType::I32, DType::I64];

pub const OP: Op = Op {
    name: "round",
    cases: |dtype| {
        let shapes = [[1, 1], [3, 67], [3, 22_001], [0, 3]];
        all(shapes.into_iter().flat_map(|shape| INTEGERS.map(|to| Round { shape, dtype, to })))
    },
    arbitrary: |dtype| {
        let case = move |(rows, width, to)| shared(Round { shape: [rows, width], dtype, to });
        (size(20), size(300), select(&INTEGERS[..])).prop_map(case).boxed()
    },
    large: |device| {
        all((device != Device::Cpu).then_some(Round {
            shape: [1_048_577, 4096],
            dtype: DType::Bf16,
            to: DType::I16,
        }))
    },
    axes: "rows x width",
    shapes: |device| if device == Device::Cpu { &[&[4096, 4096]] } else { &[&[32_768, 4096]] },
    benchmark: |shape, dtype| {
        let shape @ [rows, width] = shape.try_into().ok()?;
        Some(Benchmark::moving(Round { shape, dtype, to: DType::I64 }, rows * width * (dtype.size() + 8)))
    },
};

#[derive(Clone, Copy, Debug)]
struct Round {
    shape: [usize; 2],
    dtype: DType,
    to: DType,
}

impl Case for Round {
    /// At this size, many 16-bit numbers are ties.
    fn operands(&self) -> Vec<Operand> {
        vec![Operand::fixed(&self.shape, self.dtype, Fill::Normal(100.0))]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        Ok(vec![inputs[0].round_to_integers(self.to)?.into()])
    }

    fn reference(&self, inputs: &[Vec<Real>], _: &[Vec<Real>]) -> Expected {
        Expected {
            outputs: vec![inputs[0].iter().map(|x| Real::exact(x.value.round_ties_even())).collect()],
            grads: Vec::new(),
        }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = vec![part(self.shape[0], 3, at)];
        let case = Box::new(Round { shape: [rows[0].len(), self.shape[1]], ..*self });
        Some(Window { case, inputs: vec![rows.clone()], outputs: vec![Some(rows)] })
    }
}
