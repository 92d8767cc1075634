use backfuse::{DType, Device, NormOptions, Result, Var, ops::norm::reference, rms_norm};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select};

use super::{same_or_f32, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, rounded, row, shared},
};

pub const OP: Op = Op {
    name: "norm",
    cases: |dtype| {
        let shapes = [
            (5, 1),
            (4, 123),
            (300, 128),
            (33, 576),
            (3000, 130),
            (9, 4096),
            (5, 16_392),
            (4, 65_536),
            (3, 4099),
            (0, 8),
            (3, 0),
        ];
        let base = Norm::plain(6, 72, dtype);
        let options = [
            Norm { options: NormOptions { eps: 0.5, offset: 1.0 }, ..base },
            Norm { weight: DType::F32, ..base },
        ];
        all(shapes.map(|(rows, width)| Norm::plain(rows, width, dtype)).into_iter().chain(options))
    },
    arbitrary: |dtype| {
        let case = move |(rows, width, weight, eps, offset)| {
            shared(Norm { weight, options: NormOptions { eps, offset }, ..Norm::plain(rows, width, dtype) })
        };
        (size(200), width(1500), same_or_f32(dtype), select(&[1e-6f32, 1e-2][..]), select(&[0.0f32, 1.0][..]))
            .prop_map(case)
            .boxed()
    },
    large: |device| {
        let base = Norm::plain(if device == Device::Cpu { 524_289 } else { 1_048_577 }, 4096, DType::Bf16);
        all([Norm { fill: Fill::Constant(1.0), ..base }, base])
    },
    axes: "rows x width",
    shapes: |device| match device {
        Device::Cpu => &[&[4096, 4096], &[64, 1024]],
        _ => &[&[32_768, 4096], &[524_288, 128], &[512, 1024]],
    },
    benchmark: |shape, dtype| {
        let &[rows, width] = shape else { return None };
        Some(Benchmark {
            case: shared(Norm::plain(rows, width, dtype)),
            bytes: 5 * rows * width * dtype.size(),
            flops: 0,
        })
    },
};

#[derive(Clone, Copy, Debug)]
struct Norm {
    rows: usize,
    width: usize,
    dtype: DType,
    weight: DType,
    fill: Fill,
    options: NormOptions,
}

impl Norm {
    fn plain(rows: usize, width: usize, dtype: DType) -> Norm {
        Norm { rows, width, dtype, weight: dtype, fill: Fill::Normal(1.0), options: NormOptions::default() }
    }
}

impl Case for Norm {
    fn operands(&self) -> Vec<Operand> {
        [Operand::normal(&[self.rows, self.width], self.dtype), Operand::normal(&[self.width], self.weight)]
            .map(|operand| operand.filled(self.fill))
            .into()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        Ok(vec![rms_norm(&inputs[0], &inputs[1], self.options)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (x, dy) =
            (|index| row(&inputs[0], self.width, index), |index| row(&upstream[0], self.width, index));
        let y = (0..self.rows)
            .flat_map(|index| reference::forward(x(index), &inputs[1], self.options, self.dtype));
        let rows: Vec<_> = (0..self.rows)
            .map(|index| reference::backward(x(index), &inputs[1], dy(index), self.options, self.dtype))
            .collect();
        let grad_weight =
            (0..self.width).map(|col| Real::sum_in_order(rows.iter().map(|[_, terms]| terms[col])));
        let grad_x = rows.iter().flat_map(|[grad, _]| grad).copied();
        Expected {
            outputs: vec![y.collect()],
            grads: vec![grad_x.collect(), rounded(grad_weight, self.weight)],
        }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = part(self.rows, 3, at);
        Some(Window {
            case: Box::new(Norm { rows: rows.len(), ..*self }),
            inputs: vec![vec![rows.clone()], vec![]],
            outputs: vec![Some(vec![rows])],
        })
    }
}
