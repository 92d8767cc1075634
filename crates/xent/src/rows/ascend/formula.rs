//! What a block's rows are scored by, apart from their logits. What belongs to a token is a column.

use backfuse_aclnn::{Array, Block, Indices, Queue};
use backfuse_tensor::{DType, Scalar};

use crate::{criterion::Criterion, rows::Pass, tokens::ascend::Targets};

/// Every step costs a launch, so each asks this whether anything needs it.
#[derive(Clone)]
pub struct Formula<'a> {
    pub queue: Queue<'a>,
    pub criterion: &'a Criterion,
    /// The tokens' results, now or from the summaries.
    pub wants_results: bool,
    pub wants_gradient: bool,
    pub wants_softmax: bool,
    pub wants_entropy: bool,
    /// One or the other.
    pub target: Option<Target<'a>>,
    pub soft: Option<Array<'a>>,
}

impl<'a> Formula<'a> {
    pub fn new(
        queue: Queue<'a>,
        pass: &Pass<'a>,
        (targets, soft): (Option<&Targets<'a>>, Option<Array<'a>>),
        summarises: bool,
    ) -> Self {
        let (criterion, wants_results) = (pass.criterion, summarises || pass.results.is_some());
        Formula {
            queue,
            criterion,
            wants_results,
            wants_gradient: pass.gradient.is_some(),
            wants_softmax: pass.softmax.is_some(),
            wants_entropy: criterion.temperature.is_some() && (wants_results || pass.upstream[1].is_some()),
            target: targets.map(|targets| Target::new(criterion, &targets.classes)),
            soft,
        }
    }

    pub fn block(&self, block: &Block) -> Formula<'a> {
        let target = self.target.as_ref().map(|target| target.block(block));
        Formula { target, soft: self.soft.as_ref().map(|soft| soft.block(block)), ..*self }
    }

    pub fn has_shares(&self) -> bool {
        self.soft.is_some() || self.criterion.options.label_smoothing > 0.0
    }

    pub fn predicts(&self) -> bool {
        self.wants_results && self.criterion.predicts()
    }

    /// Of this rank's classes, in the `shape` of the logits, with 0 at a target.
    pub fn shares(&self, shape: &[usize]) -> Option<Array<'a>> {
        let Criterion { options, classes, .. } = self.criterion;
        let labels = self.has_shares().then(|| match &self.soft {
            Some(soft) => soft * (1.0 - options.label_smoothing) + self.criterion.even_share(),
            None => self.queue.constant(self.criterion.even_share(), DType::F32),
        })?;
        let own = |weights| self.queue.array(weights).narrow(0, classes.own.start, classes.own.len());
        let shares = options.weight.iter().fold(labels, |labels, weights| labels * own(weights));
        Some(if self.target.is_some() {
            self.without_target(shares.broadcast_to(shape).copy())
        } else {
            shares
        })
    }

    /// `matrix`, which nothing else may share, with 0 at the targets.
    pub fn without_target(&self, matrix: Array<'a>) -> Array<'a> {
        self.with_target(matrix, self.target.as_ref().map(|_| self.queue.constant(0.0, DType::F32)))
    }

    /// `matrix`, which nothing else may share, with `values` at the targets.
    pub fn with_target(&self, matrix: Array<'a>, values: Option<Array<'a>>) -> Array<'a> {
        let Some((Target { class, is_elsewhere }, values)) = self.target.as_ref().zip(values) else {
            return matrix;
        };
        let keep = |values, elsewhere: &Array<'a>| elsewhere.choose(matrix.columns(class), values);
        let outcome = matrix.put_columns(class, &is_elsewhere.iter().fold(values, keep));
        matrix.failed_if(outcome)
    }

    /// The targets' elements of `matrix`, and 0 for those that another rank holds.
    pub fn at_target(&self, matrix: &Array<'a>) -> Option<Array<'a>> {
        let Target { class, is_elsewhere } = self.target.as_ref()?;
        Some(is_elsewhere.iter().fold(matrix.columns(class), |own, elsewhere| elsewhere.choose(0.0, own)))
    }

    /// The first class whose logit is `max`, among all ranks' classes.
    pub fn first_at(&self, logits: &Array<'a>, max: &Array<'a>) -> Array<'a> {
        logits.equals(max).first_true() + self.criterion.classes.own.start
    }
}

/// Each row's target.
#[derive(Clone)]
pub struct Target<'a> {
    /// Among this rank's classes, and 0 if it is elsewhere.
    pub class: Indices<'a>,
    is_elsewhere: Option<Array<'a>>,
}

impl<'a> Target<'a> {
    fn new(criterion: &Criterion, classes: &Indices<'a>) -> Target<'a> {
        let own = &criterion.classes.own;
        let local =
            criterion.classes.group.as_ref().map(|_| (classes.values() - own.start).within(own.len()));
        let (class, is_elsewhere) = local.unzip();
        Target { class: class.unwrap_or_else(|| classes.clone()), is_elsewhere }
    }

    fn block(&self, block: &Block) -> Target<'a> {
        Target {
            class: self.class.block(block),
            is_elsewhere: self.is_elsewhere.as_ref().map(|flags| flags.block(block)),
        }
    }
}

/// What multiplies the rows' terms.
pub struct Factors<'a> {
    /// Of the cross entropy, and NaN for a bad target.
    pub scale: Array<'a>,
    pub z_scale: Option<Array<'a>>,
    /// A target's class weight, times the part of the label that it has.
    pub label: Option<Array<'a>>,
    /// Of the loss and of the entropy.
    pub upstream: [Option<Array<'a>>; 2],
}

impl<'a> Factors<'a> {
    pub fn new(
        formula: &Formula<'a>,
        targets: Option<&Targets<'a>>,
        upstream: [Option<Array<'a>>; 2],
    ) -> Factors<'a> {
        let (queue, Criterion { options, divisors, .. }) = (formula.queue, formula.criterion);
        let invert = |divisor: &Scalar| {
            let divisor = queue.scalar(divisor).column();
            divisor.equals(0.0).choose(0.0, divisor.recip())
        };
        let (part, z_scale) =
            (1.0 - options.label_smoothing + formula.criterion.even_share(), options.lse_square_scale);
        let label = |targets: &Targets<'a>| match &options.weight {
            Some(weights) => queue.array(weights).rows(&targets.classes) * part,
            None => queue.constant(part, DType::F32),
        };
        Factors {
            scale: targets
                .iter()
                .fold(invert(&divisors[0]), |scale, targets| targets.is_bad.choose(f32::NAN, scale)),
            z_scale: (z_scale > 0.0).then(|| invert(&divisors[1]) * z_scale),
            label: targets.map(|targets| label(targets).column()),
            upstream,
        }
    }

    pub fn block(&self, block: &Block) -> Factors<'a> {
        let part = |column: &Option<Array<'a>>| column.as_ref().map(|column| column.block(block));
        Factors {
            scale: self.scale.block(block),
            z_scale: self.z_scale.clone(),
            label: part(&self.label),
            upstream: self.upstream.each_ref().map(part),
        }
    }
}

/// Those of a block's results that are wanted.
#[derive(Default)]
pub struct Outcome<'a> {
    pub loss: Option<Array<'a>>,
    pub z_loss: Option<Array<'a>>,
    pub entropy: Option<Array<'a>>,
    pub best: Option<Array<'a>>,
    pub softmax: Option<Array<'a>>,
    /// Without the upstream value, unless there is a temperature.
    pub gradient: Option<Array<'a>>,
}

/// A class without a share adds nothing, even if it is impossible.
pub fn unless_zero<'a>(shares: &Array<'a>, values: Array<'a>) -> Array<'a> {
    shares.equals(0.0).choose(0.0, values)
}

/// Of those that there are.
pub fn sum<'a, const N: usize>(terms: [Option<Array<'a>>; N]) -> Option<Array<'a>> {
    terms.into_iter().flatten().reduce(|sum, term| sum + term)
}
