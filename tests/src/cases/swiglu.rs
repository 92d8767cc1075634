use backfuse::{DType, Device, Result, Var, ops::swiglu::reference, swiglu, swiglu_packed};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select};

use super::{size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, row, shared},
};

pub const OP: Op = Op {
    name: "swiglu",
    cases: |dtype| {
        let shapes = [(1, 1), (7, 33), (5, 66), (130, 1536), (2, 70_001), (0, 8), (3, 0)];
        let both = |(rows, width)| {
            [false, true].map(|packed| Swiglu { packed, ..Swiglu::plain(rows, width, dtype) })
        };
        all(shapes
            .into_iter()
            .flat_map(both)
            .chain([Swiglu { fill: Fill::Normal(40.0), ..Swiglu::plain(9, 64, dtype) }]))
    },
    arbitrary: |dtype| {
        let case = move |(rows, width, packed, std)| {
            shared(Swiglu { packed, fill: Fill::Normal(std), ..Swiglu::plain(rows, width, dtype) })
        };
        (size(60), width(700), any::<bool>(), select(&[1.0f32, 8.0][..])).prop_map(case).boxed()
    },
    large: |device| {
        // On the CPU, gradients as well would take 26 GB.
        let on_cpu = device == Device::Cpu;
        let base = Swiglu {
            frozen: on_cpu,
            ..Swiglu::plain(if on_cpu { 58_256 } else { 116_512 }, 36_864, DType::Bf16)
        };
        all([
            Swiglu { fill: Fill::Constant(1.0), ..base },
            base,
            Swiglu { packed: true, width: base.width / 2, frozen: false, ..base },
        ])
    },
    axes: "rows x width",
    shapes: |device| if device == Device::Cpu { &[&[2048, 11_008]] } else { &[&[16_384, 14_336]] },
    benchmark: |shape, dtype| {
        let &[rows, width] = shape else { return None };
        Some(Benchmark {
            case: shared(Swiglu::plain(rows, width, dtype)),
            bytes: 8 * rows * width * dtype.size(),
            flops: 0,
        })
    },
};

#[derive(Clone, Copy, Debug)]
struct Swiglu {
    rows: usize,
    width: usize,
    dtype: DType,
    packed: bool,
    fill: Fill,
    frozen: bool,
}

impl Swiglu {
    fn plain(rows: usize, width: usize, dtype: DType) -> Swiglu {
        Swiglu { rows, width, dtype, packed: false, fill: Fill::Normal(1.0), frozen: false }
    }
}

impl Case for Swiglu {
    fn operands(&self) -> Vec<Operand> {
        let (width, count) = if self.packed { (2 * self.width, 1) } else { (self.width, 2) };
        vec![
            Operand {
                differentiable: !self.frozen,
                ..Operand::fixed(&[self.rows, width], self.dtype, self.fill)
            };
            count
        ]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        Ok(vec![if self.packed { swiglu_packed(&inputs[0])? } else { swiglu(&inputs[0], &inputs[1])? }])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let mut expected = Expected { outputs: vec![Vec::new()], grads: vec![Vec::new(); inputs.len()] };
        for index in 0..self.rows {
            let (gate, up) = match self.packed {
                true => row(&inputs[0], 2 * self.width, index).split_at(self.width),
                false => (row(&inputs[0], self.width, index), row(&inputs[1], self.width, index)),
            };
            let (cols, upstream) = (0..self.width, row(&upstream[0], self.width, index));
            expected.outputs[0].extend(
                cols.clone().map(|col| reference::forward(gate[col], up[col], self.packed, self.dtype)),
            );
            for which in 0..2 {
                let grads = cols
                    .clone()
                    .map(|col| reference::backward(gate[col], up[col], upstream[col], self.dtype)[which]);
                expected.grads[which % inputs.len()].extend(grads);
            }
        }
        expected
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = part(self.rows, 3, at);
        Some(Window {
            case: Box::new(Swiglu { rows: rows.len(), ..*self }),
            inputs: vec![vec![rows.clone()]; 2],
            outputs: vec![Some(vec![rows])],
        })
    }
}
