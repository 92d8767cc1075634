//! A whole step on the caller's allocator, and captured as a CUDA graph.

use std::sync::{Arc, Mutex};

use backfuse::*;
use cudarc::driver::{result, sys};

use crate::{alone_on_every_device, common::*};

/// Hands out one block piece by piece.
struct Arena {
    _block: Tensor,
    free: Mutex<std::ops::Range<usize>>,
}

impl Arena {
    fn new(ctx: &Context) -> Result<Arc<Arena>> {
        // cuBLASLt's workspaces take most of it.
        let block = ctx.empty(&[if On(ctx.device()).is_slow() { 1 << 25 } else { 1 << 29 }], DType::F32)?;
        let start = match ctx.backend() {
            Backend::Cpu => block.write()?.bytes().as_mut_ptr().expose_provenance(),
            Backend::Cuda(stream) => block.address_mut(stream)? as usize,
            Backend::Ascend(stream) => block.address_on_npu(stream)? as usize,
        };
        Ok(Arc::new(Arena { free: Mutex::new(start..start + block.bytes()), _block: block }))
    }
}

impl Allocator for Arena {
    fn allocate(&self, device: Device, bytes: usize) -> Result<ForeignMemory> {
        let mut free = self.free.lock().unwrap();
        let start = free.start;
        free.start += (bytes + 64).next_multiple_of(256);
        assert!(free.start <= free.end);
        // SAFETY: pieces are disjoint, and the tests keep the arena longer than their tensors.
        Ok(unsafe { ForeignMemory::new(device, start, bytes, ()) })
    }
}

/// A step through every op, and the table that it trains.
fn trainer(on: On) -> Result<(impl FnMut() -> Result<()>, Var)> {
    let (table, weight) =
        (on.randn(&[40, 64], 0, DType::Bf16).trainable()?, on.randn(&[64], 1, DType::Bf16).trainable()?);
    let (ids, tables) = (on.ids(&[3, 1, 4, 1, 5, 9, 2, 6]), RopeTables::new(0..8, 64, 1e4, on.0)?);
    let targets = on.ids(&[1, 4, 1, -100, 9, 2, 6, 5]);
    let options = AdamWOptions { lr: on.tensor(&[0.05f32], &[]).into(), ..Default::default() };
    let (mut optimiser, trained) = (AdamW::new(&[table.clone(), weight.clone()], options)?, table.clone());
    let step = move || {
        let x =
            rms_norm(&embedding(&table, &ids)?, &weight, NormOptions::default())?.reshape(&[1, 1, 8, 64])?;
        let (q, k) = rope(&x, &x, &tables)?;
        let mixed = swiglu(&sdpa(&q, &k, &x, SdpaOptions::default())?, &x)?.reshape(&[8, 64])?;
        let (gates, chosen) = route(&mixed.narrow(1, 0, 4)?, RouteOptions::top(2))?;
        let (dispatch, experts) =
            (Dispatch::new(&chosen, 4)?, weight.broadcast_to(&[4, 64, 64])?.scale(0.01)?);
        let rows = grouped_matmul(
            &permute_tokens(&mixed, &dispatch)?,
            &experts,
            Groups::Offsets(&dispatch.offsets),
        )?;
        let (mixed, _) = add_rms_norm(
            &unpermute_tokens(&rows, &gates, &dispatch)?,
            &mixed,
            &weight,
            NormOptions::default(),
        )?;
        let head = Head {
            chunking: Chunking { most_tokens: Some(4), most_kept: Some(7), ..Chunking::default() },
            ..Head::from(&table)
        };
        let fused = linear_cross_entropy(
            &mixed,
            head,
            &targets,
            XentOptions { label_smoothing: 0.1, ..XentOptions::default() },
        )?;
        cross_entropy(&mixed.linear(&table)?, &ids, XentOptions::default())?
            .cast(DType::F32)?
            .add(&fused)?
            .backward()?;
        optimiser.step()?;
        optimiser.zero_grad()
    };
    Ok((step, trained))
}

fn after_three_steps(on: On) -> Result<Var> {
    let (mut step, table) = trainer(on)?;
    (0..3).try_for_each(|_| step()).map(|()| table)
}

#[test]
fn outputs_and_scratch_come_from_the_callers_allocator() {
    alone_on_every_device(|on| {
        let (expected, ctx) = (after_three_steps(on)?, Context::current(on.0)?);
        let (arena, (mut step, table)) = (Arena::new(&ctx)?, trainer(on)?);
        on.0.reset_peak_memory()?;
        let before = on.0.memory()?;
        ctx.clone().with_allocator(arena.clone()).scope(|| (0..3).try_for_each(|_| step()))?;
        assert_eq!(on.0.memory()?, before);
        assert_same_bits(table.value(), expected.value());
        Ok(())
    });
}

#[test]
fn a_captured_step_replays() {
    alone_on_every_device(|on| {
        let ctx = Context::current(on.0)?;
        let Backend::Cuda(stream) = ctx.backend() else { return Ok(()) };
        let (expected, arena, (mut step, table)) = (after_three_steps(on)?, Arena::new(&ctx)?, trainer(on)?);
        // SAFETY: the stream is alive, and every buffer that the graph uses outlives its launches.
        unsafe {
            result::stream::begin_capture(
                stream.raw(),
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            )
            .unwrap();
            let captured = ctx.clone().with_allocator(arena.clone()).scope(&mut step);
            let graph = result::stream::end_capture(stream.raw());
            captured?;
            let mut runnable = std::ptr::null_mut();
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph.unwrap(), 0).result().unwrap();
            (0..3).for_each(|_| result::graph::launch(runnable, stream.raw()).unwrap());
        }
        assert_same_bits(table.value(), expected.value());
        Ok(())
    });
}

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

#[test]
fn recomputing_keeps_less() {
    alone_on_every_device(|on| {
        let (x, weight) =
            (on.randn(&[512, 64], 0, DType::F32), on.randn(&[64, 64], 1, DType::F32).trainable()?);
        let layers = move |[x]: [&Var; 1]| {
            (0..4)
                .try_fold(x.clone(), |x, _| rms_norm(&x, None, NormOptions::default())?.linear(&weight))
                .map(|y| [y])
        };
        let kept = |forward: &dyn Fn() -> Result<[Var; 1]>| {
            let (before, _result) = (on.0.memory()?.live, forward()?);
            Ok((on.0.memory()?.live - before) / x.value().bytes())
        };
        assert_eq!(kept(&|| layers([&x]))?, 8);
        assert_eq!(kept(&|| recompute_cheap(|| layers([&x])))?, 4);
        assert_eq!(kept(&|| checkpoint([&x], layers.clone()))?, 1);
        Ok(())
    });
}
