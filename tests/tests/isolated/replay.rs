//! Steps that are recorded as CUDA graphs, and what must stay out of a recording.

use backfuse::{ops::elementwise, *};

use crate::{alone_on_every_device, common::*, step::trainer};

#[test]
fn a_replay_does_what_running_again_does_and_holds_its_memory() {
    alone_on_every_device(|on| {
        let ((mut plain, expected), (mut step, table)) = (trainer(on)?, trainer(on)?);
        let (mut replay, mut calls) = (Replay::default(), 0);
        for _ in 0..5 {
            let stale = table.mul(&table)?.sum()?;
            plain()?;
            replay.run(on.0, || (calls += 1, step()).1)?;
            assert!(matches!(stale.backward(), Err(Error::Modified { .. })));
            on.0.release_idle_memory()?;
        }
        assert_same_bits(table.value(), expected.value());
        assert_eq!(calls, if matches!(on.0, Device::Cuda(_)) { 2 } else { 5 });
        Ok(())
    });
}

#[test]
fn work_that_cannot_be_replayed_is_an_error_and_the_device_stays_usable() {
    alone_on_every_device(|on| {
        let mut replay = Replay::default();
        let mut upload = || replay.run(on.0, || Tensor::from_slice(&[1.0f32], &[], on.0).map(drop));
        upload()?;
        assert_eq!(upload().is_err(), matches!(on.0, Device::Cuda(_)));
        assert_close(on.full(&[2], 3.0, DType::F32).sum()?.value(), &[6.0]);
        Ok(())
    });
}

/// Runs `body` as a replay's rehearsal and as its recording, and returns the outcome of the second.
fn record(on: On, mut body: impl FnMut() -> Result<()>) -> Result<()> {
    let mut replay = Replay::default();
    replay.run(on.0, &mut body).unwrap();
    replay.run(on.0, body)
}

#[track_caller]
fn assert_refused_on_a_card<T>(on: On, outcome: Result<T>) {
    match on.0 {
        Device::Cuda(_) => assert!(matches!(outcome, Err(Error::Argument { op: "replay", .. }))),
        _ => drop(outcome.unwrap()),
    }
    assert_close(on.full(&[2], 3.0, DType::F32).sum().unwrap().value(), &[6.0]);
}

/// The graph would use memory that nothing holds for it.
#[test]
fn a_recording_takes_no_work_from_another_context_thread_or_replay() {
    alone_on_every_device(|on| {
        let (outer, out) = (Context::current(on.0)?, on.tensor(&[0.0f32], &[1]));
        let fill = |ctx: &Context, out: &Tensor| elementwise::fill(ctx, out, 1.0);
        assert_refused_on_a_card(on, record(on, || fill(&outer, &out)));
        assert_refused_on_a_card(on, record(on, || fill(&Context::current(on.0)?, &outer.empty_like(&out)?)));
        let on_another_thread = || {
            let ctx = Context::current(on.0)?;
            std::thread::scope(|scope| scope.spawn(|| fill(&ctx, &out)).join().unwrap())
        };
        assert_refused_on_a_card(on, record(on, on_another_thread));
        assert_refused_on_a_card(on, record(on, || Replay::default().run(on.0, || Ok(()))));
        Ok(())
    });
}

#[test]
fn a_context_that_a_replay_lent_gives_no_memory_after_the_recording() {
    alone_on_every_device(|on| {
        let (mut kept, out) = (Vec::new(), on.tensor(&[0.0f32], &[1]));
        record(on, || elementwise::fill(kept.push_mut(Context::current(on.0)?), &out, 1.0))?;
        kept.iter().for_each(|ctx| assert_refused_on_a_card(on, ctx.empty_like(&out)));
        Ok(())
    });
}

/// Kernels trust a dispatch's indices, and those of a recording are computed only when it is launched.
#[test]
fn a_tensor_from_a_recording_serves_only_once_that_has_run() {
    alone_on_every_device(|on| {
        let (chosen, x) = (on.tensor(&[1i32, 0], &[2, 1]), Var::from(on.tensor(&[1.0f32, 2.0], &[2, 1])));
        for fails in [false, true] {
            let mut kept = Vec::new();
            let outcome = record(on, || {
                kept.push(Dispatch::new(&chosen, 2)?);
                if fails && kept.len() == 2 { Err(Error::InUse) } else { Ok(()) }
            });
            assert_eq!(outcome.is_err(), fails);
            match permute_tokens(&x, &kept[1]) {
                sorted if fails => assert_refused_on_a_card(on, sorted),
                sorted => assert_close(sorted?.value(), &[2.0, 1.0]),
            }
        }
        Ok(())
    });
}

#[test]
fn a_replay_does_not_follow_experts_that_were_overwritten() {
    alone_on_every_device(|on| {
        let (ctx, logits) = (Context::current(on.0)?, on.tensor(&[0.0f32, 1.0], &[1, 2]));
        let ([weights, chosen], saved) = ops::moe::route::forward(&ctx, &logits, RouteOptions::top(1))?;
        let mut replay = Replay::default();
        let mut backward = || {
            replay
                .run(on.0, || ops::moe::route::backward(&Context::current(on.0)?, &saved, &weights).map(drop))
        };
        backward().and(backward())?;
        elementwise::copy(&ctx, &chosen, &on.tensor(&[i32::MAX], &[]))?;
        assert_eq!(backward().is_ok(), matches!(on.0, Device::Cuda(_)));
        ctx.synchronize()
    });
}
