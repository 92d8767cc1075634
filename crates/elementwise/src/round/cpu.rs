use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use backfuse_cpu::{
    Floats,
    parallel::{self, TASK_ELEMENTS},
    simd::{self, Kernel, READ_AHEAD, Simd, Stores, Vectors},
};
use backfuse_tensor::{Result, Tensor};

/// Adding this to an f64 of less than half its size leaves the nearest integer in the low bits.
const SHIFTER: f64 = (3u64 << 51) as f64;

pub(super) fn run(input: &Tensor, out: &Tensor) -> Result<()> {
    let (size, first_bad) = (out.dtype().size(), &AtomicUsize::new(usize::MAX));
    let stores = Stores::for_output(out.bytes());
    let (workers, input, mut out) = (parallel::workers(input.numel()), input.read()?, out.write()?);
    parallel::for_each(workers, out.bytes().chunks_mut(TASK_ELEMENTS * size).enumerate(), |(task, out)| {
        let first = task * TASK_ELEMENTS;
        simd::run(stores, Task { input: input.floats().skip(first), first, size, out, first_bad });
    });
    match first_bad.load(Relaxed) {
        usize::MAX => Ok(()),
        at => Err(super::refusal(super::OP, at, input.floats().get(at).to_bits().into(), 8 * size)),
    }
}

struct Task<'a> {
    input: Floats<'a>,
    first: usize,
    /// Of an integer, in bytes.
    size: usize,
    out: &'a mut [u8],
    first_bad: &'a AtomicUsize,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        match self.size {
            2 => self.round(vectors, |integer| (integer as i16).to_ne_bytes()),
            4 => self.round(vectors, |integer| (integer as i32).to_ne_bytes()),
            _ => self.round(vectors, i64::to_ne_bytes),
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn round<S: Simd, const SIZE: usize>(self, vectors: Vectors<S>, narrow: impl Fn(i64) -> [u8; SIZE]) {
        let (out, end) = (self.out.as_chunks_mut::<SIZE>().0, (1u64 << (8 * SIZE - 1)) as f32);
        let surely_fits = end.min(SHIFTER as f32 / 4.0) - 1.0;
        vectors.blocks(
            out.len(),
            #[inline(always)]
            |block| {
                block.prefetch(self.input, READ_AHEAD);
                let (mut lanes, out) = ([0.0; 32], &mut out[block.start..][..block.len]);
                vectors.block(0).keep(&mut lanes, block.load(self.input));
                // `as` saturates, which the compiler does lane by lane.
                if lanes.iter().fold(true, |all, value| all & (value.abs() < surely_fits)) {
                    let shifted =
                        |value: f32| (f64::from(value) + SHIFTER).to_bits() as i64 - SHIFTER.to_bits() as i64;
                    let mut integers = [[0; SIZE]; 32];
                    for (integer, value) in integers.iter_mut().zip(lanes) {
                        *integer = narrow(shifted(value));
                    }
                    return vectors.emit_bytes(integers.as_flattened(), out.as_flattened_mut());
                }
                for (lane, (out, value)) in out.iter_mut().zip(lanes.map(f32::round_ties_even)).enumerate() {
                    if !(-end..end).contains(&value) {
                        self.first_bad.fetch_min(self.first + block.start + lane, Relaxed);
                    }
                    *out = narrow(value as i64);
                }
            },
        );
    }
}
