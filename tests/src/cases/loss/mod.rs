//! The loss family, and the options that its members share.

pub mod linear;
pub mod logits;
pub mod sharded;

use backfuse::{
    DType, Extras, Reduction, Result, Returns, Scalar, Tensor, Var, XentOptions,
    ops::xent::reference::{Distribution, Token},
    shard::Sharding,
};
use backfuse_core::Real;
use proptest::{option, prelude::*, sample::select};

use super::index_dtype;
use crate::{Case, Fill, Operand, case::rounded};

const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::None];
const THREE_EXTRAS: Returns =
    Returns { z_loss: true, token_accuracy: true, predicted_tokens: true, softmax: false };

/// A case whose classes can be split over ranks.
trait Shardable: Case {
    fn classes(&self) -> usize;

    /// The axis of each differentiable input along which it is split, unless every rank has all of it.
    fn class_axes(&self) -> Vec<Option<usize>>;

    fn run_shard(&self, inputs: &[Var], sharding: Option<Sharding>) -> Result<Vec<Var>>;
}

#[derive(Clone, Copy, Debug)]
struct Loss {
    reduction: Reduction,
    index: DType,
    ignored: Option<i64>,
    /// With whether it is given as a tensor.
    divisor: Option<(f32, bool)>,
    weighted: bool,
    smoothing: f32,
    z_scale: f32,
    cap: Option<f32>,
    returns: Returns,
}

impl Loss {
    const PLAIN: Loss = Loss {
        reduction: Reduction::Mean,
        index: DType::I64,
        ignored: None,
        divisor: None,
        weighted: false,
        smoothing: 0.0,
        z_scale: 0.0,
        cap: None,
        returns: Returns { z_loss: false, token_accuracy: false, predicted_tokens: false, softmax: false },
    };
    const IGNORING: Loss = Loss { ignored: Some(-100), ..Loss::PLAIN };
    const LOADED: Loss = Loss {
        weighted: true,
        smoothing: 0.1,
        z_scale: 0.01,
        cap: Some(4.0),
        returns: THREE_EXTRAS,
        ..Loss::IGNORING
    };

    /// Each option alone, then all of them under each reduction.
    fn each_option() -> impl Iterator<Item = Loss> {
        let base = Loss::IGNORING;
        let alone = [
            Loss { weighted: true, ..base },
            Loss { smoothing: 0.2, ..base },
            Loss { smoothing: 1.0, weighted: true, ..base },
            Loss { z_scale: 0.05, ..base },
            Loss { cap: Some(1.5), ..base },
            Loss { cap: Some(1e5), ..base },
            Loss { returns: THREE_EXTRAS, ..base },
            Loss { divisor: Some((12.0, true)), ..Loss::LOADED },
        ];
        alone.into_iter().chain(REDUCTIONS.map(|reduction| Loss { reduction, ..Loss::LOADED }))
    }

    fn arbitrary(with_options: bool) -> impl Strategy<Value = Loss> {
        let basics = (
            select(&REDUCTIONS[..]),
            index_dtype(),
            option::of(select(&[-100, 0][..])),
            option::of((1.0..50.0f32, any::<bool>())),
        );
        let options =
            (any::<[bool; 4]>(), option::of(0.0..1.0f32), option::of(0.0..0.1f32), option::of(1.0..50.0f32));
        (basics, options).prop_map(
            move |((reduction, index, ignored, divisor), (flags, smoothing, z_scale, cap))| {
                let (plain, [weighted, z_loss, token_accuracy, predicted_tokens]) =
                    (Loss { reduction, index, ignored, divisor, ..Loss::PLAIN }, flags);
                let (smoothing, z_scale) = (smoothing.unwrap_or(0.0), z_scale.unwrap_or(0.0));
                let returns = Returns { z_loss, token_accuracy, predicted_tokens, softmax: false };
                if with_options {
                    Loss { weighted, smoothing, z_scale, cap, returns, ..plain }
                } else {
                    plain
                }
            },
        )
    }

    /// The labels, and the class weights if there are any.
    fn operands(&self, labels: Operand, classes: usize) -> impl Iterator<Item = Operand> {
        [labels]
            .into_iter()
            .chain(self.weighted.then(|| Operand::fixed(&[classes], DType::F32, Fill::Positive(1.0))))
    }

    fn targets(&self, shape: &[usize], classes: usize) -> Operand {
        Operand::fixed(shape, self.index, Fill::Indices(classes, self.ignored))
    }

    /// `operands` are those that [`Loss::operands`] describes.
    fn options(&self, operands: &[Var], sharding: Option<Sharding>) -> Result<XentOptions> {
        let divisor = |(value, on_device)| match on_device {
            true => Tensor::from_slice(&[value], &[], operands[0].device()).map(Scalar::Device),
            false => Ok(Scalar::Host(value)),
        };
        Ok(XentOptions {
            ignore_index: self.ignored.unwrap_or(-100),
            reduction: self.reduction,
            weight: operands.get(1).map(|weight| weight.value().clone()),
            label_smoothing: self.smoothing,
            lse_square_scale: self.z_scale,
            softcap: self.cap,
            divisor: self.divisor.map(divisor).transpose()?,
            sharding,
            ..XentOptions::default()
        })
    }

    fn target(&self, value: Real) -> Option<usize> {
        Some(value.value as i64).filter(|&target| Some(target) != self.ignored).map(|target| target as usize)
    }

    /// A token with no input or label yet. `kept` has the class of each kept token, unless its label is soft.
    fn template<'a>(&self, kept: &[Option<usize>], weight: Option<&'a [Real]>) -> Token<'a> {
        let weights = kept
            .iter()
            .map(|class| class.zip(weight).map_or(Real::exact(1.0), |(class, weight)| weight[class]));
        let count = Real::exact(kept.len().max(1) as f64);
        let divisors = match (self.divisor, self.reduction) {
            (Some((divisor, _)), _) => [Real::exact(divisor); 2],
            (None, Reduction::Mean) => {
                [if self.weighted && !kept.is_empty() { weights.sum() } else { count }, count]
            }
            (None, _) => [Real::exact(1.0); 2],
        };
        let Loss { smoothing, z_scale, cap, .. } = *self;
        Token {
            input: &[],
            label: &[],
            target: None,
            weight,
            smoothing,
            z_scale,
            cap,
            temperature: None,
            use_softmax: true,
            divisors,
        }
    }

    /// The loss and the extras but the softmax, from each kept token's results.
    fn outputs(&self, tokens: &[Option<TokenResults>], dtype: DType) -> Vec<Vec<Real>> {
        let all = |value: fn(&TokenResults) -> Real, absent: f64| {
            tokens.iter().map(move |token| token.as_ref().map_or(Real::exact(absent), value))
        };
        let reduced = |value, divisor: usize| match self.reduction {
            Reduction::None => Vec::from_iter(all(value, 0.0)),
            _ => vec![all(value, 0.0).sum::<Real>() / Real::exact(divisor.max(1) as f64)],
        };
        let outputs = [
            Some(rounded(reduced(|token| token.loss, 1), dtype)),
            self.returns.z_loss.then(|| rounded(reduced(|token| token.z_loss, 1), dtype)),
            self.returns.token_accuracy.then(|| reduced(|token| token.hit, tokens.iter().flatten().count())),
            self.returns.predicted_tokens.then(|| all(|token| token.predicted, -1.0).collect()),
        ];
        outputs.into_iter().flatten().collect()
    }
}

struct TokenResults {
    loss: Real,
    z_loss: Real,
    hit: Real,
    predicted: Real,
}

impl TokenResults {
    /// `inputs` are the logits before the cap. Equal ones stay equal, but others may tie or swap once rounded.
    fn new(distribution: &Distribution<'_>, inputs: &[Real], target: Option<usize>) -> TokenResults {
        let logits = &distribution.logits;
        let best =
            (0..logits.len()).rev().max_by(|&a, &b| logits[a].value.total_cmp(&logits[b].value)).unwrap_or(0);
        let is_rival = |&class: &usize| {
            let is_same = class == best || inputs[class] == inputs[best] && inputs[best].error == 0.0;
            !is_same && logits[best].value - logits[class].value <= logits[best].error + logits[class].error
        };
        let rivals = Vec::from_iter((0..logits.len()).filter(is_rival));
        let is_doubtful =
            !rivals.is_empty() && target.is_some_and(|target| target == best || rivals.contains(&target));
        TokenResults {
            loss: distribution.loss(),
            z_loss: distribution.z_loss(),
            hit: Real { value: f64::from(target == Some(best)), error: f64::from(is_doubtful) },
            predicted: Real {
                value: best as f64,
                error: rivals.iter().map(|class| class.abs_diff(best)).max().unwrap_or(0) as f64,
            },
        }
    }
}

fn one_hot(target: Option<usize>, classes: usize) -> Vec<Real> {
    (0..classes).map(|class| Real::exact(Some(class) == target)).collect()
}

fn with_extras((loss, extras): (Var, Extras)) -> Vec<Var> {
    let extras = [extras.z_loss, extras.token_accuracy, extras.predicted_tokens, extras.softmax];
    [loss].into_iter().chain(extras.into_iter().flatten().map(Var::from)).collect()
}
