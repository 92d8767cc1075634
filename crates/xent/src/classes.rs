//! Which classes a rank holds, and how ranks make sure that they were given the same call.

use std::{ops::Range, sync::Arc};

use backfuse_shard::{Collectives, Mapping, Sharding, xent as rule};
use backfuse_tensor::{Context, Device, Error, Result, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Options, Reduction, criterion::Call, tokens};

const MOST_CLASSES: usize = 1 << 30;

pub(crate) struct Classes {
    pub own: Range<usize>,
    pub all: usize,
    /// The most that any rank holds.
    pub widest: usize,
    /// The ranks that hold the others.
    pub group: Option<Arc<dyn Collectives>>,
}

impl Classes {
    /// `call` is the outcome of this rank's own checks. If the classes are split, every rank learns of a
    /// failure on any, so that none is left waiting in a collective. That takes one wait for the device.
    pub fn agree(
        ctx: &Context,
        op: &'static str,
        options: &Options,
        call: Result<Call>,
    ) -> Result<(Call, Classes)> {
        let call = call.and_then(|call| {
            options
                .sharding
                .iter()
                .try_for_each(|sharding| check_rule(op, sharding, options, &call))
                .map(|()| call)
        });
        let Some(group) =
            options.sharding.as_ref().and_then(|sharding| class_group(sharding, options, &call))
        else {
            let call = call?;
            return Classes::new(op, &[call.classes], 0, None).map(|classes| (call, classes));
        };
        let described = call.and_then(|call| {
            let targets = ctx.scope(|| call.labels.to_device(Device::Cpu))?;
            let hashes = [xxh3_64(terms(ctx, options, &call).as_bytes()), xxh3_64(&targets.to_bytes()?)];
            Ok((
                [call.classes as i64, targets.numel() as i64, hashes[0] as i64, hashes[1] as i64],
                targets,
                call,
            ))
        });
        let own = described.as_ref().map_or([-1; 4], |(header, ..)| *header);
        let all = ctx
            .scope(|| group.all_gather(ctx, &Tensor::from_slice(&own, &[4], ctx.device())?)?.to_vec::<i64>());
        let ((_, targets, call), all) = (described?, all?);
        let (headers, rank) = (all.as_chunks::<4>().0, group.rank());
        // Kernels take the width of this rank's rows from its header.
        if headers.get(rank) != Some(&own) {
            return Err(Error::argument(
                op,
                "sharding",
                "a group that loses this rank's part",
                "one that keeps it",
            ));
        }

        let refuse = |argument, expected: &str, is_wrong: &dyn Fn(&[i64; 4]) -> bool| {
            let refusal =
                |rank| Error::argument(op, argument, format_args!("otherwise on rank {rank}"), expected);
            headers.iter().position(is_wrong).map_or(Ok(()), |rank| Err(refusal(rank)))
        };
        refuse("call", "one that every rank accepts; see that rank's error", &|header| header[0] < 0)?;
        refuse("target", "the same number of tokens on every rank", &|header| header[1] != own[1])?;
        refuse("call", "the same shapes, dtypes, options and kind of device on every rank", &|header| {
            header[2] != own[2]
        })?;
        let counts: Vec<_> = headers.iter().map(|header| header[0] as usize).collect();
        let classes = Classes::new(op, &counts, rank, Some(group.clone()))?;
        tokens::cpu::tally(op, &targets, classes.all, options.ignore_index, None)?;
        refuse("target", "the same targets on every rank", &|header| header[3] != own[3])?;
        Ok((call, classes))
    }

    fn new(
        op: &'static str,
        counts: &[usize],
        rank: usize,
        group: Option<Arc<dyn Collectives>>,
    ) -> Result<Classes> {
        let [first, all] =
            [&counts[..rank], counts].map(|counts| counts.iter().copied().fold(0, usize::saturating_add));
        if all >= MOST_CLASSES {
            return Err(Error::argument(op, "logits", format_args!("of {all} classes"), "fewer than 2^30"));
        }
        Ok(Classes {
            own: first..first + counts[rank],
            all,
            widest: counts.iter().copied().max().unwrap_or(0),
            group,
        })
    }
}

/// The rule lets only a last axis be the split class axis. A rank whose call is bad assumes that it is.
fn class_group<'a>(
    sharding: &'a Sharding,
    options: &Options,
    call: &Result<Call>,
) -> Option<&'a Arc<dyn Collectives>> {
    let rank = call.as_ref().map_or(sharding.logits.len(), |call| call.token_shape.len() + 1);
    let is_last = options.axis == -1 || options.axis + 1 >= rank as isize;
    sharding.mesh.get((*sharding.logits.last()?)?).filter(|_| is_last)
}

/// Fails unless the sharding rule takes the inputs as they lie.
fn check_rule(op: &'static str, sharding: &Sharding, options: &Options, call: &Call) -> Result<()> {
    let refusal = |expected| {
        Error::argument(
            op,
            "sharding",
            format_args!("{:?} and {:?}", sharding.logits, sharding.labels),
            expected,
        )
    };
    let (rank, soft_label) = (call.token_shape.len() + 1, call.labels.dtype().is_float());
    let padded = |mapping: &Mapping| [&vec![None; rank.saturating_sub(mapping.len())], &mapping[..]].concat();
    let (logits, labels) = (padded(&sharding.logits), padded(&sharding.labels));
    if logits.len() != rank || logits.iter().flatten().any(|&dimension| dimension >= sharding.mesh.len()) {
        return Err(refusal("mappings within the logits' axes and the mesh's dimensions"));
    }
    let attributes = rule::Attributes { axis: options.axis, soft_label, use_softmax: options.use_softmax };
    let wanted = rule::forward(attributes, &logits, &labels)?;
    if (&wanted.logits, &wanted.labels) != (&logits, &labels) {
        return Err(refusal("logits and labels whose tokens are split alike"));
    }
    if wanted.loss.iter().any(Option::is_some)
        && options.reduction == Reduction::Mean
        && options.divisor.is_none()
    {
        return Err(refusal("a `divisor`, since a mean over split tokens would count only this rank's"));
    }
    Ok(())
}

/// All that must be equal on every rank, but the targets.
fn terms(ctx: &Context, options: &Options, call: &Call) -> String {
    let Options { ignore_index, reduction, label_smoothing, lse_square_scale, softcap, .. } = options;
    let weight = options.weight.as_ref().map(Tensor::shape);
    let numbers = (ignore_index, reduction, label_smoothing, lse_square_scale, softcap, weight);
    format!(
        "{:?}",
        (
            numbers,
            std::mem::discriminant(&ctx.device()),
            &call.token_shape,
            call.dtype,
            call.returns,
            call.temperature,
            call.layer
        )
    )
}
