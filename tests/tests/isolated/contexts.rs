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
