//! Host memory. Large blocks are pooled, because faulting in fresh pages costs more than most kernels.

use std::{
    alloc::{self, Layout},
    ptr::NonNull,
};

use backfuse_core::{
    Error, Result,
    pool::{Mode, Pool, Usage},
};
use memmap2::{MmapMut, MmapRaw};
use once_cell::sync::Lazy;

/// Below this, the system allocator is quicker than the pool's lock.
const SMALLEST_POOLED: usize = 4096;

static POOL: Lazy<Pool<MmapRaw>> = Lazy::new(Pool::default);

/// Initialised memory of unspecified content, aligned for any dtype.
pub struct Buffer {
    start: NonNull<u8>,
    size: usize,
    pages: Option<MmapRaw>,
}

// SAFETY: a buffer owns its memory and offers only a raw pointer to it.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// At least `bytes` of memory.
    #[inline]
    pub fn new(bytes: usize) -> Result<Buffer> {
        let out_of_memory = || Error::OutOfMemory { device: "cpu".into(), bytes };
        let (start, size, pages) = if bytes < SMALLEST_POOLED {
            // SAFETY: the layout's size is not zero.
            (unsafe { alloc::alloc(small_layout(bytes)) }, bytes, None)
        } else {
            let (pages, size) = POOL.take(0, bytes, map_pages).ok_or_else(out_of_memory)?;
            (pages.as_mut_ptr(), size, Some(pages))
        };
        let start = NonNull::new(start).ok_or_else(out_of_memory)?;
        if pages.is_none() {
            POOL.count_taken(size);
        }
        if pages.is_none() || Mode::current() == Mode::Poison {
            // SAFETY: the block is ours and holds `bytes`. This also initialises a small block.
            unsafe { start.write_bytes(Mode::POISON, bytes) };
        }
        Ok(Buffer { start, size, pages })
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        match self.pages.take() {
            Some(pages) => POOL.give(0, self.size, pages),
            None => {
                POOL.count_given(self.size);
                // SAFETY: `new` allocated this block with the same layout.
                unsafe { alloc::dealloc(self.as_ptr(), small_layout(self.size)) }
            }
        }
    }
}

/// Bytes that buffers hold.
pub fn usage() -> Usage {
    POOL.usage()
}

/// Returns the pool's idle blocks to the system.
pub fn release_idle() {
    POOL.trim(0);
}

#[inline]
fn small_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes.max(1), 16).expect("a small size fits")
}

fn map_pages(bytes: usize) -> Option<MmapRaw> {
    let pages = MmapMut::map_anon(bytes).ok()?;
    // Only a hint: without huge pages, streaming kernels lose time to TLB misses.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Some(pages.into())
}
