//! What ranks tell each other, and how they fail. The parity cases check their results.

use std::sync::{Arc, Mutex};

use backfuse::{
    Context, DType, Device, Reduction, Result, Tensor, XentOptions, cross_entropy, linear_cross_entropy,
    shard::{Collectives, Nccl, NcclId, Sharding},
};
use backfuse_tests::{Threads, on_each};

use crate::common::*;

fn over(group: Arc<dyn Collectives>) -> XentOptions {
    XentOptions { sharding: Some(Sharding::vocabulary(group)), ..XentOptions::default() }
}

#[test]
fn a_bad_call_on_one_rank_is_an_error_on_all() {
    on_every_device(|on| {
        // Rank 1's tokens, width, targets and smoothing; then what it and the others are told.
        let faults = [
            (2, 4, &[0, 15][..], 0.0, ["row 1 has index 15", "same targets"]),
            (2, 4, &[0, 2], 0.0, ["same targets"; 2]),
            (3, 4, &[0, 1, 2], 0.0, ["number of tokens"; 2]),
            (3, 4, &[0, 1], 0.0, ["`target`", "on rank 1"]),
            (2, 6, &[0, 1], 0.0, ["same shapes"; 2]),
            (2, 4, &[0, 1], 0.5, ["options"; 2]),
        ];
        for (tokens, width, targets, smoothing, told) in faults {
            // The groups outlive the calls, so a rank that waited for another would wait for ever.
            let groups = Threads::group(3);
            let errors = on_each(&groups, |group| {
                let (tokens, width, targets, label_smoothing) = if group.rank() == 1 {
                    (tokens, width, targets, smoothing)
                } else {
                    (2, 4, &[0, 1][..], 0.0)
                };
                let [hidden, weight] = [tokens, 5].map(|rows| on.full(&[rows, width], 1.0, DType::F32));
                linear_cross_entropy(
                    &hidden,
                    &weight,
                    &on.ids(targets),
                    XentOptions { label_smoothing, ..over(group.clone()) },
                )
                .unwrap_err()
            });
            for (rank, error) in errors.iter().enumerate() {
                assert!(error.to_string().contains(told[usize::from(rank != 1)]), "rank {rank}: {error}");
            }
        }
        Ok(())
    });
}

#[test]
fn the_rule_decides_what_may_be_split() {
    on_every_device(|on| {
        let (logits, targets) = (on.full(&[2, 2], 0.0, DType::F32), on.ids(&[0; 2]));
        let run = |target: &Tensor,
                   logits_mapping: &[Option<usize>],
                   labels: &[Option<usize>],
                   options: XentOptions| {
            let sharding = Sharding {
                mesh: vec![Threads::group(1).remove(0)],
                logits: logits_mapping.into(),
                labels: labels.into(),
            };
            cross_entropy(&logits, target, XentOptions { sharding: Some(sharding), ..options })
                .and_then(|loss| loss.item())
        };
        let (classes, tokens, plain) = (&[None, Some(0)], &[Some(0), None], XentOptions::default);
        assert!(run(&targets, classes, &[], plain()).is_ok());
        assert!(run(&targets, tokens, tokens, XentOptions { reduction: Reduction::Sum, ..plain() }).is_ok());
        let refusals = [
            (run(logits.value(), classes, classes, plain()), "hard labels"),
            (run(&targets, classes, &[], XentOptions { use_softmax: false, ..plain() }), "softmax"),
            (run(&targets, tokens, &[], XentOptions { axis: 0, ..plain() }), "last"),
            (run(&targets, tokens, &[], plain()), "split alike"),
            (run(&targets, tokens, tokens, plain()), "divisor"),
            (run(&targets, &[Some(1)], &[], plain()), "mesh"),
        ];
        refusals.into_iter().for_each(|(outcome, named)| {
            assert!(outcome.clone().unwrap_err().to_string().contains(named), "{outcome:?}")
        });
        Ok(())
    });
}

/// Notes the bytes of each message.
struct Counted(Arc<Threads>, Mutex<Vec<usize>>);

impl Collectives for Counted {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        self.1.lock().unwrap().push(own.bytes());
        self.0.all_gather(ctx, own)
    }

    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        self.1.lock().unwrap().push(own.bytes());
        self.0.all_reduce(ctx, own)
    }
}

#[test]
fn forward_sends_only_a_header_and_statistics_for_each_token() {
    on_every_device(|on| {
        let group = Arc::new(Counted(Threads::group(1).remove(0), Mutex::default()));
        let (x, targets) = (on.randn(&[10, 500], 0, DType::F32).trainable()?, on.ids(&[3; 10]));
        let sent = || std::mem::take(&mut *group.1.lock().unwrap());
        let unreduced = || XentOptions { reduction: Reduction::None, ..over(group.clone()) };
        cross_entropy(&x, &targets, unreduced())?.sum()?.backward()?;
        assert_eq!(sent(), [32, 10 * 32]);
        let fused = linear_cross_entropy(&x, &x, &targets, unreduced())?;
        assert_eq!(sent(), [32, 10 * 32]);
        fused.sum()?.backward()?;
        assert_eq!(sent(), [x.value().bytes()]);
        Ok(())
    });
}

#[test]
fn nccl_with_one_rank_gives_the_unsharded_result() {
    on_every_device(|on| {
        if !matches!(on.0, Device::Cuda(_)) {
            assert!(Nccl::join(on.0, NcclId([0; 128]), 0, 1).is_err());
            return Ok(());
        }
        let run = |options| -> Result<_> {
            let [hidden, weight] = [(33, 0), (1001, 1)]
                .map(|(rows, seed)| on.randn(&[rows, 16], seed, DType::F32).trainable().unwrap());
            let loss = linear_cross_entropy(&hidden, &weight, &on.ids(&[7; 33]), options)?;
            loss.backward()?;
            [loss.value().clone(), grad(&hidden), grad(&weight)]
                .iter()
                .map(Tensor::to_f32_vec)
                .collect::<Result<Vec<_>>>()
        };
        let group = Arc::new(Nccl::alongside(on.0, &*Threads::group(1)[0])?);
        let (sharded, whole) = (run(over(group))?.concat(), run(XentOptions::default())?.concat());
        assert!(
            sharded
                .iter()
                .zip(&whole)
                .all(|(got, expected)| (got - expected).abs() <= 1e-5 * expected.abs().max(0.1))
        );
        Ok(())
    });
}

#[test]
fn a_group_that_misreports_this_ranks_classes_is_refused() {
    struct Inflating;
    impl Collectives for Inflating {
        fn rank(&self) -> usize {
            0
        }

        fn size(&self) -> usize {
            1
        }

        fn all_gather(&self, _: &Context, own: &Tensor) -> Result<Tensor> {
            let mut header = own.to_vec::<i64>()?;
            header[0] += 1000;
            Tensor::from_slice(&header, &[1, header.len()], own.device())
        }

        fn all_reduce(&self, _: &Context, own: &Tensor) -> Result<Tensor> {
            Ok(own.clone())
        }
    }
    on_every_device(|on| {
        let outcome =
            cross_entropy(&on.full(&[1, 2], 0.0, DType::F32), &on.ids(&[0]), over(Arc::new(Inflating)));
        crate::bad_arguments::assert_names(outcome, ("cross_entropy", "sharding"));
        Ok(())
    });
}
