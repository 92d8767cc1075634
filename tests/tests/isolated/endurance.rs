//! Many threads at once, and many steps in a row.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use backfuse::{Context, Device, Error, live_nodes};
use backfuse_tests::{is_stand_in, on_each};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::{
    alone_on_every_device,
    step::{Batch, CLASSES, Model},
};

#[test]
fn eight_threads_at_once_get_the_bits_that_one_does() {
    alone_on_every_device(|on| {
        let batches = [Batch::new(on, 5, 40)?, Batch::new(on, 33, CLASSES)?];
        let steps = if is_stand_in(on.0) { 1 } else { 40 };
        let train = |seed| {
            let mut model = Model::new(on, seed)?;
            batches.iter().cycle().take(steps).try_for_each(|batch| model.step(batch))?;
            model.table.value().to_bytes()
        };
        let expected = Vec::from_iter((0..8).map(train));
        assert!(expected[0].is_ok() && expected[0] != expected[1]);
        assert!(on_each(0..8, train) == expected, "on one stream of {}", on.0);
        let apart = |seed| Context::with_new_stream(on.0)?.scope(|| train(seed));
        assert!(on_each(0..8, apart) == expected, "on eight streams of {}", on.0);
        Ok(())
    });
}

#[test]
fn ten_thousand_steps_of_changing_shapes_leave_memory_flat() {
    const MOST_TOKENS: usize = 24;
    alone_on_every_device(|on| {
        // A step takes the stand-in a hundred times as long.
        let steps = if is_stand_in(on.0) { 25 } else { 10_000 };
        let (mut model, mut random) = (Model::new(on, 0)?, Pcg64Mcg::seed_from_u64(0));
        on.0.release_idle_memory().and(on.0.reset_peak_memory())?;
        model.step(&Batch::new(on, MOST_TOKENS, CLASSES)?)?;
        // The first fifth meets about half of the shapes, so whatever keeps something for each would still grow.
        let mut after = |steps| {
            for _ in 0..steps {
                let (tokens, classes) =
                    (random.random_range(2..=MOST_TOKENS), random.random_range(2..=CLASSES));
                model.step(&Batch::new(on, tokens, classes)?)?;
            }
            Context::current(on.0)?.synchronize()?;
            Ok::<_, Error>((on.0.memory()?, live_nodes(), HEAP.0.load(Relaxed), resident_bytes()))
        };
        let (early, late) = (after(steps / 5)?, after(steps - steps / 5)?);
        let message = format!("on {}, {early:?} became {late:?}", on.0);
        assert_eq!((late.0.live, late.1), (early.0.live, early.1), "{message}");
        assert!(late.0.idle <= early.0.idle + early.0.peak, "{message}");
        // A card keeps up to 4096 plans for products. What a vendor's libraries hold shows only as resident pages.
        let is_card = matches!(on.0, Device::Cuda(_));
        assert!(late.2 <= early.2 + if is_card { 2 << 20 } else { 32 << 10 }, "{message}");
        assert!(!is_card || late.3 <= early.3 + (32 << 20), "{message}");
        Ok(())
    });
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

/// Counts the bytes that Rust code holds.
struct Heap(AtomicUsize);

#[global_allocator]
static HEAP: Heap = Heap(AtomicUsize::new(0));

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let start = unsafe { System.alloc(layout) };
        self.0.fetch_add(if start.is_null() { 0 } else { layout.size() }, Relaxed);
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}
