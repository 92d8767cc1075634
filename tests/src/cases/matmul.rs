use backfuse::{
    DType, Device, MatmulOptions, Result, Var,
    ops::matmul::reference::{product, transpose},
};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select};

use super::size;
use crate::{
    Benchmark, Case, Expected, Op, Operand, Window,
    case::{all, part, rounded, row, shared},
};

/// Each operand's batch axis, if it has one.
const BATCHES: [[Option<usize>; 2]; 5] =
    [[None, None], [Some(3), None], [None, Some(2)], [Some(2), Some(2)], [Some(1), Some(3)]];

pub const OP: Op = Op {
    name: "matmul",
    cases: |dtype| {
        let shapes =
            [[1, 1, 1], [13, 7, 5], [64, 576, 8], [70, 1201, 66], [550, 19, 400], [4, 0, 3], [0, 3, 4]];
        let both = |shape| [false, true].map(|linear| Matmul { linear, ..Matmul::plain(shape, dtype) });
        let base = Matmul { linear: false, ..Matmul::plain([9, 24, 40], dtype) };
        let others = BATCHES
            .map(|batches| Matmul { batches, ..base })
            .into_iter()
            .chain([Matmul { allow_tf32: true, ..base }]);
        all(shapes.into_iter().flat_map(both).chain(others))
    },
    arbitrary: |dtype| {
        let case = move |(rows, depth, cols, batches)| {
            shared(Matmul { batches, linear: false, ..Matmul::plain([rows, depth, cols], dtype) })
        };
        (size(80), size(700), size(90), select(&BATCHES[..])).prop_map(case).boxed()
    },
    large: |device| {
        all([Matmul::plain([if device == Device::Cpu { 16_760 } else { 33_520 }, 16, 128_256], DType::Bf16)])
    },
    axes: "rows x inputs x outputs",
    shapes: |device| {
        if device == Device::Cpu {
            &[&[1024, 576, 1536], &[2048, 2048, 2048]]
        } else {
            &[&[8192, 4096, 4096]]
        }
    },
    benchmark: |shape, dtype| {
        let &[rows, depth, cols] = shape else { return None };
        let bytes = (3 * (rows + cols) * depth + 2 * rows * cols) * dtype.size();
        Some(Benchmark::product(Matmul::plain([rows, depth, cols], dtype), bytes, rows * depth * cols))
    },
};

#[derive(Clone, Copy, Debug)]
struct Matmul {
    rows: usize,
    depth: usize,
    cols: usize,
    dtype: DType,
    batches: [Option<usize>; 2],
    /// Whether the right operand is a linear layer's weight, `[cols, depth]`.
    linear: bool,
    allow_tf32: bool,
}

impl Matmul {
    fn plain([rows, depth, cols]: [usize; 3], dtype: DType) -> Matmul {
        Matmul { rows, depth, cols, dtype, batches: [None; 2], linear: true, allow_tf32: false }
    }
}

impl Case for Matmul {
    fn operands(&self) -> Vec<Operand> {
        let right = if self.linear { [self.cols, self.depth] } else { [self.depth, self.cols] };
        let operand = |(batch, matrix): (Option<usize>, [usize; 2])| {
            Operand::normal(&[batch.as_slice(), &matrix].concat(), self.dtype)
        };
        self.batches.into_iter().zip([[self.rows, self.depth], right]).map(operand).collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let options = MatmulOptions { allow_tf32: self.allow_tf32 };
        Ok(vec![if self.linear {
            inputs[0].linear(&inputs[1])?
        } else {
            inputs[0].matmul_with(&inputs[1], options)?
        }])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (Matmul { rows, depth, cols, .. }, counts) =
            (*self, self.batches.map(|batch| batch.unwrap_or(1)));
        // TF32 has f16's precision, and may be reached by cutting rather than rounding.
        let cut = |values: &[Real]| {
            if self.allow_tf32 {
                rounded(rounded(values.to_vec(), DType::F16), DType::F16)
            } else {
                values.to_vec()
            }
        };
        let (mut out, mut terms) = (Vec::new(), [0, 1].map(|input| vec![Vec::new(); inputs[input].len()]));
        for index in 0..counts[0].max(counts[1]) {
            let (a, b) = (
                cut(row(&inputs[0], rows * depth, index % counts[0])),
                cut(row(&inputs[1], depth * cols, index % counts[1])),
            );
            let (b, upstream) = (
                if self.linear { transpose(&b, [cols, depth]) } else { b },
                cut(row(&upstream[0], rows * cols, index)),
            );
            out.extend(product(&a, &b, [rows, depth, cols]));
            let grad_a = product(&upstream, &transpose(&b, [depth, cols]), [rows, cols, depth]);
            let grad_b = product(&transpose(&a, [rows, depth]), &upstream, [depth, rows, cols]);
            for (input, grad) in
                [grad_a, if self.linear { transpose(&grad_b, [depth, cols]) } else { grad_b }]
                    .into_iter()
                    .enumerate()
            {
                terms[input][index % counts[input] * grad.len()..]
                    .iter_mut()
                    .zip(grad)
                    .for_each(|(terms, term)| terms.push(term));
            }
        }
        let grads =
            terms.map(|terms| rounded(terms.into_iter().map(|terms| terms.into_iter().sum()), self.dtype));
        Expected { outputs: vec![rounded(out, self.dtype)], grads: grads.into() }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let (rows, cols) = (part(self.rows, 5, at), part(self.cols, 5, at));
        let case = Box::new(Matmul { rows: rows.len(), cols: cols.len(), ..*self });
        Some(Window {
            case,
            inputs: vec![vec![rows.clone()], vec![cols.clone()]],
            outputs: vec![Some(vec![rows, cols])],
        })
    }
}
