//! What is held, and for how long.

use backfuse::{DType, NormOptions, XentOptions, apply, cross_entropy, live_nodes, rms_norm};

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
