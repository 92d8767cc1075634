//! One allocation, and the claims that queued work has on it.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::error::{Error, OUT_OF_MEMORY, Result, rule};

/// Reads as NaN, as -1 and as an invalid BOOL.
pub const GARBAGE: u8 = 0xff;
/// Device memory is filled a page at a time on first use, so that a large idle block costs nothing.
const PAGE: usize = 1 << 14;
const FREED: usize = usize::MAX;

#[derive(Debug)]
pub struct Block {
    /// What the caller sees. Only for pinned host memory is that where the bytes are.
    pub address: usize,
    pub size: usize,
    /// `None` for pinned host memory.
    pub device: Option<usize>,
    backing: usize,
    /// Its lock also guards the bytes.
    filled_pages: Mutex<Vec<bool>>,
    /// The number of claims, or `FREED`.
    claims: AtomicUsize,
}

impl Block {
    pub fn on_device(device: usize, address: usize, size: usize) -> Result<Self> {
        let mut block = Self::allocate(size)?;
        (block.device, block.address) = (Some(device), address);
        Ok(block)
    }

    pub fn pinned(size: usize) -> Result<Self> {
        let block = Self::allocate(size)?;
        // The host writes to it behind our back, so it cannot be filled later.
        block.access(0..size, |_| ());
        Ok(block)
    }

    fn allocate(size: usize) -> Result<Self> {
        let mut backing = std::ptr::null_mut();
        // SAFETY: `backing` is writable, and the alignment is a power of two.
        if unsafe { libc::posix_memalign(&mut backing, 64, size) } != 0 {
            return Err(Error::new(OUT_OF_MEMORY, format!("the host cannot provide {size} bytes")));
        }
        let (backing, filled_pages) = (backing as usize, Mutex::new(vec![false; size.div_ceil(PAGE)]));
        Ok(Self { address: backing, size, device: None, backing, filled_pages, claims: AtomicUsize::new(0) })
    }

    /// Lends out some of the bytes. `visit` must not access another block.
    pub fn access<R>(&self, range: Range<usize>, visit: impl FnOnce(&mut [u8]) -> R) -> R {
        assert!(range.start <= range.end && range.end <= self.size);
        let mut filled = self.filled_pages.lock();
        let base = self.backing as *mut u8;
        for page in range.start / PAGE..range.end.div_ceil(PAGE) {
            if !std::mem::replace(&mut filled[page], true) {
                // SAFETY: the page starts inside the allocation and is cut off at its end.
                unsafe { base.add(page * PAGE).write_bytes(GARBAGE, PAGE.min(self.size - page * PAGE)) };
            }
        }
        // SAFETY: the range is inside the allocation and initialised, and the lock is held.
        visit(unsafe { slice::from_raw_parts_mut(base.add(range.start), range.len()) })
    }

    pub fn claim(self: &Arc<Self>) -> Result<Claim> {
        let claimed = self.claims.try_update(SeqCst, SeqCst, |claims| claims.checked_add(1));
        rule!(claimed.is_ok(), "the block at {:#x} has been freed", self.address);
        Ok(Claim(self.clone()))
    }

    pub fn mark_freed(&self) -> Result {
        let idle = self.claims.compare_exchange(0, FREED, SeqCst, SeqCst).is_ok();
        rule!(
            idle,
            "the block of {} bytes at {:#x} is freed while queued work uses it",
            self.size,
            self.address
        );
        Ok(())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it came from `posix_memalign`, and nothing else frees it.
        unsafe { libc::free(self.backing as *mut libc::c_void) };
    }
}

/// While it lives, freeing the block is a misuse.
pub struct Claim(Arc<Block>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.claims.fetch_sub(1, SeqCst);
    }
}

/// A stretch of one block.
#[derive(Clone, Debug)]
pub struct Region {
    pub block: Arc<Block>,
    pub range: Range<usize>,
}

impl Region {
    pub fn first(self, size: usize) -> Self {
        Self { range: self.range.start..self.range.start + size, ..self }
    }

    pub fn read(&self) -> Vec<u8> {
        self.block.access(self.range.clone(), |bytes| bytes.to_vec())
    }

    pub fn write(&self, source: &[u8]) {
        self.block.access(self.range.clone(), |bytes| bytes.copy_from_slice(source));
    }

    pub fn fill(&self, value: u8) {
        self.block.access(self.range.clone(), |bytes| bytes.fill(value));
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.range, &other.range);
        Arc::ptr_eq(&self.block, &other.block) && ours.start < theirs.end && theirs.start < ours.end
    }
}
