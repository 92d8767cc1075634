use backfuse::{
    Context, DType, Device, Reduction, Result, Returns, Tensor, Var, XentOptions, cross_entropy_with,
    ops::{elementwise::cast, xent::reference::Token},
    shard::Sharding,
};
use backfuse_core::Real;
use proptest::{option, prelude::*, sample::select};

use super::{Loss, REDUCTIONS, Shardable, TokenResults, one_hot, with_extras};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, shared},
    cases::{same_or_f32, size, width},
};

/// One for each regime of the kernels, most with ragged ends.
const WIDTHS: [usize; 9] = [1, 2, 31, 256, 2049, 16_392, 50_257, 151_936, 700_001];
const REUSES: [(bool, bool); 4] = [(false, false), (true, false), (false, true), (true, true)];

pub const PLAIN: Op = Op {
    name: "xent",
    cases: |dtype| {
        let base = Xent::new(Loss::IGNORING, dtype);
        let others = [
            Xent {
                loss_dtype: DType::F32,
                loss: Loss { index: DType::I32, ignored: Some(3), ..base.loss },
                ..base
            },
            Xent::new(Loss { divisor: Some((12.0, false)), ..base.loss }, dtype),
            Xent { rows: 70_000, classes: 3, ..base },
            Xent { rows: 0, ..base },
            Xent { inner: Some(5), classes: 19, ..base },
        ];
        let summed = Xent::new(Loss { reduction: Reduction::Sum, ..base.loss }, dtype);
        all(base.reusing().chain(summed.reusing()).chain(base.at_each_width()).chain(others))
    },
    arbitrary: |dtype| Xent::arbitrary(false, dtype).prop_map(shared).boxed(),
    large: |device| all([Xent::large(Loss::PLAIN, device)]),
    axes: "rows x classes",
    shapes: |device| match device {
        Device::Cpu => &[&[1024, 32_000], &[512, 151_936]],
        _ => &[&[8192, 128_256], &[4096, 151_936], &[16_384, 32_000], &[8192, 50_257]],
    },
    benchmark: |shape, dtype| Xent::new(Loss::PLAIN, dtype).benchmark(shape, 2),
};

pub const UNREDUCED: Op = Op {
    name: "xent_unreduced",
    cases: |dtype| {
        let base = Xent::new(Loss { reduction: Reduction::None, ..Loss::IGNORING }, dtype);
        let others = [
            Xent::new(Loss { divisor: Some((12.0, true)), ..base.loss }, dtype),
            Xent { classes: 5, rows: 64, input: Fill::Normal(12.0), ..base },
            Xent { inner: Some(3), ..base },
        ];
        all(base.reusing().chain(others))
    },
    arbitrary: |dtype| {
        let unreduced =
            |case: Xent| shared(Xent { loss: Loss { reduction: Reduction::None, ..case.loss }, ..case });
        Xent::arbitrary(false, dtype).prop_map(unreduced).boxed()
    },
    large: |device| {
        let base = Xent::large(Loss { reduction: Reduction::None, ..Loss::PLAIN }, device);
        all([Xent { input: Fill::Constant(0.0), ..base }, base])
    },
    benchmark: |shape, dtype| {
        Xent::new(Loss { reduction: Reduction::None, ..Loss::PLAIN }, dtype).benchmark(shape, 3)
    },
    ..PLAIN
};

pub const OPTIONS: Op = Op {
    name: "xent_options",
    cases: |dtype| {
        let base = Xent::new(Loss::LOADED, dtype);
        let others = [
            Xent { input: Fill::Constant(0.5), ..base },
            // Enough rows for each cluster to take several.
            Xent { rows: 1603, classes: 131, ..base },
            Xent {
                classes: 5,
                rows: 64,
                input: Fill::Normal(12.0),
                ..Xent::new(Loss { weighted: true, z_scale: 1e-4, ..Loss::PLAIN }, dtype)
            },
            Xent { in_place: true, overwrite: true, ..base },
            Xent { inner: Some(4), ..base },
            Xent { rows: 0, ..base },
        ];
        all(Loss::each_option().map(|loss| Xent::new(loss, dtype)).chain(base.at_each_width()).chain(others))
    },
    arbitrary: |dtype| Xent::arbitrary(true, dtype).prop_map(shared).boxed(),
    large: |device| all([Xent::large(Loss::LOADED, device)]),
    benchmark: |shape, dtype| {
        Xent::new(Loss { ignored: None, cap: Some(30.0), ..Loss::LOADED }, dtype).benchmark(shape, 2)
    },
    ..PLAIN
};

pub const SOFT_LABELS: Op = Op {
    name: "xent_soft",
    cases: |dtype| {
        let [base, loaded] =
            [Loss::PLAIN, Loss::LOADED].map(|loss| Xent::new(loss, dtype).with_soft_labels(dtype));
        let reduced = REDUCTIONS.map(|reduction| Xent { loss: Loss { reduction, ..loaded.loss }, ..loaded });
        let others = [
            base.with_soft_labels(DType::F32),
            Xent { rows: 1603, classes: 131, ..base },
            Xent { inner: Some(3), ..base },
            Xent { overwrite: true, ..base },
        ];
        let probabilities = [Xent::new(Loss::IGNORING, dtype), Xent::new(Loss::LOADED, dtype), base, loaded]
            .map(Xent::of_probabilities);
        all(base.at_each_width().chain(reduced).chain(others).chain(probabilities))
    },
    arbitrary: |dtype| {
        let case = |(case, labels, probabilities): (Xent, Option<DType>, bool)| {
            let case = labels.map_or(case, |labels| case.with_soft_labels(labels));
            shared(if probabilities || labels.is_none() { case.of_probabilities() } else { case })
        };
        (Xent::arbitrary(true, dtype), option::weighted(0.8, same_or_f32(dtype)), prop::bool::weighted(0.3))
            .prop_map(case)
            .boxed()
    },
    large: |_| Vec::new(),
    benchmark: |shape, dtype| Xent::new(Loss::PLAIN, dtype).with_soft_labels(dtype).benchmark(shape, 3),
    ..PLAIN
};

pub const SOFTMAX: Op = Op {
    name: "xent_softmax",
    cases: |dtype| {
        let base = Xent::new(Loss::IGNORING, dtype);
        let others = [
            Xent { loss_dtype: DType::F32, ..base },
            Xent { inner: Some(3), ..base },
            Xent { overwrite: true, ..Xent::new(Loss::LOADED, dtype) },
            Xent::new(Loss { reduction: Reduction::None, ..base.loss }, dtype),
            base.with_soft_labels(dtype),
        ];
        all(base.at_each_width().chain(others).map(Xent::with_softmax))
    },
    arbitrary: |dtype| Xent::arbitrary(true, dtype).prop_map(|case| shared(case.with_softmax())).boxed(),
    large: |_| Vec::new(),
    benchmark: |shape, dtype| Xent::new(Loss::PLAIN, dtype).with_softmax().benchmark(shape, 3),
    ..PLAIN
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Xent {
    rows: usize,
    pub classes: usize,
    /// The length of an axis after the classes.
    pub inner: Option<usize>,
    dtype: DType,
    input: Fill,
    loss: Loss,
    loss_dtype: DType,
    soft_labels: Option<DType>,
    use_softmax: bool,
    in_place: bool,
    overwrite: bool,
    /// In a window: its first row, and the rows of the whole case, whose hard labels a mean needs.
    window: Option<(usize, usize)>,
}

impl Xent {
    pub fn new(loss: Loss, dtype: DType) -> Xent {
        Xent {
            rows: 7,
            classes: 1003,
            inner: None,
            dtype,
            input: Fill::Normal(2.0),
            loss,
            loss_dtype: dtype,
            soft_labels: None,
            use_softmax: true,
            in_place: false,
            overwrite: false,
            window: None,
        }
    }

    pub fn arbitrary(with_options: bool, dtype: DType) -> impl Strategy<Value = Xent> {
        let data = (size(40), width(5000), option::weighted(0.15, 1..4usize), select(&[0.1, 2.0, 15.0][..]));
        (data, Loss::arbitrary(with_options), same_or_f32(dtype), select(&REUSES[..])).prop_map(
            move |((rows, classes, inner, std), loss, loss_dtype, (in_place, overwrite))| Xent {
                rows,
                classes,
                inner,
                input: Fill::Normal(std),
                loss_dtype,
                in_place,
                overwrite,
                ..Xent::new(loss, dtype)
            },
        )
    }

    fn large(loss: Loss, device: Device) -> Xent {
        Xent {
            rows: if device == Device::Cpu { 16_760 } else { 33_520 },
            classes: 128_256,
            ..Xent::new(loss, DType::Bf16)
        }
    }

    fn reusing(self) -> impl Iterator<Item = Xent> {
        REUSES.into_iter().map(move |(in_place, overwrite)| Xent { in_place, overwrite, ..self })
    }

    fn at_each_width(self) -> impl Iterator<Item = Xent> {
        WIDTHS.into_iter().map(move |classes| Xent {
            rows: if classes > 100_000 { 2 } else { 9 },
            classes,
            ..self
        })
    }

    fn with_soft_labels(self, dtype: DType) -> Xent {
        let returns = Returns { token_accuracy: false, ..self.loss.returns };
        Xent { soft_labels: Some(dtype), loss: Loss { returns, ..self.loss }, ..self }
    }

    fn of_probabilities(self) -> Xent {
        Xent {
            use_softmax: false,
            input: Fill::Positive(0.05),
            loss: Loss { z_scale: 0.0, cap: None, ..self.loss },
            ..self
        }
    }

    fn with_softmax(self) -> Xent {
        Xent { loss: Loss { returns: Returns { softmax: true, ..self.loss.returns }, ..self.loss }, ..self }
    }

    /// `passes` is how many tensors of the logits' size must be read or written.
    fn benchmark(self, shape: &[usize], passes: usize) -> Option<Benchmark> {
        let &[rows, classes] = shape else { return None };
        Some(Benchmark::moving(Xent { rows, classes, ..self }, passes * rows * classes * self.dtype.size()))
    }
}

impl Shardable for Xent {
    fn classes(&self) -> usize {
        self.classes
    }

    fn class_axes(&self) -> Vec<Option<usize>> {
        vec![Some(1)]
    }

    fn run_shard(&self, inputs: &[Var], sharding: Option<Sharding>) -> Result<Vec<Var>> {
        let options = XentOptions {
            axis: if self.inner.is_some() { 1 } else { -1 },
            use_softmax: self.use_softmax,
            loss_dtype: Some(self.loss_dtype),
            in_place: self.in_place,
            overwrite_logits: self.overwrite,
            ..self.loss.options(&inputs[1..], sharding)?
        };
        let logits = if self.overwrite { &copy_with_same_strides(&inputs[0])? } else { &inputs[0] };
        cross_entropy_with(logits, inputs[1].value(), options, self.loss.returns).map(with_extras)
    }
}

impl Case for Xent {
    fn operands(&self) -> Vec<Operand> {
        let shape = [&[self.rows, self.classes], self.inner.as_slice()].concat();
        let labels = match self.soft_labels {
            // They need not sum to 1, and these do not.
            Some(dtype) => Operand::fixed(&shape, dtype, Fill::Positive(1.0 / self.classes as f32)),
            None => self.loss.targets(&[&[self.rows], self.inner.as_slice()].concat(), self.classes),
        };
        [Operand::normal(&shape, self.dtype).filled(self.input)]
            .into_iter()
            .chain(self.loss.operands(labels, self.classes))
            .collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        self.run_shard(inputs, None)
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (inner, (first, all_rows)) = (self.inner.unwrap_or(1), self.window.unwrap_or((0, self.rows)));
        let target = |token: usize| {
            if self.soft_labels.is_some() { Some(None) } else { self.loss.target(inputs[1][token]).map(Some) }
        };
        let template = self.loss.template(
            &Vec::from_iter((0..all_rows * inner).filter_map(target)),
            inputs.get(2).map(|weight| &weight[..]),
        );
        let (mut results, mut grad) = (Vec::new(), vec![Real::default(); inputs[0].len()]);
        let mut softmax = grad.clone();
        for token in 0..self.rows * inner {
            let places =
                (0..self.classes).map(|class| (token / inner * self.classes + class) * inner + token % inner);
            let (input, is_kept, target) = (
                Vec::from_iter(places.clone().map(|at| inputs[0][at])),
                target(first + token).is_some(),
                target(first + token).flatten(),
            );
            let label = if self.soft_labels.is_some() {
                places.clone().map(|at| inputs[1][at]).collect()
            } else {
                one_hot(target, self.classes)
            };
            let distribution =
                Token { input: &input, label: &label, target, use_softmax: self.use_softmax, ..template }
                    .distribution();
            places
                .clone()
                .zip(&distribution.probabilities)
                .for_each(|(at, p)| softmax[at] = p.rounded(self.loss_dtype));
            results.push(is_kept.then(|| TokenResults::new(&distribution, &input, target)));
            if is_kept {
                let gradient =
                    distribution.gradient(upstream[0][token % upstream[0].len()], None, self.dtype);
                places.zip(gradient).for_each(|(at, value)| grad[at] = value);
            }
        }
        let mut outputs = self.loss.outputs(&results, self.loss_dtype);
        outputs.extend(self.loss.returns.softmax.then_some(softmax));
        Expected { outputs, grads: vec![grad] }
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn window(&self, at: f64) -> Option<Window> {
        let (rows, Returns { z_loss, token_accuracy, predicted_tokens, softmax }) =
            (part(self.rows, 3, at), self.loss.returns);
        let (own, reduced) =
            (Some(vec![rows.clone()]), (self.loss.reduction == Reduction::None).then(|| vec![rows.clone()]));
        let outputs = [
            (true, &reduced),
            (z_loss, &reduced),
            (token_accuracy, &reduced),
            (predicted_tokens, &own),
            (softmax, &own),
        ];
        Some(Window {
            case: Box::new(Xent { rows: rows.len(), window: Some((rows.start, self.rows)), ..*self }),
            inputs: vec![
                vec![rows.clone()],
                Vec::from_iter(self.soft_labels.map(|_| rows.clone())),
                Vec::new(),
            ],
            outputs: outputs
                .into_iter()
                .filter(|(wanted, _)| *wanted)
                .map(|(_, part)| part.clone())
                .collect(),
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
