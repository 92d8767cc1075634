use backfuse::{DType, Device, Result, Var, concat};
use backfuse_core::{Real, broadcast_shapes};
use proptest::{collection::vec, prelude::*, sample::select};

use super::size;
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, rounded, shared},
};

const FORMULAS: [Formula; 23] = {
    use Formula::*;
    [
        Add,
        Sub,
        Mul,
        Div,
        Minimum,
        Scale(-0.37),
        Exp,
        Log,
        Tanh,
        Sigmoid,
        LogSigmoid,
        Clamp(-0.5, 1.0),
        Cast(DType::F32),
        Cast(DType::Bf16),
        Cast(DType::F16),
        Sum,
        Mean,
        SumAxes(0),
        SumAxes(1),
        Broadcast,
        Views,
        Realize,
        Concat,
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
        let case = Elementwise { formula: Formula::Mul, shapes: [shape.to_vec(), shape.to_vec()], dtype };
        Some(Benchmark::moving(case, 8 * rows * width * dtype.size()))
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Formula {
    Add,
    Sub,
    Mul,
    Div,
    Minimum,
    Scale(f32),
    Exp,
    Log,
    Tanh,
    Sigmoid,
    LogSigmoid,
    Clamp(f32, f32),
    Cast(DType),
    Sum,
    Mean,
    /// Over every second axis, from this one.
    SumAxes(usize),
    /// The first input, twice, along its last axis.
    Concat,
    /// The first input, repeated to the shape of both.
    Broadcast,
    /// Axes reversed, flattened, and every second element taken.
    Views,
    Realize,
}

#[derive(Clone, Debug)]
struct Elementwise {
    formula: Formula,
    shapes: [Vec<usize>; 2],
    dtype: DType,
}

impl Formula {
    fn is_binary(self) -> bool {
        matches!(self, Formula::Add | Formula::Sub | Formula::Mul | Formula::Div | Formula::Minimum)
    }
}

/// For each element of `joint`, the element of `shape` that is repeated there.
fn repeats(shape: &[usize], joint: &[usize]) -> Vec<usize> {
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

impl Elementwise {
    fn summed_axes(&self) -> Vec<usize> {
        let Formula::SumAxes(first) = self.formula else { return (0..self.shapes[0].len()).collect() };
        (first..self.shapes[0].len()).step_by(2).collect()
    }

    fn joint_shape(&self) -> Vec<usize> {
        broadcast_shapes(&self.shapes[0], &self.shapes[1]).expect("shapes that broadcast").to_vec()
    }

    /// For each element of the result, the element of `input` that it reads.
    fn sources(&self, input: usize) -> Vec<usize> {
        let shape = &self.shapes[input];
        match self.formula {
            formula if formula.is_binary() || formula == Formula::Broadcast => {
                repeats(shape, &self.joint_shape())
            }
            Formula::Concat => {
                let width = shape.last().map_or(1, |&width| width);
                (0..2 * shape.iter().product::<usize>())
                    .map(|at| at / (2 * width) * width + at % width)
                    .collect()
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
        let fills = match self.formula {
            Formula::Log => [Fill::Positive(1.0); 2],
            Formula::Div => [Fill::Normal(1.0), Fill::Positive(4.0)],
            Formula::Tanh | Formula::Sigmoid | Formula::LogSigmoid => [Fill::Normal(4.0); 2],
            _ => [Fill::Normal(1.0); 2],
        };
        let operand = |input: usize| Operand::normal(&self.shapes[input], self.dtype).filled(fills[input]);
        (0..=usize::from(self.formula.is_binary())).map(operand).collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let (x, count) = (&inputs[0], inputs[0].value().numel());
        Ok(vec![match self.formula {
            Formula::Add => x.add(&inputs[1]),
            Formula::Mul => x.mul(&inputs[1]),
            Formula::Scale(factor) => x.scale(factor),
            Formula::Sub => x.sub(&inputs[1]),
            Formula::Div => x.div(&inputs[1]),
            Formula::Minimum => x.minimum(&inputs[1]),
            Formula::Exp => x.exp(),
            Formula::Log => x.log(),
            Formula::Tanh => x.tanh(),
            Formula::Sigmoid => x.sigmoid(),
            Formula::LogSigmoid => x.log_sigmoid(),
            Formula::Clamp(low, high) => x.clamp(low, high),
            Formula::SumAxes(_) => x.sum_axes(&self.summed_axes()),
            Formula::Concat => {
                let x = if x.shape().is_empty() { &x.reshape(&[1])? } else { x };
                concat(&[x, x], x.shape().len() - 1)
            }
            Formula::Cast(dtype) => x.cast(dtype),
            Formula::Realize => x.realize(),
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
        let (summed, sigmoid) = (self.summed_axes(), Real::sigmoid);
        let sums_shape = Vec::from_iter(
            self.shapes[0]
                .iter()
                .enumerate()
                .map(|(axis, &len)| if summed.contains(&axis) { 1 } else { len }),
        );
        let is_sum = matches!(self.formula, Formula::Sum | Formula::Mean | Formula::SumAxes(_));
        let outputs =
            if is_sum { repeats(&sums_shape, &self.shapes[0]) } else { (0..sources[0].len()).collect() };
        for at in 0..sources[0].len() {
            let [a, b] = [0, inputs.len() - 1].map(|input| inputs[input][sources[input][at]]);
            let (value, slopes) = match self.formula {
                Formula::Add => (a + b, [one, one]),
                Formula::Sub => (a - b, [one, -one]),
                Formula::Mul => (a * b, [b, a]),
                Formula::Div => (a / b, [one / b, -a / b / b]),
                Formula::Minimum if a.value == b.value => (a, [Real::exact(0.5); 2]),
                Formula::Minimum if a.value < b.value => (a, [one, Real::default()]),
                Formula::Minimum => (b, [Real::default(), one]),
                Formula::Log => (a.ln(), [one / a; 2]),
                Formula::Tanh => (a.tanh(), [Real::exact(4.0) * sigmoid(a + a) * sigmoid(-a - a); 2]),
                Formula::Sigmoid => (sigmoid(a), [sigmoid(a) * sigmoid(-a); 2]),
                Formula::LogSigmoid => (-(-a).exp().ln_1p(), [sigmoid(-a); 2]),
                Formula::Clamp(low, high) => {
                    let clamped = a.value.clamp(low.into(), high.into());
                    (Real::exact(clamped), [Real::exact(clamped == a.value); 2])
                }
                Formula::Scale(factor) => (a * Real::exact(factor), [Real::exact(factor); 2]),
                Formula::Exp => (a.exp(), [a.exp().rounded(self.dtype); 2]),
                Formula::Mean => (a, [one / count; 2]),
                _ => (a, [one; 2]),
            };
            values.push(value);
            (0..inputs.len()).for_each(|input| {
                terms[input][sources[input][at]].push(slopes[input] * upstream[0][outputs[at]])
            });
        }
        let output = match self.formula {
            Formula::Sum | Formula::SumAxes(_) => {
                // Columns are summed row by row, and a whole tensor across lanes.
                let add_up = |terms: Vec<Real>| {
                    if self.formula == Formula::Sum {
                        terms.into_iter().sum()
                    } else {
                        Real::sum_in_order(terms)
                    }
                };
                let mut terms = vec![Vec::new(); upstream[0].len()];
                outputs.iter().zip(values).for_each(|(&output, value)| terms[output].push(value));
                rounded(terms.into_iter().map(add_up), self.dtype)
            }
            Formula::Mean => rounded([values.into_iter().sum::<Real>() / count], self.dtype),
            Formula::Cast(dtype) => rounded(values, dtype),
            Formula::Broadcast | Formula::Views | Formula::Realize | Formula::Concat => values,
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
