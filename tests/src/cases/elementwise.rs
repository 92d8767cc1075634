use backfuse::{DType, Device, Result, Var};
use backfuse_core::{Real, broadcast_shapes};
use proptest::{collection::vec, prelude::*, sample::select};

use super::size;
use crate::{
    Benchmark, Case, Expected, Op, Operand, Window,
    case::{all, part, rounded, shared},
};

const FORMULAS: [Formula; 11] = {
    use Formula::*;
    [
        Add,
        Mul,
        Scale(-0.37),
        Exp,
        Cast(DType::F32),
        Cast(DType::Bf16),
        Cast(DType::F16),
        Sum,
        Mean,
        Broadcast,
        Views,
    ]
};

pub const OP: Op = Op {
    name: "elementwise",
    cases: |dtype| {
        let shapes: [[&[usize]; 2]; 7] = [
            [&[], &[]],
            [&[3, 67], &[3, 67]],
            [&[2, 1, 40], &[5, 1]],
            [&[2500, 72], &[72]],
            [&[2, 70_001], &[2, 1]],
            [&[3, 1, 4, 1, 2], &[2, 1, 3, 1]],
            [&[0, 3], &[3]],
        ];
        all(shapes.into_iter().flat_map(|shapes| {
            FORMULAS.map(|formula| Elementwise { formula, shapes: shapes.map(Vec::from), dtype })
        }))
    },
    arbitrary: |dtype| {
        let case = move |(formula, axes, skipped): (_, Vec<(usize, [bool; 2])>, usize)| {
            let shape = |input: usize| axes.iter().map(move |&(len, full)| if full[input] { len } else { 1 });
            shared(Elementwise {
                formula,
                shapes: [shape(0).collect(), shape(1).skip(skipped).collect()],
                dtype,
            })
        };
        (select(&FORMULAS[..]), vec((size(37), [proptest::bool::weighted(0.75); 2]), 0..4), 0..3usize)
            .prop_map(case)
            .boxed()
    },
    large: |device| {
        let shapes = [vec![1_048_577, 4096], vec![4096]];
        if device == Device::Cpu {
            Vec::new()
        } else {
            all([Elementwise { formula: Formula::Add, shapes, dtype: DType::Bf16 }])
        }
    },
    axes: "rows x width, of a product",
    shapes: |device| if device == Device::Cpu { &[&[4096, 4096]] } else { &[&[32_768, 4096]] },
    benchmark: |shape, dtype| {
        let &[rows, width] = shape else { return None };
        let case =
            shared(Elementwise { formula: Formula::Mul, shapes: [shape.to_vec(), shape.to_vec()], dtype });
        Some(Benchmark { case, bytes: 8 * rows * width * dtype.size(), flops: 0 })
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Formula {
    Add,
    Mul,
    Scale(f32),
    Exp,
    Cast(DType),
    Sum,
    Mean,
    /// The first input, repeated to the shape of both.
    Broadcast,
    /// Axes reversed, flattened, and every second element taken.
    Views,
}

#[derive(Clone, Debug)]
struct Elementwise {
    formula: Formula,
    shapes: [Vec<usize>; 2],
    dtype: DType,
}

impl Elementwise {
    fn joint_shape(&self) -> Vec<usize> {
        broadcast_shapes(&self.shapes[0], &self.shapes[1]).expect("shapes that broadcast").to_vec()
    }

    /// For each element of the result, the element of `input` that it reads.
    fn sources(&self, input: usize) -> Vec<usize> {
        let shape = &self.shapes[input];
        match self.formula {
            Formula::Add | Formula::Mul | Formula::Broadcast => {
                let joint = self.joint_shape();
                let source = |mut rest: usize| {
                    let (mut source, mut stride) = (0, 1);
                    for (len, joint_len) in shape.iter().rev().zip(joint.iter().rev()) {
                        (source, stride, rest) =
                            (source + rest % joint_len % len * stride, stride * len, rest / joint_len);
                    }
                    source
                };
                (0..joint.iter().product()).map(source).collect()
            }
            Formula::Views => {
                let source = |at: usize| {
                    shape
                        .iter()
                        .fold((0, at), |(source, rest), len| (source * len + rest % len, rest / len))
                        .0
                };
                (0..shape.iter().product()).step_by(2).map(source).collect()
            }
            _ => (0..shape.iter().product()).collect(),
        }
    }
}

impl Case for Elementwise {
    fn operands(&self) -> Vec<Operand> {
        let count = if matches!(self.formula, Formula::Add | Formula::Mul) { 2 } else { 1 };
        self.shapes[..count].iter().map(|shape| Operand::normal(shape, self.dtype)).collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let (x, count) = (&inputs[0], inputs[0].value().numel());
        Ok(vec![match self.formula {
            Formula::Add => x.add(&inputs[1]),
            Formula::Mul => x.mul(&inputs[1]),
            Formula::Scale(factor) => x.scale(factor),
            Formula::Exp => x.exp(),
            Formula::Cast(dtype) => x.cast(dtype),
            Formula::Sum => x.sum(),
            Formula::Mean => x.mean(),
            Formula::Broadcast => x.broadcast_to(&self.joint_shape())?.contiguous(),
            Formula::Views => x
                .permute(&(0..x.shape().len()).rev().collect::<Vec<_>>())?
                .reshape(&[count])?
                .slice(0, 0, count.div_ceil(2), 2),
        }?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (sources, one): (Vec<_>, _) =
            ((0..inputs.len()).map(|input| self.sources(input)).collect(), Real::exact(1.0));
        let count = Real::exact(inputs[0].len() as f64);
        let (mut values, mut terms): (_, Vec<_>) =
            (Vec::new(), inputs.iter().map(|input| vec![Vec::new(); input.len()]).collect());
        for at in 0..sources[0].len() {
            let [a, b] = [0, inputs.len() - 1].map(|input| inputs[input][sources[input][at]]);
            let (value, slopes) = match self.formula {
                Formula::Add => (a + b, [one, one]),
                Formula::Mul => (a * b, [b, a]),
                Formula::Scale(factor) => (a * Real::exact(factor), [Real::exact(factor); 2]),
                Formula::Exp => (a.exp(), [a.exp().rounded(self.dtype); 2]),
                Formula::Mean => (a, [one / count; 2]),
                _ => (a, [one; 2]),
            };
            values.push(value);
            (0..inputs.len()).for_each(|input| {
                terms[input][sources[input][at]].push(slopes[input] * upstream[0][at % upstream[0].len()])
            });
        }
        let output = match self.formula {
            Formula::Sum => rounded([values.into_iter().sum()], self.dtype),
            Formula::Mean => rounded([values.into_iter().sum::<Real>() / count], self.dtype),
            Formula::Cast(dtype) => rounded(values, dtype),
            Formula::Broadcast | Formula::Views => values,
            _ => rounded(values, self.dtype),
        };
        let total = |terms: Vec<Vec<Real>>| rounded(terms.into_iter().map(Real::sum_in_order), self.dtype);
        Expected { outputs: vec![output], grads: terms.into_iter().map(total).collect() }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = part(self.shapes[0][0], 3, at);
        let inputs = self
            .shapes
            .iter()
            .map(|shape| if shape.len() == 2 { vec![rows.clone()] } else { Vec::new() })
            .collect();
        let shapes = self
            .shapes
            .clone()
            .map(|shape| if shape.len() == 2 { vec![rows.len(), shape[1]] } else { shape });
        Some(Window {
            case: Box::new(Elementwise { shapes, ..*self }),
            inputs,
            outputs: vec![Some(vec![rows])],
        })
    }
}
