//! Loading and launching kernels.

use std::ffi::{CStr, c_void};

use backfuse_core::{Error, Result};
use cudarc::driver::sys;
use smallvec::SmallVec;

use crate::{FaultSite, Gpu, Program, Stream, gpu::During};

/// A one-dimensional launch: the other grid axes stop at 65535 blocks.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Blocks in all. With none, nothing is launched.
    pub blocks: usize,
    /// Threads in a block.
    pub threads: usize,
    /// Dynamic shared memory per block, in bytes. The same for every launch of one kernel.
    pub shared_memory: usize,
    /// The blocks of a cluster, which divides `blocks`. More than one need Hopper.
    pub cluster: usize,
    /// Lets Hopper set the kernel up while the one before it ends, which saves a microsecond or two. The kernel
    /// must call `await_earlier_kernels` before it touches global memory.
    pub early: bool,
}

impl Grid {
    /// A launch without dynamic shared memory.
    pub fn new(blocks: usize, threads: usize) -> Grid {
        Grid { blocks, threads, shared_memory: 0, cluster: 1, early: false }
    }

    /// As [`Grid::new`], and [early](Grid::early).
    pub fn early(blocks: usize, threads: usize) -> Grid {
        Grid { early: true, ..Grid::new(blocks, threads) }
    }
}

/// A value that can be passed to a kernel. Rust's `usize` is `i64` in device code, and `bool` is `int`.
pub trait Arg {
    /// Appends the value's bytes, padded to whole words.
    fn append(&self, words: &mut SmallVec<u64, 64>);
}

macro_rules! one_word {
    ($($type:ty),*) => {$(
        impl Arg for $type {
            fn append(&self, words: &mut SmallVec<u64, 64>) {
                words.push(*self as u64);
            }
        }
    )*};
}

one_word!(u64, i64, usize, bool);

impl Arg for f32 {
    fn append(&self, words: &mut SmallVec<u64, 64>) {
        words.push(self.to_bits().into());
    }
}

/// A struct whose fields each start a new 8-byte word.
impl<T: Arg, const N: usize> Arg for [T; N] {
    fn append(&self, words: &mut SmallVec<u64, 64>) {
        self.iter().for_each(|field| field.append(words));
    }
}

/// As for arrays.
impl<A: Arg, B: Arg> Arg for (A, B) {
    fn append(&self, words: &mut SmallVec<u64, 64>) {
        self.0.append(words);
        self.1.append(words);
    }
}

/// Device code's `Divisor`: a number below 2³¹, with what turns dividing by it into a product and a shift.
#[derive(Clone, Copy, Default)]
pub struct Divisor(pub usize);

impl Arg for Divisor {
    fn append(&self, words: &mut SmallVec<u64, 64>) {
        let value = self.0.max(1) as u64;
        let shift = value.next_power_of_two().trailing_zeros();
        let multiplier = (((1 << shift) - value) << 32) / value + 1;
        words.extend([multiplier << 32 | value, shift.into()]);
    }
}

impl Arg for FaultSite {
    fn append(&self, words: &mut SmallVec<u64, 64>) {
        self.0.append(words);
    }
}

impl Gpu {
    /// How many blocks of a kernel the card runs at once, or how many clusters if it has more than one in each.
    pub fn resident_groups(
        &self,
        program: &Program,
        entry: &'static CStr,
        threads: usize,
        cluster: usize,
    ) -> Result<usize> {
        self.bind()?;
        let (function, mut count) = (self.function(program, entry, 0)?, 0);
        let mut attributes = attributes(cluster, false);
        let config =
            configure(cluster as u32, Grid::new(cluster, threads), std::ptr::null_mut(), &mut attributes);
        // SAFETY: the function is loaded, and each call writes one integer.
        let (status, units) = unsafe {
            match cluster {
                1 => (
                    sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut count, function, threads as i32, 0),
                    self.specs().processors,
                ),
                _ => (sys::cuOccupancyMaxActiveClusters(&mut count, function, &config), 1),
            }
        };
        status.result().during("cuOccupancy").map(|()| count.max(1) as usize * units)
    }
}

/// Clusters of one block are not asked for, since the card then starts blocks several times more slowly.
fn attributes(cluster: usize, early: bool) -> SmallVec<sys::CUlaunchAttribute, 2> {
    use sys::CUlaunchAttributeID::*;
    // SAFETY: an attribute is plain data, and all zeros is the one that is ignored.
    let [mut clusters, mut overlap]: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
    clusters.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    (clusters.value.clusterDim.x, clusters.value.clusterDim.y, clusters.value.clusterDim.z) =
        (cluster as u32, 1, 1);
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
    [(cluster > 1).then_some(clusters), early.then_some(overlap)].into_iter().flatten().collect()
}

/// The result points into `attributes`.
fn configure(
    blocks: u32,
    grid: Grid,
    stream: sys::CUstream,
    attributes: &mut [sys::CUlaunchAttribute],
) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: grid.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: grid.shared_memory as u32,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        numAttrs: attributes.len() as u32,
    }
}

impl Stream {
    /// Queues the kernel `entry`, compiling `program` on first use.
    ///
    /// # Safety
    /// `args` must match the kernel's parameters, and the kernel must stay within the memory they point to.
    pub unsafe fn launch(
        &self,
        program: &Program,
        entry: &'static CStr,
        grid: Grid,
        args: &[&dyn Arg],
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        let too_many =
            |_| Error::argument("launch", "grid", format_args!("{} blocks", grid.blocks), "fewer than 2^31");
        let blocks = i32::try_from(grid.blocks).map_err(too_many)? as u32;
        tracing::Span::current().record("kernel", entry.to_str().unwrap_or_default());
        self.gpu().bind()?;
        let function = self.gpu().function(program, entry, grid.shared_memory)?;
        let (mut words, mut starts) = (SmallVec::new(), SmallVec::<usize, 24>::new());
        for arg in args {
            starts.push(words.len());
            arg.append(&mut words);
        }
        let first = words.as_mut_ptr();
        let mut pointers: SmallVec<*mut c_void, 24> =
            starts.iter().map(|&at| first.wrapping_add(at).cast()).collect();
        let mut attributes = attributes(grid.cluster, grid.early && self.gpu().specs().clusters);
        let config = configure(blocks, grid, self.raw(), &mut attributes);
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), std::ptr::null_mut()) }
            .result()
            .during("cuLaunchKernelEx")
    }
}
