use backfuse::{
    Casting, DType, Device, NormOptions, Result, Var, add_rms_norm, gated_rms_norm, layer_norm,
    ops::norm::reference::{self, Formula, Kind, Row},
    rms_norm,
};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select};

use super::{same_or_f32, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, column_sums, part, row, shared},
};

pub const RMS: Op = Op {
    shapes: |device| match device {
        Device::Cpu => &[&[4096, 4096], &[64, 1024]],
        _ => &[&[32_768, 4096], &[524_288, 128], &[512, 1024]],
    },
    ..op::<0>("norm")
};
pub const ADD: Op = op::<1>("add_norm");
pub const GATED: Op = Op {
    shapes: |device| if device == Device::Cpu { &[&[131_072, 128]] } else { &[&[1_048_576, 128]] },
    ..op::<2>("gated_norm")
};
pub const LAYER: Op = op::<3>("layer_norm");

const fn op<const KIND: usize>(name: &'static str) -> Op {
    Op {
        name,
        cases: |dtype| all(Norm::cases(Kind::ALL[KIND], dtype)),
        arbitrary: |dtype| {
            let case = move |(rows, width, parameters, options, has): (_, _, _, _, [bool; 2])| {
                let base = Norm::plain(Kind::ALL[KIND], rows, width, dtype);
                let has_weight = has[0] || matches!(base.kind, Kind::AddRms | Kind::GatedRms);
                shared(Norm {
                    parameters,
                    options,
                    has_weight,
                    has_side: base.has_side && (has[1] || base.kind != Kind::Layer),
                    ..base
                })
            };
            (size(200), width(1500), same_or_f32(dtype), options(), [proptest::bool::weighted(0.8); 2])
                .prop_map(case)
                .boxed()
        },
        large: |device| {
            let rows = if device == Device::Cpu { 524_289 } else { 1_048_577 };
            let base = Norm::plain(Kind::ALL[KIND], rows, 4096, DType::Bf16);
            match base.kind {
                Kind::Rms => all([Norm { fill: Fill::Constant(1.0), ..base }, base]),
                Kind::Layer => all([base]),
                // With their second matrices, these fit only a GPU.
                _ => all((device != Device::Cpu).then_some(Norm { rows: 524_289, ..base })),
            }
        },
        axes: "rows x width",
        shapes: |device| if device == Device::Cpu { &[&[4096, 4096]] } else { &[&[32_768, 4096]] },
        benchmark: |shape, dtype| {
            let &[rows, width] = shape else { return None };
            // Two leaves would each need a copy of the one gradient, which the values inside a model do not.
            let case = Norm {
                side_frozen: Kind::ALL[KIND] == Kind::AddRms,
                ..Norm::plain(Kind::ALL[KIND], rows, width, dtype)
            };
            let passes = if matches!(case.kind, Kind::AddRms | Kind::GatedRms) { 8 } else { 5 };
            Some(Benchmark::moving(case, passes * rows * width * dtype.size()))
        },
    }
}

pub fn options() -> impl Strategy<Value = NormOptions> {
    let castings = select(&[Casting::Llama, Casting::Gemma, Casting::None][..]);
    (select(&[1e-6f32, 1e-2][..]), select(&[0.0f32, 1.0][..]), castings)
        .prop_map(|(eps, offset, casting)| NormOptions { eps, offset, casting })
}

#[derive(Clone, Copy, Debug)]
struct Norm {
    kind: Kind,
    rows: usize,
    width: usize,
    dtype: DType,
    /// Of the weight and the bias.
    parameters: DType,
    has_weight: bool,
    /// The residual, the gate or the bias.
    has_side: bool,
    side_frozen: bool,
    fill: Fill,
    options: NormOptions,
}

impl Norm {
    fn plain(kind: Kind, rows: usize, width: usize, dtype: DType) -> Norm {
        let (fill, options, has_side) = (Fill::Normal(1.0), NormOptions::default(), kind != Kind::Rms);
        Norm {
            kind,
            rows,
            width,
            dtype,
            parameters: dtype,
            has_weight: true,
            has_side,
            side_frozen: false,
            fill,
            options,
        }
    }

    fn cases(kind: Kind, dtype: DType) -> Vec<Norm> {
        let shapes = [
            (5, 1),
            (4, 123),
            (300, 128),
            (33, 576),
            (3000, 130),
            (9, 4096),
            (3, 4099),
            (5, 16_392),
            (3, 262_144),
            (0, 8),
            (3, 0),
        ];
        let mut cases = Vec::from(shapes.map(|(rows, width)| Norm::plain(kind, rows, width, dtype)));
        let base = Norm::plain(kind, 6, 72, dtype);
        cases.push(Norm { parameters: DType::F32, ..base });
        cases.extend(
            [Casting::Llama, Casting::Gemma, Casting::None]
                .map(|casting| Norm { options: NormOptions { eps: 0.3, offset: 1.0, casting }, ..base }),
        );
        if matches!(kind, Kind::Rms | Kind::Layer) {
            cases.push(Norm { has_weight: false, options: NormOptions::GEMMA, ..base });
            cases.push(Norm {
                has_weight: kind == Kind::Layer,
                has_side: false,
                fill: Fill::Positive(3.0),
                ..base
            });
        }
        cases
    }

    fn side_has_rows(&self) -> bool {
        self.has_side && self.kind != Kind::Layer
    }

    /// Of the operands: `x`, then the weight and the side where they are present.
    fn split<'a, T>(&self, inputs: &'a [T]) -> (&'a T, Option<&'a T>, Option<&'a T>) {
        (&inputs[0], inputs.get(1).filter(|_| self.has_weight), inputs.last().filter(|_| self.has_side))
    }

    fn present<T>(&self, [x, weight, side]: [T; 3]) -> Vec<T> {
        [Some(x), self.has_weight.then_some(weight), self.has_side.then_some(side)]
            .into_iter()
            .flatten()
            .collect()
    }
}

impl Case for Norm {
    fn operands(&self) -> Vec<Operand> {
        let matrix = Operand::normal(&[self.rows, self.width], self.dtype).filled(self.fill);
        let vector = Operand::normal(&[self.width], self.parameters).filled(self.fill);
        let side = Operand {
            differentiable: !self.side_frozen,
            ..if self.side_has_rows() { &matrix } else { &vector }.clone()
        };
        self.present([matrix, vector, side])
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let ((x, weight, side), options) = (self.split(inputs), self.options);
        match self.kind {
            Kind::Rms => Ok(vec![rms_norm(x, weight, options)?]),
            Kind::AddRms => {
                add_rms_norm(x, &inputs[2], &inputs[1], options).map(|(normed, summed)| vec![normed, summed])
            }
            Kind::GatedRms => Ok(vec![gated_rms_norm(x, &inputs[2], &inputs[1], options)?]),
            Kind::Layer => Ok(vec![layer_norm(x, weight, side, options.eps)?]),
        }
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let options =
            if self.kind == Kind::Layer { NormOptions { offset: 0.0, ..self.options } } else { self.options };
        let formula =
            Formula::new(self.kind, options, self.dtype, self.has_weight.then_some(self.parameters));
        let ((x, weight, side), zeros) = (self.split(inputs), vec![Real::default(); self.width]);
        let (mut outputs, mut grads) = (vec![Vec::new(); upstream.len()], [const { Vec::new() }; 3]);
        for index in 0..self.rows {
            let own = |matrix| row(matrix, self.width, index);
            let side = if self.side_has_rows() { own(&inputs[2]) } else { side.unwrap_or(&zeros) };
            let row = Row { x: own(x), side, weight: weight.unwrap_or(&zeros) };
            outputs.iter_mut().zip(reference::forward(&formula, row)).for_each(|(all, own)| all.extend(own));
            let terms =
                reference::backward(&formula, row, [own(&upstream[0]), own(&upstream[upstream.len() - 1])]);
            grads.iter_mut().zip(terms).for_each(|(all, own)| all.extend(own));
        }
        let ([grad_x, of_weight, of_side], total) =
            (grads, |terms: Vec<Real>| column_sums(&terms, self.width, self.parameters));
        let grad_side = if self.side_has_rows() { of_side } else { total(of_side) };
        Expected { outputs, grads: self.present([grad_x, total(of_weight), grad_side]) }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = vec![part(self.rows, 3, at)];
        Some(Window {
            case: Box::new(Norm { rows: rows[0].len(), ..*self }),
            inputs: self.present([
                rows.clone(),
                vec![],
                if self.side_has_rows() { rows.clone() } else { vec![] },
            ]),
            outputs: vec![Some(rows); 2],
        })
    }
}
