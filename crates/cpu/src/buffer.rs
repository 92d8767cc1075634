//! Host memory. Large blocks are pooled, because faulting in fresh pages costs more than most kernels.

use std::{
    alloc::{self, Layout},
    cell::UnsafeCell,
    ptr::NonNull,
};

use backfuse_core::{
    Result,
    pool::{Mode, Pool, Usage},
};
use memmap2::{MmapMut, MmapRaw};
use once_cell::sync::Lazy;

use crate::room::{out_of_memory, require_room};

/// Up to this, as for a loss or a step count, the bytes lie in the buffer itself and count as no memory.
const LARGEST_INLINE: usize = 32;

static POOL: Lazy<Pool<MmapRaw>> = Lazy::new(Pool::default);

/// Initialised memory of unspecified content, aligned for any dtype.
pub struct Buffer(Place);

enum Place {
    Inline(UnsafeCell<[u64; LARGEST_INLINE / 8]>),
    Heap(NonNull<u8>, Layout),
    /// `None` only while it is dropped.
    Pages(Option<MmapRaw>),
}

// SAFETY: a buffer owns its memory and offers only a raw pointer to it.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// At least `bytes` of memory.
    #[inline]
    pub fn new(bytes: usize) -> Result<Buffer> {
        if bytes <= LARGEST_INLINE {
            return Ok(Buffer(Place::Inline(UnsafeCell::new(bytemuck::cast(
                [Mode::POISON; LARGEST_INLINE],
            )))));
        }
        Buffer::allocate(bytes).ok_or_else(|| out_of_memory(bytes))
    }

    fn allocate(bytes: usize) -> Option<Buffer> {
        let is_small = bytes < smallest_pooled();
        let buffer = Buffer(if is_small {
            let layout = Layout::from_size_align(bytes, 16).ok()?;
            // SAFETY: the layout's size is not zero.
            let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
            POOL.count_taken(bytes);
            Place::Heap(start, layout)
        } else {
            Place::Pages(Some(POOL.take(0, bytes, map_pages)?.0))
        });
        if is_small || Mode::current() == Mode::Poison {
            // SAFETY: the block is ours and holds `bytes`. This also initialises a block from the heap.
            unsafe { buffer.as_ptr().write_bytes(Mode::POISON, bytes) };
        }
        Some(buffer)
    }

    /// The first byte, until the buffer is moved.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        match &self.0 {
            Place::Inline(words) => words.get().cast(),
            Place::Heap(start, _) => start.as_ptr(),
            Place::Pages(pages) => pages.as_ref().map_or(std::ptr::null_mut(), MmapRaw::as_mut_ptr),
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        match &mut self.0 {
            Place::Inline(_) => {}
            Place::Heap(start, layout) => {
                POOL.count_given(layout.size());
                // SAFETY: `allocate` made this block with this layout.
                unsafe { alloc::dealloc(start.as_ptr(), *layout) }
            }
            Place::Pages(pages) => {
                pages.take().into_iter().for_each(|pages| POOL.give(0, pages.len(), pages))
            }
        }
    }
}

/// Bytes that buffers hold.
pub fn usage() -> Usage {
    POOL.usage()
}

/// Starts the peak of [`usage`] again.
pub fn reset_peak() {
    POOL.reset_peak();
}

/// Returns the pool's idle blocks to the system.
pub fn release_idle() {
    POOL.trim(0);
}

/// One page. Below 4 KiB the system allocator is quicker than the pool's lock. Where pages are 64 KiB, as
/// on many Arm servers, mapping less than one would take up to 16 times the memory.
#[inline]
fn smallest_pooled() -> usize {
    #[cfg(all(target_os = "linux", target_arch = "aarch64"))]
    {
        // SAFETY: the call only reads a value that the kernel gave the process.
        static PAGE: Lazy<usize> = Lazy::new(|| unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize);
        *PAGE
    }
    #[cfg(not(all(target_os = "linux", target_arch = "aarch64")))]
    4096
}

fn map_pages(bytes: usize) -> Option<MmapRaw> {
    let pages = MmapMut::map_anon(bytes).ok()?;
    require_room(bytes).ok()?;
    // Only a hint: without huge pages, streaming kernels lose time to TLB misses.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Some(pages.into())
}
