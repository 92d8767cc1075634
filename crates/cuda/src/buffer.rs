//! Device memory.

use backfuse_core::{Error, Result, ordered, pool::Pool};
use cudarc::driver::{result, sys};

use crate::{Gpu, Stream, gpu::During};

/// Pooled memory, aligned to 256 bytes.
pub type Buffer = ordered::Buffer<Stream>;

/// One allocation from the driver.
pub struct Block {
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

impl ordered::Stream for Stream {
    type Block = Block;

    fn id(&self) -> u64 {
        self.id
    }

    unsafe fn pool(&self) -> &'static Pool<Block> {
        &self.gpu().pool
    }

    fn take_block(&self, bytes: usize) -> Result<(Block, u64, usize)> {
        let gpu = self.gpu();
        if self.is_for_recording() {
            return Err(Error::argument("replay", "context", "one that uses the pool", "the current one"));
        }
        let allocate = |size| {
            gpu.bind().ok()?;
            // SAFETY: the memory is only ever read as numbers, for which any bits are valid.
            Some(Block { gpu, address: unsafe { result::malloc_sync(size) }.ok()? })
        };
        let Some((block, size)) = gpu.pool.take(self.id, bytes, allocate) else {
            // A context that an earlier fault has killed refuses every allocation.
            result::ctx::synchronize().during("cuMemAlloc")?;
            return Err(Error::OutOfMemory { device: format!("cuda:{}", gpu.ordinal()), bytes });
        };
        let address = block.address;
        Ok((block, address, size))
    }

    fn wait_for(&self, other: &Stream) -> Result<()> {
        self.gpu().bind()?;
        let event =
            result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).during("cuEventCreate")?;
        // SAFETY: both streams are alive, and the driver keeps a destroyed event until it has fired.
        unsafe {
            let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
            let waited = result::event::record(event, other.raw())
                .and_then(|()| result::stream::wait_event(self.raw(), event, flags));
            waited.and(result::event::destroy(event)).during("cuStreamWaitEvent")
        }
    }

    unsafe fn fill(&self, address: u64, byte: u8, len: usize) -> Result<()> {
        self.gpu().bind()?;
        // SAFETY: the caller's promise.
        unsafe { result::memset_d8_async(address, byte, len, self.raw()) }.during("cuMemsetD8Async")
    }
}
