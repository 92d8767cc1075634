//! What is held, and for how long.

use backfuse::{
    Chunking, Context, DType, Head, NormOptions, Reduction, XentOptions, apply, cross_entropy,
    linear_cross_entropy, live_nodes, rms_norm,
};

use crate::{alone_on_every_device, common::*};

const MIB: usize = 1 << 20;

fn live(on: On) -> usize {
    on.0.memory().unwrap().live
}

#[test]
fn graphs_that_never_see_backward_are_freed() {
    alone_on_every_device(|on| {
        let (x, weight) = (on.randn(&[32, 4096], 0, DType::F32).trainable()?, on.leaf(&[1.0; 4096], &[4096]));
        let before = (live(on), live_nodes());
        (0..100_000).try_for_each(|_| rms_norm(&x, &weight, NormOptions::default()).map(drop))?;
        assert_eq!((live(on), live_nodes()), before);
        Ok(())
    });
}

#[test]
fn backward_frees_saved_tensors_as_it_passes_them() {
    alone_on_every_device(|on| {
        let x = on.full(&[MIB / 4], -1.0, DType::F32).trainable()?;
        let before = live(on);
        let reached_last = apply(
            "probe",
            [&x],
            |_, [x], _| Ok((x.clone(), ())),
            move |_, _, upstream, _| {
                assert_eq!((live(on) - before) / MIB, 1, "only the gradient is left");
                Ok([Some(upstream.clone())])
            },
        )?;
        let loss = (0..20).try_fold(reached_last, |y, _| y.scale(-1.0)?.exp())?.sum()?;
        assert_eq!((live(on) - before) / MIB, 20);
        loss.backward()
    });
}

#[test]
fn cross_entropy_holds_one_gradient_or_none() {
    alone_on_every_device(|on| {
        for (trainable, overwrite_logits, held) in [(false, false, 0), (true, false, 1), (true, true, 0)] {
            let (logits, target) = (on.randn(&[4, MIB / 16], 0, DType::F32), on.ids(&[0; 4]));
            let (logits, before) = (if trainable { logits.trainable()? } else { logits }, live(on));
            let _loss =
                cross_entropy(&logits, &target, XentOptions { overwrite_logits, ..Default::default() })?;
            assert_eq!((live(on) - before) / MIB, held);
        }
        Ok(())
    });
}

#[test]
fn a_frozen_weight_keeps_no_activation_alive() {
    alone_on_every_device(|on| {
        let (x, weight) =
            (on.randn(&[1024, 256], 0, DType::F32).trainable()?, on.randn(&[1, 256], 1, DType::F32));
        let before = live(on);
        let _y = x.scale(2.0)?.linear(&weight)?;
        assert_eq!((live(on) - before) / MIB, 0);
        Ok(())
    });
}

/// The most that `work` holds at once.
fn peak_of(on: On, work: impl FnOnce() -> backfuse::Result<()>) -> backfuse::Result<usize> {
    on.0.reset_peak_memory()?;
    let before = live(on);
    work().and_then(|()| Ok(on.0.memory()?.peak - before))
}

#[test]
fn the_fused_loss_stays_within_its_scratch_at_any_number_of_tokens() {
    alone_on_every_device(|on| {
        // On a GPU, the default budget at a real size. The pool holds these gradients without rounding up.
        let (classes, width, tokens, budget) =
            if on.is_slow() { (16_384, 64, 1024, Some(12 * MIB)) } else { (131_072, 1024, 8192, None) };
        for (tokens, reduction, ignored) in [
            (tokens, Reduction::Mean, 0),
            (10 * tokens, Reduction::Mean, 5),
            (10 * tokens, Reduction::None, 0),
        ] {
            let [hidden, weight] =
                [tokens, classes].map(|rows| on.randn(&[rows, width], 0, DType::Bf16).trainable().unwrap());
            let (bias, target) = (
                on.randn(&[classes], 1, DType::Bf16).trainable()?,
                on.ids(&Vec::from_iter((0..tokens).map(|at| if at < ignored { -100 } else { 1 }))),
            );
            let chunking =
                Chunking { scratch_bytes: budget, most_kept: Some(tokens - ignored), ..Chunking::default() };
            let (head, options) = (
                Head { weight: &weight, bias: Some(&bias), chunking },
                XentOptions { reduction, ..Default::default() },
            );
            let peak =
                peak_of(on, || linear_cross_entropy(&hidden, head, &target, options)?.sum()?.backward())?;
            let scratch = peak - hidden.value().bytes() - 2 * weight.value().bytes();
            assert!(scratch <= budget.unwrap_or(1024 * MIB), "{scratch} bytes for {tokens} tokens");
        }
        Context::current(on.0)?.synchronize().and(on.0.release_idle_memory())
    });
}

#[test]
fn a_weights_gradient_can_go_straight_into_its_main_gradient() {
    alone_on_every_device(|on| {
        for (most_tokens, recompute) in [(None, false), (Some(4), true)] {
            let (hidden, weight) =
                (on.randn(&[16, 1024], 0, DType::Bf16), on.randn(&[8192, 1024], 1, DType::Bf16).trainable()?);
            weight.set_main_grad(on.full(weight.shape(), 0.0, DType::F32).value().clone())?;
            let chunking =
                Chunking { most_tokens, recompute, scratch_bytes: Some(16 * MIB), ..Chunking::default() };
            let head = Head { chunking, ..Head::from(&weight) };
            let peak = peak_of(on, || {
                linear_cross_entropy(&hidden, head, &on.ids(&[0; 16]), XentOptions::default())?.backward()
            })?;
            assert!(peak < weight.value().bytes() / 4, "{peak}");
        }
        Ok(())
    });
}

#[test]
fn one_chunk_may_have_the_room_of_the_sum_that_it_spares() {
    alone_on_every_device(|on| {
        let [hidden, weight] =
            [640, 16_384].map(|rows| on.randn(&[rows, 256], 0, DType::Bf16).trainable().unwrap());
        let head = Head {
            chunking: Chunking { scratch_bytes: Some(12 * MIB), ..Chunking::default() },
            ..Head::from(&weight)
        };
        let before = live(on);
        let peak = peak_of(on, || {
            let loss = linear_cross_entropy(&hidden, head, &on.ids(&[1; 640]), XentOptions::default())?;
            assert_eq!((live(on) - before) / MIB, 20, "all the logits, and nothing else");
            loss.backward()
        })?;
        assert!(peak <= 12 * MIB + hidden.value().bytes() + 3 * weight.value().bytes(), "{peak}");
        Ok(())
    });
}
