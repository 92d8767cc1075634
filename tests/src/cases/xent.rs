use backfuse::{
    Context, DType, Device, Reduction, Result, Scalar, Tensor, Var, XentOptions, cross_entropy,
    ops::{elementwise::cast, xent::reference},
};
use backfuse_core::Real;
use proptest::{option, prelude::*, sample::select};

use super::{index_dtype, same_or_f32, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, rounded, row, shared},
};

const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::None];

pub const OP: Op = Op {
    name: "xent",
    cases: |dtype| {
        let base = Xent { ignored: Some(-100), ..Xent::plain(7, 1003, dtype) };
        let reuses = [(false, false), (true, false), (false, true), (true, true)];
        let options = REDUCTIONS.into_iter().flat_map(|reduction| {
            reuses.map(|(in_place, overwrite)| Xent { reduction, in_place, overwrite, ..base })
        });
        let widths = [1, 2, 31, 256, 2049, 16_392, 50_257, 151_936, 700_001].map(|classes| Xent {
            rows: 5,
            classes,
            ..base
        });
        let others = [
            Xent { loss_dtype: DType::F32, index: DType::I32, ignored: Some(3), ..base },
            Xent { divisor: Some((12.0, false)), ..base },
            Xent { divisor: Some((12.0, true)), reduction: Reduction::None, ..base },
            Xent { classes: 5, rows: 64, logits: Fill::Normal(12.0), reduction: Reduction::None, ..base },
            Xent { rows: 70_000, classes: 3, ..base },
            Xent { rows: 0, ..base },
        ];
        all(options.chain(widths).chain(others))
    },
    arbitrary: |dtype| {
        let data = (
            size(40),
            width(5000),
            select(&[0.1, 2.0, 15.0][..]),
            index_dtype(),
            option::of(select(&[-100, 0][..])),
        );
        let options = (
            select(&REDUCTIONS[..]),
            same_or_f32(dtype),
            option::of((1.0..50.0f32, any::<bool>())),
            any::<[bool; 2]>(),
        );
        let case = move |(
            (rows, classes, std, index, ignored),
            (reduction, loss_dtype, divisor, [in_place, overwrite]),
        ): (_, (_, _, _, [bool; 2]))| {
            shared(Xent {
                rows,
                classes,
                dtype,
                logits: Fill::Normal(std),
                index,
                ignored,
                reduction,
                loss_dtype,
                divisor,
                in_place,
                overwrite,
            })
        };
        (data, options).prop_map(case).boxed()
    },
    large: |device| {
        let base = Xent::plain(if device == Device::Cpu { 16_760 } else { 33_520 }, 128_256, DType::Bf16);
        let unreduced = Xent { reduction: Reduction::None, ..base };
        all([Xent { logits: Fill::Constant(0.0), ..unreduced }, unreduced, base])
    },
    axes: "rows x classes",
    shapes: |device| match device {
        Device::Cpu => &[&[1024, 32_000], &[512, 151_936]],
        _ => &[&[8192, 128_256], &[4096, 151_936], &[16_384, 32_000], &[8192, 50_257]],
    },
    benchmark: |shape, dtype| {
        let &[rows, classes] = shape else { return None };
        Some(Benchmark {
            case: shared(Xent::plain(rows, classes, dtype)),
            bytes: 2 * rows * classes * dtype.size(),
            flops: 0,
        })
    },
};

#[derive(Clone, Copy, Debug)]
struct Xent {
    rows: usize,
    classes: usize,
    dtype: DType,
    logits: Fill,
    index: DType,
    ignored: Option<i64>,
    reduction: Reduction,
    loss_dtype: DType,
    /// With whether it is given as a tensor.
    divisor: Option<(f32, bool)>,
    in_place: bool,
    overwrite: bool,
}

impl Xent {
    fn plain(rows: usize, classes: usize, dtype: DType) -> Xent {
        let (logits, index, reduction) = (Fill::Normal(2.0), DType::I64, Reduction::Mean);
        Xent {
            rows,
            classes,
            dtype,
            logits,
            index,
            ignored: None,
            reduction,
            loss_dtype: dtype,
            divisor: None,
            in_place: false,
            overwrite: false,
        }
    }
}

impl Case for Xent {
    fn operands(&self) -> Vec<Operand> {
        let targets = Operand::fixed(&[self.rows], self.index, Fill::Indices(self.classes, self.ignored));
        vec![Operand::normal(&[self.rows, self.classes], self.dtype).filled(self.logits), targets]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let divisor = |(value, on_device)| match on_device {
            true => Tensor::from_slice(&[value], &[], inputs[0].device()).map(Scalar::Device),
            false => Ok(Scalar::Host(value)),
        };
        let options = XentOptions {
            ignore_index: self.ignored.unwrap_or(-100),
            reduction: self.reduction,
            loss_dtype: Some(self.loss_dtype),
            divisor: self.divisor.map(divisor).transpose()?,
            in_place: self.in_place,
            overwrite_logits: self.overwrite,
        };
        let logits = if self.overwrite { &copy_with_same_strides(&inputs[0])? } else { &inputs[0] };
        Ok(vec![cross_entropy(logits, inputs[1].value(), options)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let target =
            |index: usize| Some(inputs[1][index].value as i64).filter(|&target| Some(target) != self.ignored);
        let kept = (0..self.rows).filter_map(target).count() as f32;
        let divisor = Real::exact(
            self.divisor
                .map_or(if self.reduction == Reduction::Mean { kept } else { 1.0 }, |(value, _)| value),
        );
        let (mut losses, mut grad) =
            (vec![Real::default(); self.rows], vec![Real::default(); inputs[0].len()]);
        for (index, target) in (0..self.rows).filter_map(|index| Some((index, target(index)? as usize))) {
            let (logits, upstream) =
                (row(&inputs[0], self.classes, index), upstream[0][index % upstream[0].len()]);
            losses[index] = reference::loss(logits, target, divisor);
            grad[index * self.classes..][..self.classes]
                .copy_from_slice(&reference::gradient(logits, target, divisor, upstream, self.dtype));
        }
        let loss = if self.reduction == Reduction::None { losses } else { vec![losses.into_iter().sum()] };
        Expected { outputs: vec![rounded(loss, self.loss_dtype)], grads: vec![grad] }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = part(self.rows, 3, at);
        let divisor = (self.reduction == Reduction::Mean).then_some((self.rows as f32, false));
        let output = (self.reduction == Reduction::None).then(|| vec![rows.clone()]);
        Some(Window {
            case: Box::new(Xent { rows: rows.len(), divisor, ..*self }),
            inputs: vec![vec![rows]; 2],
            outputs: vec![output],
        })
    }
}

/// A tracked copy to give up, as oddly laid out as the original.
fn copy_with_same_strides(logits: &Var) -> Result<Var> {
    let copy = |ctx: &Context, [logits]: [&Tensor; 1], _| {
        let layout = logits.layout();
        let whole = if logits.numel() == 0 { 0 } else { layout.offset() + layout.span() };
        let memory = logits.with_layout(backfuse::Layout::contiguous(&[whole])?)?;
        Ok((cast(ctx, &memory, logits.dtype())?.with_layout(layout.clone())?, ()))
    };
    backfuse::apply("copy", [logits], copy, |_, _, upstream, _| Ok([Some(upstream.clone())]))
}
