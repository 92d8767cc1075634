//! Vector kernels, written once and compiled for each instruction set.
//!
//! Everything that a [`Kernel`] calls with vectors, closures included, must be `#[inline(always)]`.
//! A function that is not inlined loses the instruction set and becomes many times slower.

mod functions;
mod level;
mod memory;
mod pairs;
mod wide;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

pub use level::Level;
pub use macerator::Simd;
pub(crate) use memory::prefetch;
pub use memory::{Block, READ_AHEAD, Stores};
pub use wide::Wide;

use std::marker::PhantomData;

use backfuse_core::DType;
use macerator::WithSimd;

/// One task's worth of vector work.
pub trait Kernel {
    /// Does the work. Must be `#[inline(always)]`.
    fn run<S: Simd>(self, vectors: Vectors<S>);
}

/// As [`Kernel`], compiled for each float dtype. Slices that are [`fixed`](crate::Floats::fixed) to it need no branch.
pub trait TypedKernel {
    /// Does the work, with `dtype` a constant. Must be `#[inline(always)]`.
    fn run<S: Simd>(self, vectors: Vectors<S>, dtype: DType);
}

/// Proof that the instruction set `S` is present, and the way to loads and stores.
pub struct Vectors<S: Simd> {
    /// Whether AVX-512's bf16 instructions may be used.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 has them"))]
    native_bf16: bool,
    streaming: bool,
    set: PhantomData<S>,
}

impl<S: Simd> Clone for Vectors<S> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd> Copy for Vectors<S> {}

/// Runs `kernel` with the best instruction set. `stores` governs its calls of [`Block::emit`].
#[inline]
pub fn run(stores: Stores, kernel: impl Kernel) {
    /// Streamed stores must be fenced before another thread sees the memory, even if the kernel panics.
    struct Fence(Stores);
    impl Drop for Fence {
        #[inline]
        fn drop(&mut self) {
            if self.0 == Stores::Streaming {
                #[cfg(target_arch = "x86_64")]
                x86::finish_streaming();
            }
        }
    }
    let (launch, _fence) = (Launch { kernel, stores }, Fence(stores));
    // SAFETY: `Level::current` never exceeds what the processor reports.
    unsafe { Level::current().arch().dispatch(launch) };
}

/// As [`run`]. Each dtype gets a function of its own, since one for all would take minutes to compile.
#[inline]
pub fn run_typed(stores: Stores, dtype: DType, kernel: impl TypedKernel) {
    struct Typed<K, const INDEX: usize>(K);
    impl<K: TypedKernel, const INDEX: usize> Kernel for Typed<K, INDEX> {
        #[inline(always)]
        fn run<S: Simd>(self, vectors: Vectors<S>) {
            if const { calls_apart::<S>() } {
                for_any_dtype(self.0, vectors, DType::FLOATS[INDEX]);
            } else {
                self.0.run(vectors, DType::FLOATS[INDEX]);
            }
        }
    }
    #[inline(never)]
    fn for_any_dtype<S: Simd>(kernel: impl TypedKernel, vectors: Vectors<S>, dtype: DType) {
        kernel.run(vectors, dtype);
    }
    match DType::FLOATS.iter().position(|&float| float == dtype) {
        Some(0) => run(stores, Typed::<_, 0>(kernel)),
        Some(1) => run(stores, Typed::<_, 1>(kernel)),
        _ => run(stores, Typed::<_, 2>(kernel)),
    }
}

struct Launch<K> {
    kernel: K,
    stores: Stores,
}

impl<K: Kernel> WithSimd for Launch<K> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self) {
        // Spares the build a copy of every kernel.
        if const { cfg!(target_arch = "x86_64") && register_bytes::<S>() == 16 } {
            unreachable!("`Level` never picks SSE");
        } else {
            self.kernel.run::<S>(Vectors {
                native_bf16: Level::current().native_bf16(),
                streaming: self.stores == Stores::Streaming,
                set: PhantomData,
            });
        }
    }
}

pub(crate) const fn register_bytes<S: Simd>() -> usize {
    size_of::<S::Register>()
}

/// Whether to call loads, stores and whole kernels instead of inlining them. Scalar code has no instruction set to
/// lose, and would double the time to compile. Unoptimised code gives each inlined copy stack of its own, until a
/// thread's runs out.
const fn calls_apart<S: Simd>() -> bool {
    register_bytes::<S>() < 16 || cfg!(unoptimised)
}
