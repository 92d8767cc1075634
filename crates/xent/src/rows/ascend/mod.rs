//! A pass, a block of rows at a time. What belongs to a token is a column with a row for each.

mod scan;
mod summary;

use backfuse_aclnn::{Array, Block, Indices, Operand, Queue};
use backfuse_tensor::{DType, Result, Scalar, Tensor};

use self::{
    scan::{Scan, Target},
    summary::Formula,
};
use super::{Pass, Tokens};
use crate::{criterion::Results, tokens::ascend::Targets};

/// What the f32 temporaries take, for the plain loss and with every option.
const FEWEST_BYTES_PER_LOGIT: usize = 16;
pub const MOST_BYTES_PER_LOGIT: usize = 40;

/// The vendor's loss keeps scratch for each row on the chip, and does not check that it fits.
const MOST_ROWS: usize = 200_000;

pub fn run(queue: Queue<'_>, pass: &Pass<'_>, labels: &Tensor, summaries: Option<&Tensor>) -> Result<()> {
    let (job, [rows, classes]) =
        (Job::new(queue, pass, labels)?, [0, 1].map(|axis| pass.logits.shape()[axis]));
    let is_plain =
        !job.formula.has_shares() && !job.formula.has_entropy() && pass.criterion.options.softcap.is_none();
    let room = pass.workspace / if is_plain { FEWEST_BYTES_PER_LOGIT } else { MOST_BYTES_PER_LOGIT };
    let blocks = Block::cover_within(&[rows], classes, room.min(MOST_ROWS * classes));
    blocks.iter().try_for_each(|block| job.run(block, summaries))
}

pub fn write_ignored(queue: Queue<'_>, pass: &Pass<'_>) -> Result<()> {
    let (rows, results) =
        (Rows::new(queue, pass), pass.results.expect("nothing else is asked of ignored tokens"));
    let all = Block(vec![0..pass.logits.shape()[0]]);
    outputs(results).try_for_each(|(out, blank)| {
        rows.write(&all, out, &queue.full(&[all.0[0].len()], blank, out.dtype()))
    })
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
            // SAFETY: the list is ours, and comes from sorting the tokens.
            Tokens::Listed(listed) => {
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

/// What all the blocks share.
struct Job<'a> {
    queue: Queue<'a>,
    pass: &'a Pass<'a>,
    rows: Rows<'a>,
    formula: Formula<'a>,
    /// One or the other.
    hard: Option<(Targets<'a>, Target<'a>)>,
    soft: Option<Array<'a>>,
    upstream: [Option<Array<'a>>; 2],
}

impl<'a> Job<'a> {
    fn new(queue: Queue<'a>, pass: &'a Pass<'a>, labels: &Tensor) -> Result<Job<'a>> {
        let (criterion, rows, labels) = (pass.criterion, Rows::new(queue, pass), queue.array(labels));
        let is_soft = labels.dtype().is_float();
        let targets = (!is_soft).then(|| {
            Targets::new(&rows.read(&labels.flat()), criterion.classes.all, criterion.options.ignore_index)
        });
        targets.iter().try_for_each(|targets| targets.report(criterion.op, |row| rows.token(row)))?;
        let invert = |divisor: &Scalar| {
            let divisor = queue.scalar(divisor).reshape(&[1, 1]);
            divisor.equals(0.0).choose(0.0, divisor.recip())
        };
        let (scale, z_scale) = (invert(&criterion.divisors[0]), criterion.options.lse_square_scale);
        let formula = Formula {
            criterion,
            is_soft,
            scale: targets.iter().fold(scale, |scale, targets| targets.is_bad.choose(f32::NAN, scale)),
            z_scale: (z_scale > 0.0).then(|| invert(&criterion.divisors[1]) * z_scale),
            weights: queue.optional(criterion.options.weight.as_ref()),
        };
        let by_token =
            |values: Array<'a>| if values.numel() == 1 { values } else { rows.read(&values.flat()) }.column();
        Ok(Job {
            queue,
            pass,
            hard: targets.map(|targets| {
                let target = Target::new(&formula, &targets.classes);
                (targets, target)
            }),
            soft: is_soft.then(|| rows.read(&labels)),
            upstream: pass.upstream.map(|upstream| queue.optional(upstream).map(by_token)),
            formula,
            rows,
        })
    }

    fn run(&self, block: &Block, summaries: Option<&Tensor>) -> Result<()> {
        let (queue, pass, formula) = (self.queue, self.pass, &self.formula.block(block));
        let part = |tensor| queue.array(tensor).block(block);
        let gathered = pass
            .gathered
            .map(|all| formula.merge(&queue.array(all).narrow(1, block.0[0].start, block.0[0].len())));
        let target = self.hard.as_ref().map(|(_, target)| target.block(block));
        let soft = self.soft.as_ref().map(|soft| soft.block(block));
        let (scan, row) = Scan::new(formula, &part(pass.logits), (target, soft), gathered);
        if let Some(summaries) = summaries {
            return row.store(&part(summaries));
        }
        let conclusion = formula.conclude(row, scan.label());
        let is_ignored = self.hard.as_ref().map(|(targets, _)| targets.is_ignored.block(block));
        if let Some(results) = pass.results {
            let best = conclusion.best();
            let hits = results.hits.as_ref().and(best.as_ref().zip(self.hard.as_ref()));
            let hits = hits.map(|(best, (targets, _))| {
                best.equals(targets.classes.block(block).values()).cast(DType::F32)
            });
            let z_losses = results.z_losses.as_ref().map(|_| conclusion.z_loss_or_zero());
            let values = [Some(conclusion.loss()), z_losses, conclusion.entropy(), hits, best];
            for ((out, blank), values) in outputs(results).zip(values.into_iter().flatten()) {
                let values = is_ignored
                    .iter()
                    .fold(values, |values, is_ignored| is_ignored.choose(blank.clone(), values));
                self.rows.write(block, out, &values)?;
            }
        }
        pass.softmax.iter().try_for_each(|out| part(out).assign(scan.softmax(&conclusion)))?;

        let Some(out) = pass.gradient.map(part) else { return Ok(()) };
        let [by_loss, by_entropy] =
            self.upstream.each_ref().map(|values| values.as_ref().map(|values| values.block(block)));
        // With an entropy there are two upstream values, so neither can be applied last.
        let (folded, last) =
            if formula.has_entropy() { (Some([by_loss, by_entropy]), None) } else { (None, by_loss) };
        let gradient = scan.gradient(&conclusion.slopes(folded));
        out.assign(match last {
            // f16 is rounded only after the upstream value, which may carry a loss scale.
            Some(upstream) if out.dtype() == DType::F16 => gradient * upstream,
            Some(upstream) => gradient.rounded(out.dtype()) * upstream,
            None => gradient,
        })?;
        is_ignored.map_or(Ok(()), |is_ignored| out.fill_where(&is_ignored, 0.0))
    }
}
