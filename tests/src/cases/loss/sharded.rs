//! The other loss cases with their classes split over threads, against the same references.

use std::sync::Arc;

use backfuse::{
    BackwardOptions, Context, Reduction, Result, Tensor, Var, apply, concat, enable_grad, ops::elementwise,
    shard::Sharding,
};
use backfuse_core::Real;
use proptest::{collection::vec, option, prelude::*};

use super::{Loss, REDUCTIONS, Shardable, linear::Linear, logits::Xent};
use crate::{
    Case, Expected, Op, Operand, Threads,
    case::{all, shared},
    on_each,
};

pub const OP: Op = Op {
    name: "xent_sharded",
    cases: |dtype| {
        let losses = REDUCTIONS
            .map(|reduction| Loss { reduction, ..Loss::LOADED })
            .into_iter()
            .chain([Loss::IGNORING]);
        let mut cases = Vec::new();
        for loss in losses {
            let mut linear =
                Linear::new(loss, dtype).in_chunks_of(if loss.reduction == Reduction::Sum { 64 } else { 8 });
            linear.bias = loss.weighted;
            cases.extend([
                Sharded::logits(Xent::new(loss, dtype), &[0.3, 0.3001]),
                Sharded::linear(linear, &[0.5]),
            ]);
        }
        let mut wide = Xent::new(Loss::LOADED, dtype);
        wide.classes = 100_003;
        cases.extend([
            Sharded::logits(wide, &[0.2]),
            Sharded::linear(Linear::new(Loss::IGNORING, dtype).of_log_probs(0.7), &[0.1, 0.7]),
        ]);
        all(cases)
    },
    arbitrary: |dtype| {
        let cuts = || vec(0.0..1.0f64, 0..4);
        let linear = |(case, temperature, cuts): (Linear, Option<f32>, Vec<f64>)| {
            shared(Sharded::linear(
                temperature.map_or(case, |temperature| case.of_log_probs(temperature)),
                &cuts,
            ))
        };
        prop_oneof![
            (Xent::arbitrary(true, dtype), cuts())
                .prop_map(|(case, cuts)| shared(Sharded::logits(case, &cuts))),
            (Linear::arbitrary(dtype), option::weighted(0.3, 0.5..2.0f32), cuts()).prop_map(linear),
        ]
        .boxed()
    },
    ..Op::SMALL
};

#[derive(Debug)]
struct Sharded {
    whole: Arc<dyn Shardable>,
    /// Where each rank's classes start, and where the last one's end.
    bounds: Vec<usize>,
}

impl Sharded {
    fn logits(mut case: Xent, cuts: &[f64]) -> Sharded {
        case.inner = None;
        Sharded::new(Arc::new(case), cuts)
    }

    fn linear(mut case: Linear, cuts: &[f64]) -> Sharded {
        case.is_sharded = true;
        Sharded::new(Arc::new(case), cuts)
    }

    /// `cuts` are shares of the classes.
    fn new(whole: Arc<dyn Shardable>, cuts: &[f64]) -> Sharded {
        let mut bounds = Vec::from_iter(
            [0.0, 1.0].iter().chain(cuts).map(|cut| (cut * whole.classes() as f64).round() as usize),
        );
        bounds.sort_unstable();
        bounds.dedup();
        Sharded { whole, bounds }
    }
}

/// A rank's own leaves, and its outputs.
type Rank = (Vec<Var>, Vec<Var>);

impl Case for Sharded {
    fn operands(&self) -> Vec<Operand> {
        self.whole.operands()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let axes = self.whole.class_axes();
        let run_rank = |(group, bounds): (Arc<Threads>, &[usize])| -> Result<Rank> {
            let own = |(index, input): (usize, &Var)| {
                let axis = axes.get(index).copied().flatten();
                let part = axis.map_or(Ok(input.detach()), |axis| {
                    input.detach().narrow(axis, bounds[0], bounds[1] - bounds[0])
                })?;
                let part = if input.requires_grad() { part.trainable()? } else { part };
                if let Some((main, axis)) = input.main_grad().zip(axis) {
                    // A rank's own buffer, since threads may not write one memory at once.
                    part.set_main_grad(
                        Var::full(
                            main.narrow(axis, 0, bounds[1] - bounds[0])?.shape(),
                            0.0,
                            main.dtype(),
                            main.device(),
                        )?
                        .value()
                        .clone(),
                    )?;
                }
                Ok(part)
            };
            let leaves = inputs.iter().enumerate().map(own).collect::<Result<Vec<_>>>()?;
            let outputs = enable_grad(|| self.whole.run_shard(&leaves, Some(Sharding::vocabulary(group))))?;
            Ok((leaves, outputs))
        };
        let ranks =
            on_each(Threads::group(self.bounds.len() - 1).into_iter().zip(self.bounds.windows(2)), run_rank);
        let ranks = ranks.into_iter().collect::<Result<Vec<_>>>()?;
        let bits = |(_, outputs): &Rank| {
            outputs.iter().map(|output| output.value().to_bytes()).collect::<Result<Vec<_>>>()
        };
        for rank in &ranks {
            assert!(bits(rank)? == bits(&ranks[0])?, "ranks disagree");
        }

        // To the graph outside, all the ranks are one op whose output is their differentiable ones, stacked.
        let (mut outputs, count) =
            (Vec::from_iter(ranks[0].1.iter().map(Var::detach)), self.differentiable_outputs());
        let flat = outputs[..count]
            .iter()
            .map(|output| output.reshape(&[1, output.value().numel()]))
            .collect::<Result<Vec<_>>>()?;
        let stacked = concat(&Vec::from_iter(&flat), 0)?.value().clone();
        let outside = [0, 1, 2].map(|index| &inputs[index.min(axes.len() - 1)]);
        let stacked = apply(
            "ranks",
            outside,
            |_, _, _| Ok((stacked, ())),
            move |ctx, _, upstream, _| backward(ctx, &ranks, &axes, upstream),
        )?;
        for (index, output) in outputs[..count].iter_mut().enumerate() {
            *output = stacked.narrow(0, index, 1)?.reshape(output.shape())?;
        }
        Ok(outputs)
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        self.whole.reference(inputs, upstream)
    }

    fn differentiable_outputs(&self) -> usize {
        self.whole.differentiable_outputs()
    }
}

/// Runs each rank's backward, and joins their gradients.
fn backward(
    ctx: &Context,
    ranks: &[Rank],
    axes: &[Option<usize>],
    upstream: &Tensor,
) -> Result<[Option<backfuse::Gradient>; 3]> {
    let run_rank = |(_, outputs): &Rank| {
        let part = |index: usize| upstream.narrow(0, index, 1)?.view(outputs[index].shape());
        let parts = (0..upstream.shape()[0]).map(part).collect::<Result<Vec<_>>>()?;
        Var::backward_from(&Vec::from_iter(outputs.iter().zip(&parts)), BackwardOptions::default())
    };
    on_each(ranks, run_rank).into_iter().collect::<Result<()>>()?;
    let joined = |index: usize| {
        let parts = Vec::from_iter(ranks.iter().filter_map(|(leaves, _)| leaves.get(index)?.grad()));
        let joined = match (axes.get(index), parts.last()) {
            (Some(Some(axis)), Some(_)) => elementwise::concat(ctx, &Vec::from_iter(&parts), *axis)?,
            (Some(None), Some(last)) => last.clone(),
            _ => return Ok(Some(backfuse::Gradient::Zero)),
        };
        Ok(Some(backfuse::Gradient::AddInto(Box::new(move |ctx, total| {
            elementwise::accumulate(ctx, total, &joined)
        }))))
    };
    Ok([joined(0)?, joined(1)?, joined(2)?])
}
