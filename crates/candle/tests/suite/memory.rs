//! What the ops allocate on the CPU: one buffer for each result, none for an input, and nothing that outlives them.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use backfuse_candle as fused;
use candle_core::{Device, Result, Tensor};

use crate::harness::{ids, on_each_device, values, var};

const SHAPE: [usize; 4] = [1, 4, 128, 64];
const BYTES: usize = 4 * 128 * 64 * size_of::<f32>();

thread_local! {
    /// Of blocks as large as a tensor of `SHAPE`, how many this thread has taken and freed.
    static BLOCKS: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
}

struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, 0);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(layout, 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn count(layout: Layout, which: usize) {
    let mut blocks = BLOCKS.get();
    blocks[which] += usize::from(layout.size() == BYTES);
    BLOCKS.set(blocks);
}

#[test]
fn results_are_handed_over_without_a_copy_and_freed_with_the_graph() -> Result<()> {
    let cpu = &Device::Cpu;
    let (x, table) = (var(&SHAPE, 1, cpu)?, var(&[512, 64], 1, cpu)?);
    let (row, angles) = (values(&[64], 2, cpu)?, values(&[128, 32], 3, cpu)?);
    let (other, target) = (values(&SHAPE, 4, cpu)?, ids(&SHAPE[..3], 64, cpu)?);
    // Each with the number of results as large as `x`, its stored gradient included.
    let ops: [(&dyn Fn() -> Result<Tensor>, usize); 7] = [
        (&|| fused::cross_entropy(&x, &target), 1),
        (&|| fused::rms_norm(&x, &row, 1e-6), 1),
        (&|| Ok(fused::add_rms_norm(&x, &other, &row, 1e-6)?.0), 2),
        (&|| fused::rope(&x, &angles, &angles), 1),
        (&|| fused::silu_mul(&x, &other), 1),
        (&|| fused::sdpa(&x, &other, &other, None, true, 0.1, 1.0), 1),
        (&|| fused::embedding(&table, &target), 1),
    ];
    // Keeps other tests from changing the pool's peak.
    on_each_device(|_| {
        for (index, (op, results)) in ops.iter().enumerate() {
            BLOCKS.set([0; 2]);
            backfuse_cpu::reset_peak();
            let (out, pooled) = (op()?, backfuse_cpu::usage());
            assert_eq!(BLOCKS.get(), [*results, 0], "op {index}");
            // Only attention has scratch of that size. Any other would be a result on its way to being copied.
            assert!(index == 5 || pooled.peak - pooled.live < BYTES, "op {index}: {pooled:?}");
            drop((out.backward()?, out));
            assert_eq!(BLOCKS.get()[0], BLOCKS.get()[1], "op {index}");
        }
        Ok(())
    })
}
