//! A whole step on the caller's allocator, and captured as a CUDA graph.

use std::sync::{Arc, Mutex};

use backfuse::*;
use cudarc::driver::{result, sys};

use crate::{alone_on_every_device, common::*, step::trainer};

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

#[test]
fn an_upload_from_page_locked_memory_has_ended_when_it_returns() {
    alone_on_every_device(|on| {
        let ctx = Context::current(on.0)?;
        let Backend::Cuda(_) = ctx.backend() else { return Ok(()) };
        // Keeps the stream busy, so that a copy which was only queued would read too late.
        let busy = on.randn(&[4096, 4096], 0, DType::F32);
        // SAFETY: the memory holds these elements, is written before it is read, and is freed once.
        let uploaded = unsafe {
            let pinned = result::malloc_host(4 << 20, 0).unwrap();
            pinned.write_bytes(0, 4 << 20);
            let values = std::slice::from_raw_parts_mut(pinned.cast::<f32>(), 1 << 20);
            let _product = busy.matmul(&busy)?;
            let uploaded = on.tensor(values, &[1 << 20]);
            values.fill(1.0);
            result::free_host(pinned).unwrap();
            uploaded
        };
        assert_all(&uploaded, 0.0);
        Ok(())
    });
}
