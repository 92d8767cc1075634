//! A pass, a block of rows at a time.

mod conclusion;
mod formula;
mod probabilities;
mod scan;
mod summary;

use backfuse_aclnn::{Array, Block, Indices, Operand, Queue};
use backfuse_tensor::{DType, Result, Tensor};

use self::{
    formula::{Factors, Formula, Outcome},
    summary::Summary,
};
use super::{Pass, Tokens};
use crate::{criterion::Results, tokens::ascend::Targets};

/// What the temporaries take with every option. The plain loss needs no more than any composed op.
pub const MOST_BYTES_PER_LOGIT: usize = 40;

/// The vendor's loss keeps scratch for each row on the chip, and does not check that it fits.
const MOST_ROWS: usize = 200_000;

pub fn run(queue: Queue<'_>, pass: &Pass<'_>, labels: &Tensor, summaries: Option<&Tensor>) -> Result<()> {
    let (criterion, rows, labels) = (pass.criterion, Rows::new(queue, pass), queue.array(labels));
    let (options, [count, classes]) = (&criterion.options, [0, 1].map(|axis| pass.logits.shape()[axis]));
    let soft = labels.dtype().is_float().then(|| rows.read(&labels));
    let targets = soft
        .is_none()
        .then(|| Targets::new(&rows.read(&labels.flat()), criterion.classes.all, options.ignore_index));
    targets.iter().try_for_each(|targets| targets.report(criterion.op, |row| rows.token(row)))?;
    let formula = Formula::new(queue, pass, (targets.as_ref(), soft), summaries.is_some());

    let is_plain = !formula.has_shares() && criterion.temperature.is_none() && options.softcap.is_none();
    let room = if is_plain { usize::MAX } else { pass.workspace / MOST_BYTES_PER_LOGIT };
    let blocks = queue.blocks_within(&[count], classes, room.min(MOST_ROWS * classes));
    let part = |tensor, block| queue.array(tensor).block(block);
    if let Some(out) = summaries {
        let summarise = |block| scan::summarise(&formula.block(block), &part(pass.logits, block));
        return blocks.iter().try_for_each(|block| summarise(block).store(&part(out, block)));
    }
    let upstream = pass.upstream.map(|upstream| {
        queue
            .optional(upstream)
            .map(|values| if values.numel() > 1 { rows.read(&values.flat()) } else { values }.column())
    });
    let factors = Factors::new(&formula, targets.as_ref(), upstream);
    blocks.iter().try_for_each(|block| {
        let (formula, factors, logits) =
            (formula.block(block), factors.block(block), part(pass.logits, block));
        let merge =
            |all| Summary::merge(&formula, &queue.array(all).narrow(1, block.0[0].start, block.0[0].len()));
        let outcome = match options.use_softmax {
            true => scan::outcome(&formula, &factors, &logits, pass.gathered.map(merge)),
            false => probabilities::outcome(&formula, &factors, &logits),
        };
        let upstream = factors.upstream[0].as_ref().filter(|_| criterion.temperature.is_none());
        Writer { queue, pass, rows: &rows, targets: targets.as_ref(), block }.write(outcome, upstream)
    })
}

pub fn write_ignored(queue: Queue<'_>, pass: &Pass<'_>) -> Result<()> {
    let (rows, results) =
        (Rows::new(queue, pass), pass.results.expect("nothing else is asked of ignored tokens"));
    let count = pass.logits.shape()[0];
    let all = Block(std::iter::once(0..count).collect());
    outputs(results)
        .try_for_each(|(out, blank)| rows.write(&all, out, &queue.full(&[count], blank, out.dtype())))
}

/// Each result that is wanted, with what an ignored token gets.
fn outputs<'a>(results: &Results) -> impl Iterator<Item = (&Tensor, Operand<'a>)> {
    let floats =
        [&results.losses].into_iter().chain(&results.z_losses).chain(&results.entropies).chain(&results.hits);
    floats.map(|out| (out, 0.0.into())).chain(results.predicted.iter().map(|out| (out, (-1i64).into())))
}

/// Which token each row belongs to.
enum Rows<'a> {
    From { first: usize, count: usize },
    Listed(Indices<'a>),
}

impl<'a> Rows<'a> {
    fn new(queue: Queue<'a>, pass: &Pass<'_>) -> Rows<'a> {
        match pass.tokens {
            &Tokens::From(first) => Rows::From { first, count: pass.logits.shape()[0] },
            Tokens::Listed(listed) => {
                // SAFETY: the list is ours, and comes from sorting the tokens.
                Rows::Listed(unsafe { Indices::trusted(queue.array(listed), pass.criterion.tokens()) })
            }
        }
    }

    /// From an array whose first axis has all the tokens.
    fn read(&self, all: &Array<'a>) -> Array<'a> {
        match self {
            &Rows::From { first, count } => all.narrow(0, first, count),
            Rows::Listed(tokens) => all.rows(tokens),
        }
    }

    fn write(&self, block: &Block, out: &Tensor, values: &Array<'a>) -> Result<()> {
        let (out, values) = (values.queue().array(out).flat(), values.flat());
        match self {
            Rows::From { .. } => self.read(&out).block(block).assign(values),
            Rows::Listed(tokens) => out.put_rows(&tokens.block(block), &values),
        }
    }

    fn token(&self, row: &Indices<'a>) -> Array<'a> {
        match self {
            Rows::From { first, .. } => row.values() + *first,
            Rows::Listed(tokens) => tokens.values().rows(row),
        }
    }
}

/// Puts a block's outcome where the pass wants it.
struct Writer<'b, 'a> {
    queue: Queue<'a>,
    pass: &'b Pass<'b>,
    rows: &'b Rows<'a>,
    targets: Option<&'b Targets<'a>>,
    block: &'b Block,
}

impl<'a> Writer<'_, 'a> {
    /// `upstream` multiplies the rounded gradient.
    fn write(&self, outcome: Outcome<'a>, upstream: Option<&Array<'a>>) -> Result<()> {
        let Writer { queue, pass, block, .. } = *self;
        let is_ignored = self.targets.map(|targets| targets.is_ignored.block(block));
        if let Some(results) = pass.results {
            // A row of NaN predicts class 0.
            let best = outcome.best.map(|best| best.within(pass.criterion.classes.all).0.values().clone());
            let hits = results.hits.as_ref().and(best.as_ref().zip(self.targets));
            let hits = hits
                .map(|(best, targets)| best.equals(targets.classes.block(block).values()).cast(DType::F32));
            let zeros = || queue.full(&[block.0[0].len(), 1], 0.0, DType::F32);
            let z_loss = results.z_losses.as_ref().map(|_| outcome.z_loss.unwrap_or_else(zeros));
            let values = [outcome.loss, z_loss, outcome.entropy, hits, best];
            for ((out, blank), values) in outputs(results).zip(values.into_iter().flatten()) {
                let values = is_ignored
                    .iter()
                    .fold(values, |values, is_ignored| is_ignored.choose(blank.clone(), values));
                self.rows.write(block, out, &values)?;
            }
        }
        let part = |tensor| queue.array(tensor).block(block);
        pass.softmax
            .into_iter()
            .zip(outcome.softmax)
            .try_for_each(|(out, softmax)| part(out).assign(softmax))?;

        let Some((out, gradient)) = pass.gradient.map(part).zip(outcome.gradient) else { return Ok(()) };
        out.assign(match upstream {
            // f16 is rounded only after the upstream value, which may carry a loss scale.
            Some(upstream) if out.dtype() == DType::F16 => gradient * upstream,
            Some(upstream) => gradient.rounded(out.dtype()) * upstream,
            None => gradient,
        })?;
        is_ignored.map_or(Ok(()), |is_ignored| out.fill_where(&is_ignored, 0.0))
    }
}
