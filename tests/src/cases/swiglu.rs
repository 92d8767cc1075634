use backfuse::{
    Activation, DType, Device, GluInput, GluOptions, Result, Var, glu, glu_linear,
    ops::{
        matmul::reference::{product, transpose},
        swiglu::reference,
    },
};
use backfuse_core::Real;
use proptest::{option, prelude::*, sample::select};

use super::{size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, rounded, shared},
};

const INPUTS: [GluInput<()>; 3] =
    [GluInput::Separate((), ()), GluInput::Packed(()), GluInput::Interleaved(())];

const FALCON: GluOptions = GluOptions { gate_multiplier: 0.37, down_multiplier: 1.7, ..GluOptions::SWIGLU };

/// Each op's usual form.
const VARIANTS: [(GluInput<()>, GluOptions); 3] =
    [(INPUTS[0], GluOptions::SWIGLU), (INPUTS[0], GluOptions::GEGLU), (INPUTS[2], GluOptions::GPT_OSS)];

pub const PLAIN: Op = Op {
    large: |device| {
        // On the CPU, gradients as well would take 26 GB.
        let on_cpu = device == Device::Cpu;
        let base =
            Glu { frozen: on_cpu, ..Glu::new(0, if on_cpu { 58_256 } else { 116_512 }, 36_864, DType::Bf16) };
        let joined = |input| Glu { input, width: base.width / 2, frozen: false, ..base };
        all([Glu { fill: Fill::Constant(1.0), ..base }, base, joined(INPUTS[1]), joined(INPUTS[2])])
    },
    ..op::<0>("swiglu")
};
pub const GEGLU: Op = op::<1>("geglu");
pub const CLAMPED: Op = op::<2>("swiglu_clamped");

pub const LINEAR: Op = Op {
    name: "glu_linear",
    cases: |dtype| {
        let case = |(variant, rows, width, outputs)| Glu {
            outputs: Some(outputs),
            ..Glu::new(variant, rows, width, dtype)
        };
        all([
            (0, 9, 40, 16),
            (1, 33, 7, 5),
            (2, 20, 64, 24),
            (0, 1, 16, 48),
            (1, 2, 8, 96),
            (0, 3, 24, 64),
            (0, 0, 8, 8),
        ]
        .map(case))
    },
    arbitrary: |dtype| {
        let case = move |(variant, rows, width, outputs)| {
            shared(Glu { outputs: Some(outputs), ..Glu::new(variant, rows, width, dtype) })
        };
        (0..VARIANTS.len(), size(30), width(64), size(30)).prop_map(case).boxed()
    },
    axes: "rows x width x outputs",
    shapes: |device| if device == Device::Cpu { &[&[2048, 1536, 576]] } else { &[&[16_384, 3072, 1024]] },
    benchmark: |shape, dtype| {
        let &[rows, width, outputs] = shape else { return None };
        let case = Glu { outputs: Some(outputs), ..Glu::new(0, rows, width, dtype) };
        Some(Benchmark::product(
            case,
            rows * (6 * width + 2 * outputs) * dtype.size(),
            rows * width * outputs,
        ))
    },
    ..Op::SMALL
};

const fn op<const VARIANT: usize>(name: &'static str) -> Op {
    Op {
        name,
        cases: |dtype| {
            let shapes = [(1, 1), (7, 33), (5, 66), (130, 1536), (2, 70_001), (0, 8), (3, 0)];
            let inputs =
                |(rows, width)| INPUTS.map(|input| Glu { input, ..Glu::new(VARIANT, rows, width, dtype) });
            let base = Glu { fill: Fill::Normal(12.0), ..Glu::new(VARIANT, 9, 64, dtype) };
            let options = [
                base.options,
                [FALCON, GluOptions { activation: Activation::GeluTanh, ..FALCON }, GluOptions::DEEPSEEK_V4]
                    [VARIANT],
            ];
            all(shapes.into_iter().flat_map(inputs).chain(options.map(|options| Glu { options, ..base })))
        },
        arbitrary: |dtype| {
            let changes = (select(&[1.0f32, 0.5][..]), select(&[1.0f32, 1.7][..]), option::of(Just(3.0)));
            let case = move |(rows, width, input, std, changes): (_, _, _, _, Option<(_, _, _)>)| {
                let base = Glu { input, fill: Fill::Normal(std), ..Glu::new(VARIANT, rows, width, dtype) };
                let change = |(gate_multiplier, down_multiplier, limit)| GluOptions {
                    gate_multiplier,
                    down_multiplier,
                    limit,
                    ..base.options
                };
                shared(Glu { options: changes.map_or(base.options, change), ..base })
            };
            (size(30), width(300), select(&INPUTS[..]), select(&[1.0f32, 8.0][..]), option::of(changes))
                .prop_map(case)
                .boxed()
        },
        axes: "rows x width",
        shapes: |device| if device == Device::Cpu { &[&[2048, 11_008]] } else { &[&[16_384, 14_336]] },
        benchmark: |shape, dtype| {
            let &[rows, width] = shape else { return None };
            Some(Benchmark::moving(Glu::new(VARIANT, rows, width, dtype), 8 * rows * width * dtype.size()))
        },
        ..Op::SMALL
    }
}

#[derive(Clone, Copy, Debug)]
struct Glu {
    rows: usize,
    width: usize,
    dtype: DType,
    input: GluInput<()>,
    options: GluOptions,
    /// Of a linear layer that follows.
    outputs: Option<usize>,
    fill: Fill,
    frozen: bool,
}

impl Glu {
    fn new(variant: usize, rows: usize, width: usize, dtype: DType) -> Glu {
        let (input, options) = VARIANTS[variant];
        Glu { rows, width, dtype, input, options, outputs: None, fill: Fill::Normal(1.0), frozen: false }
    }

    fn parts(&self) -> usize {
        1 + usize::from(self.input.parts().1.is_some())
    }

    /// The operand and the position of the gate and of `up`, for the result's element `at`.
    fn sources(&self, at: usize) -> [(usize, usize); 2] {
        let first_half = at + at / self.width * self.width;
        match self.input {
            GluInput::Separate(..) => [(0, at), (1, at)],
            GluInput::Packed(()) => [(0, first_half), (0, first_half + self.width)],
            GluInput::Interleaved(()) => [(0, 2 * at), (0, 2 * at + 1)],
        }
    }
}

impl Case for Glu {
    fn operands(&self) -> Vec<Operand> {
        let part = Operand::fixed(&[self.rows, 2 * self.width / self.parts()], self.dtype, self.fill);
        let mut operands = vec![Operand { differentiable: !self.frozen, ..part }; self.parts()];
        operands.extend(self.outputs.map(|outputs| Operand::normal(&[outputs, self.width], self.dtype)));
        operands
    }

    /// Only backward's products with the upstream gradient are rounded on the way.
    fn vendor_may_round(&self, _input: usize) -> bool {
        false
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let input = self.input.with([&inputs[0], &inputs[self.parts() - 1]]);
        Ok(vec![
            inputs
                .get(self.parts())
                .map_or_else(|| glu(input, self.options), |weight| glu_linear(input, weight, self.options))?,
        ])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (Glu { rows, width, dtype, options, .. }, separate) = (*self, self.parts() == 2);
        let members = |at| self.sources(at).map(|(input, position)| inputs[input][position]);
        let forward = |[gate, up]: [Real; 2]| reference::forward(gate, up, options, separate, dtype);
        let mut out = Vec::from_iter((0..rows * width).map(members).map(forward));
        let (mut grads, mut upstream) = (inputs.to_vec(), upstream[0].clone());
        if let Some(outputs) = self.outputs {
            let weight = &inputs[self.parts()];
            let grad_weight = product(&transpose(&upstream, [rows, outputs]), &out, [outputs, rows, width]);
            grads[self.parts()] = rounded(grad_weight, dtype);
            out = rounded(product(&out, &transpose(weight, [outputs, width]), [rows, width, outputs]), dtype);
            upstream = rounded(product(&upstream, weight, [rows, outputs, width]), dtype);
        }
        for (at, &upstream) in upstream.iter().enumerate() {
            let [gate, up] = members(at);
            let own = reference::backward(gate, up, upstream, options, separate, dtype);
            self.sources(at)
                .into_iter()
                .zip(own)
                .for_each(|((input, position), grad)| grads[input][position] = grad);
        }
        Expected { outputs: vec![out], grads }
    }

    fn run_unfused(&self, inputs: &[Var]) -> Option<Result<Vec<Var>>> {
        let (weight, hidden) = (inputs.get(self.parts())?, self.run(&inputs[..self.parts()]));
        Some(hidden.and_then(|hidden| Ok(vec![hidden[0].linear(weight)?])))
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = part(self.rows, 3, at);
        self.outputs.is_none().then(|| Window {
            case: Box::new(Glu { rows: rows.len(), ..*self }),
            inputs: vec![vec![rows.clone()]; 2],
            outputs: vec![Some(vec![rows])],
        })
    }
}
