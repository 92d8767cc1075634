//! Pooled device memory that stays ordered across streams.

use std::sync::Arc;

use backfuse_core::{Error, Result, pool::Mode};
use cudarc::driver::result;
use parking_lot::Mutex;

use crate::{Gpu, Stream};

/// One allocation from the driver.
pub(crate) struct Block {
    gpu: &'static Gpu,
    address: u64,
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.gpu.bind().is_ok() {
            // The driver does not promise that freeing waits for queued work.
            let _ = result::ctx::synchronize();
            // SAFETY: the block is ours, and no queued work is left to touch it.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}

/// Device memory of unspecified content, aligned to 256 bytes.
///
/// It belongs to the stream that used it last. Another stream first waits for that one, and when dropped
/// it is reused only there. So callers never order streams by hand.
pub struct Buffer {
    block: Option<Block>,
    address: u64,
    size: usize,
    home: Mutex<Arc<Stream>>,
}

impl Buffer {
    /// At least `bytes` of memory, for use on `stream`.
    pub fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Buffer> {
        let gpu = stream.gpu();
        let allocate = |size| {
            gpu.bind().ok()?;
            // SAFETY: the memory is only ever read as numbers, for which any bits are valid.
            Some(Block { gpu, address: unsafe { result::malloc_sync(size) }.ok()? })
        };
        let Some((block, size)) = gpu.pool.take(stream.id(), bytes, allocate) else {
            // A context that an earlier fault has killed refuses every allocation.
            crate::gpu::During::during(result::ctx::synchronize(), "cuMemAlloc")?;
            return Err(Error::OutOfMemory { device: format!("cuda:{}", gpu.ordinal()), bytes });
        };
        let buffer =
            Buffer { address: block.address, block: Some(block), size, home: Mutex::new(stream.clone()) };
        if Mode::current() == Mode::Poison {
            // SAFETY: the block holds `size` bytes.
            unsafe { stream.fill(buffer.address, Mode::POISON, size) }?;
        }
        Ok(buffer)
    }

    /// The address, for work that the caller is about to queue on `stream`.
    #[inline]
    pub fn address_on(&self, stream: &Arc<Stream>) -> Result<u64> {
        let mut home = self.home.lock();
        if !Arc::ptr_eq(&home, stream) {
            stream.wait_for(&home)?;
            *home = stream.clone();
        }
        Ok(self.address)
    }

    /// The address, to judge alignment by.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            block.gpu.pool.give(self.home.get_mut().id(), self.size, block);
        }
    }
}
