use backfuse::{
    Chunking, DType, Device, Head, LogProbOptions, Reduction, Result, Var, XentOptions, cross_entropy,
    linear_cross_entropy_with, linear_log_probs,
    ops::{
        matmul::reference::{product, transpose},
        xent::reference::Token,
    },
    shard::Sharding,
};
use backfuse_core::Real;
use proptest::{option, prelude::*};

use super::{Loss, REDUCTIONS, Shardable, TokenResults, one_hot, with_extras};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand,
    case::{all, rounded, row, shared},
    cases::{size, width},
};

/// What a main gradient starts at.
const MAIN_GRAD: f32 = 0.125;

pub const LOSS: Op = Op {
    name: "linear_xent",
    cases: |dtype| {
        let base = Linear::new(Loss::IGNORING, dtype);
        let reduced = REDUCTIONS
            .into_iter()
            .flat_map(|reduction| Linear::new(Loss { reduction, ..Loss::PLAIN }, dtype).in_each_way());
        let options =
            Loss::each_option().map(|loss| Linear { bias: true, ..Linear::new(loss, dtype) }.in_chunks_of(8));
        let sizes = [[0, 8, 5], [1, 1, 1], [300, 7, 9], [3, 16, 50_257]].map(|shape| base.sized(shape));
        all(reduced.chain(options).chain(sizes))
    },
    arbitrary: |dtype| Linear::arbitrary(dtype).prop_map(shared).boxed(),
    large: |device| {
        // More than 2^32 logits in all, and on a GPU in one chunk.
        let scratch_bytes = (device != Device::Cpu).then_some(10 << 30);
        let base = Linear::new(Loss::PLAIN, DType::Bf16).sized([
            if device == Device::Cpu { 16_760 } else { 33_520 },
            64,
            128_256,
        ]);
        all([Linear { chunking: Chunking { scratch_bytes, ..base.chunking }, ..base }])
    },
    axes: "tokens x width x classes",
    shapes: |device| match device {
        Device::Cpu => &[&[1024, 576, 49_152]],
        _ => &[&[8192, 4096, 128_256], &[16_384, 1024, 151_936]],
    },
    benchmark: |shape, dtype| Linear::new(Loss::PLAIN, dtype).benchmark(shape),
};

pub const HALF_IGNORED: Op = Op {
    name: "linear_xent_half",
    cases: |dtype| {
        let unreduced = Loss { reduction: Reduction::None, ..Loss::LOADED };
        let [base, loaded] = [Loss::IGNORING, unreduced]
            .map(|loss| Linear { spare_kept: Some(0), ..Linear::new(loss, dtype) });
        let others =
            [Linear { spare_kept: Some(3), ..loaded }, base.sized([1, 8, 5]), base.sized([2500, 4, 6])];
        all(base.in_each_way().chain(loaded.in_each_way()).chain(others))
    },
    arbitrary: |dtype| {
        let case = |(case, spare): (Linear, usize)| {
            shared(Linear {
                spare_kept: Some(spare),
                loss: Loss { ignored: Some(-100), ..case.loss },
                ..case
            })
        };
        (Linear::arbitrary(dtype), 0..4usize).prop_map(case).boxed()
    },
    large: |_| Vec::new(),
    benchmark: |shape, dtype| {
        Linear { spare_kept: Some(0), ..Linear::new(Loss::IGNORING, dtype) }.benchmark(shape)
    },
    ..LOSS
};

pub const LOG_PROBS: Op = Op {
    name: "log_probs",
    cases: |dtype| {
        let base = Linear::new(Loss::IGNORING, dtype).of_log_probs(0.9).sized([130, 40, 515]);
        let others = [
            Linear { loss: Loss { cap: Some(1.5), ..base.loss }, ..base },
            base.of_log_probs(1.0),
            base.sized([3, 16, 50_257]),
        ];
        // Upstream values of both signs cancel in the bias's gradient, which few tokens keep distinct.
        all(base
            .in_each_way()
            .map(|case| if case.bias { case.sized([6, 8, 30_011]) } else { case })
            .chain(others))
    },
    arbitrary: |dtype| {
        (Linear::arbitrary(dtype), 0.5..2.0f32)
            .prop_map(|(case, temperature)| shared(case.of_log_probs(temperature)))
            .boxed()
    },
    large: |_| Vec::new(),
    benchmark: |shape, dtype| Linear::new(Loss::PLAIN, dtype).of_log_probs(0.7).benchmark(shape),
    ..LOSS
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Linear {
    tokens: usize,
    width: usize,
    pub classes: usize,
    dtype: DType,
    loss: Loss,
    pub bias: bool,
    main_grad: bool,
    chunking: Chunking,
    /// If set, half the tokens are ignored, and `most_kept` is this many more than the rest.
    spare_kept: Option<usize>,
    /// If set, the outputs are log-probabilities and entropies.
    temperature: Option<f32>,
    /// Whether ranks each round their part of the hidden states' gradient.
    pub is_sharded: bool,
}

impl Linear {
    pub fn new(loss: Loss, dtype: DType) -> Linear {
        let chunking = Chunking::default();
        Linear {
            tokens: 50,
            width: 40,
            classes: 515,
            dtype,
            loss,
            bias: false,
            main_grad: false,
            chunking,
            spare_kept: None,
            temperature: None,
            is_sharded: false,
        }
    }

    pub fn arbitrary(dtype: DType) -> impl Strategy<Value = Linear> {
        let sizes = (size(40), width(40), width(300));
        (sizes, Loss::arbitrary(true), any::<[bool; 2]>(), prop::bool::weighted(0.3), option::of(1..20usize))
            .prop_map(move |(sizes, loss, [bias, main_grad], recompute, most_tokens)| {
                let chunking = Chunking { most_tokens, recompute, ..Chunking::default() };
                Linear { bias, main_grad, chunking, ..Linear::new(loss, dtype).sized(sizes.into()) }
            })
    }

    fn sized(self, [tokens, width, classes]: [usize; 3]) -> Linear {
        Linear { tokens, width, classes, ..self }
    }

    pub fn in_chunks_of(self, tokens: usize) -> Linear {
        Linear { chunking: Chunking { most_tokens: Some(tokens), ..self.chunking }, ..self }
    }

    /// In one chunk or several, with and without a main gradient, and recomputed.
    fn in_each_way(self) -> impl Iterator<Item = Linear> {
        let recomputed =
            Linear { chunking: Chunking { recompute: true, ..self.chunking }, ..self }.in_chunks_of(8);
        [self, self.in_chunks_of(4), recomputed]
            .into_iter()
            .flat_map(|case| [case, Linear { main_grad: true, bias: true, ..case }])
    }

    pub fn of_log_probs(self, temperature: f32) -> Linear {
        let Loss { index, ignored, cap, .. } = self.loss;
        Linear {
            temperature: Some(temperature),
            loss: Loss { reduction: Reduction::None, index, ignored, cap, ..Loss::PLAIN },
            ..self
        }
    }

    fn benchmark(self, shape: &[usize]) -> Option<Benchmark> {
        let case = self.sized(shape.try_into().ok()?);
        let computed = if self.spare_kept.is_some() { case.tokens / 2 } else { case.tokens };
        let bytes = 2 * (case.tokens + case.classes) * case.width * self.dtype.size();
        Some(Benchmark::product(case, bytes, computed * case.width * case.classes))
    }

    fn differentiable_inputs(&self) -> usize {
        2 + usize::from(self.bias)
    }
}

impl Shardable for Linear {
    fn classes(&self) -> usize {
        self.classes
    }

    fn class_axes(&self) -> Vec<Option<usize>> {
        [None, Some(0), Some(0)][..self.differentiable_inputs()].into()
    }

    fn run_shard(&self, inputs: &[Var], sharding: Option<Sharding>) -> Result<Vec<Var>> {
        let (layer, labels) = inputs.split_at(self.differentiable_inputs());
        let chunking =
            Chunking { most_kept: self.spare_kept.map(|spare| self.tokens / 2 + spare), ..self.chunking };
        let (head, options) =
            (Head { weight: &layer[1], bias: layer.get(2), chunking }, self.loss.options(labels, sharding)?);
        let Some(temperature) = self.temperature else {
            return linear_cross_entropy_with(&layer[0], head, labels[0].value(), options, self.loss.returns)
                .map(with_extras);
        };
        let XentOptions { softcap, ignore_index, sharding, .. } = options;
        let options = LogProbOptions { temperature, softcap, ignore_index, sharding };
        linear_log_probs(&layer[0], head, labels[0].value(), options)
            .map(|(log_probs, entropies)| vec![log_probs, entropies])
    }
}

impl Case for Linear {
    fn operands(&self) -> Vec<Operand> {
        // Logits of about 1, whose rounding leaves the bounds tight.
        let weight = Operand::normal(&[self.classes, self.width], self.dtype)
            .filled(Fill::Normal((self.width as f32).sqrt().recip()));
        let layer = [
            Operand::normal(&[self.tokens, self.width], self.dtype),
            Operand { main_grad: self.main_grad.then_some(MAIN_GRAD), ..weight },
            Operand::normal(&[self.classes], self.dtype).filled(Fill::Normal(0.5)),
        ];
        let targets = self.loss.targets(&[self.tokens], self.classes);
        let targets = if self.spare_kept.is_some() {
            targets.filled(Fill::HalfOne(self.classes, -100))
        } else {
            targets
        };
        layer
            .into_iter()
            .take(self.differentiable_inputs())
            .chain(self.loss.operands(targets, self.classes))
            .collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        self.run_shard(inputs, None)
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (Linear { tokens, width, classes, dtype, .. }, (layer, labels)) =
            (*self, inputs.split_at(self.differentiable_inputs()));
        let products = product(&layer[0], &transpose(&layer[1], [classes, width]), [tokens, width, classes]);
        let biased =
            |(at, logit): (usize, Real)| layer.get(2).map_or(logit, |bias| logit + bias[at % classes]);
        let logits = rounded(products.into_iter().enumerate().map(biased), dtype);
        let targets = Vec::from_iter(labels[0].iter().map(|&target| self.loss.target(target)));
        let kept = Vec::from_iter(targets.iter().copied().filter(Option::is_some));
        let template = Token {
            temperature: self.temperature,
            ..self.loss.template(&kept, labels.get(1).map(|weight| &weight[..]))
        };

        let (mut results, mut entropies, mut by_logit) = (Vec::new(), Vec::new(), Vec::new());
        for (token, &target) in targets.iter().enumerate() {
            let (input, label, given) = (
                row(&logits, classes, token),
                one_hot(target, classes),
                upstream[0][token % upstream[0].len()],
            );
            let distribution = Token { input, label: &label, target, ..template }.distribution();
            results.push(target.map(|_| TokenResults::new(&distribution, input, target)));
            entropies.push(target.map_or(Real::default(), |_| distribution.entropy()));
            by_logit.extend(match (target, self.temperature) {
                (None, _) => vec![Real::default(); classes],
                (_, None) => distribution.gradient(given, None, dtype),
                (_, Some(_)) => distribution.gradient(-given, Some(upstream[1][token]), dtype),
            });
        }
        let mut outputs = self.loss.outputs(&results, DType::F32);
        if self.temperature.is_some() {
            outputs = vec![outputs[0].iter().map(|&loss| -loss).collect(), entropies];
        }

        let (by_class, parts) = (
            transpose(&by_logit, [tokens, classes]),
            if self.is_sharded { rounded(by_logit.clone(), dtype) } else { by_logit },
        );
        let by_weight = product(&by_class, &layer[0], [classes, tokens, width]);
        // Each chunk's addition rounds.
        let chunks = tokens.div_ceil(self.chunking.most_tokens.unwrap_or(usize::MAX));
        let into_main_grad =
            |sum: Real| (1..chunks).fold(sum + Real::exact(MAIN_GRAD), |sum, _| sum + Real::default());
        let grads = [
            rounded(product(&parts, &layer[1], [tokens, classes, width]), dtype),
            if self.main_grad {
                by_weight.into_iter().map(into_main_grad).collect()
            } else {
                rounded(by_weight, dtype)
            },
            rounded(
                (0..classes).map(|class| Real::sum_in_order(row(&by_class, tokens, class).to_vec())),
                dtype,
            ),
        ];
        Expected { outputs, grads: grads[..layer.len()].into() }
    }

    fn differentiable_outputs(&self) -> usize {
        1 + usize::from(self.temperature.is_some())
    }

    fn run_unfused(&self, inputs: &[Var]) -> Option<Result<Vec<Var>>> {
        let run = || {
            let options = XentOptions {
                loss_dtype: Some(DType::F32),
                in_place: true,
                ..self.loss.options(&inputs[2..], None)?
            };
            let (logits, target) = (inputs[0].linear(&inputs[1])?, inputs[2].value());
            let Some(temperature) = self.temperature else {
                return Ok(vec![cross_entropy(
                    &logits,
                    target,
                    XentOptions { overwrite_logits: true, ..options },
                )?]);
            };
            // These logits are small enough for a softmax without its shift.
            let logits = logits.cast(DType::F32)?.scale(temperature.recip())?;
            let (terms, log_probs) = (logits.exp()?, cross_entropy(&logits, target, options)?.scale(-1.0)?);
            let totals = terms.sum_axes(&[1])?;
            Ok(vec![log_probs, totals.log()?.sub(&terms.mul(&logits)?.sum_axes(&[1])?.div(&totals)?)?])
        };
        (!self.bias).then(run)
    }
}
