//! Device memory.

use std::{cell::RefCell, ffi::c_void, ptr::null_mut};

use backfuse_core::{Error, Result, ordered, pool::Pool};

use crate::{
    Stream,
    checked::{Outcome, call, take_message, wait_before_release},
    event::Event,
    npu::Context,
    raw::{functions::aclrtMalloc, types::*},
};

/// Pooled memory, aligned to 64 bytes. Each buffer is an allocation of its own, so it has the driver's padding.
pub type Buffer = ordered::Buffer<Stream>;

/// One allocation from the driver.
pub struct Block {
    context: Context,
    pub(crate) address: u64,
}

impl Block {
    /// `bytes` is above 0.
    pub(crate) fn new(context: Context, ordinal: usize, bytes: usize) -> Result<Block> {
        let (_in_use, mut address) = (context.bind()?, null_mut());
        // SAFETY: it writes one pointer.
        match unsafe { aclrtMalloc.get()?(&mut address, bytes, ACL_MEM_MALLOC_HUGE_FIRST) } {
            ACL_ERROR_RT_MEMORY_ALLOCATION => {
                take_message();
                Err(out_of_memory(ordinal, bytes))
            }
            status => status.check(aclrtMalloc.name).map(|()| Block { context, address: address as u64 }),
        }
    }
}

fn out_of_memory(ordinal: usize, bytes: usize) -> Error {
    Error::OutOfMemory { device: format!("ascend:{ordinal}"), bytes }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is ours. Freeing does not wait for queued work, so we do.
        self.context.release(|| unsafe {
            wait_before_release(|| call!(aclrtSynchronizeDevice()));
            call!(aclrtFree(self.address as *mut c_void))
        });
    }
}

impl ordered::Stream for Stream {
    type Block = Block;

    fn id(&self) -> u64 {
        self.id
    }

    unsafe fn pool(&self) -> &'static Pool<Block> {
        &self.npu().pool
    }

    fn take_block(&self, bytes: usize) -> Result<(Block, u64, usize)> {
        let (npu, failure) = (self.npu(), RefCell::new(None));
        let allocate = |size| match Block::new(npu.context, npu.ordinal(), size) {
            // The pool tries again, which is a remedy for this error alone.
            Err(Error::OutOfMemory { .. }) => None,
            outcome => outcome.map_err(|error| failure.replace(Some(error))).ok(),
        };
        let taken = npu
            .pool
            .take(self.id, bytes, |size| if failure.borrow().is_none() { allocate(size) } else { None });
        let (block, size) =
            taken.ok_or_else(|| failure.take().unwrap_or_else(|| out_of_memory(npu.ordinal(), bytes)))?;
        let address = block.address;
        Ok((block, address, size))
    }

    fn wait_for(&self, other: &Stream) -> Result<()> {
        self.queue_with(Event::new(self.npu().context, ACL_EVENT_SYNC)?, 0, |event| {
            event.record(other)?;
            // SAFETY: both handles are alive, and the event is kept until the wait has run.
            let waited = unsafe { call!(aclrtStreamWaitEvent(self.raw(), event.raw)) };
            // Nothing else would keep the event until its record has run.
            waited.inspect_err(|_| wait_before_release(|| other.wait()))
        })
    }

    unsafe fn fill(&self, address: u64, byte: u8, len: usize) -> Result<()> {
        let _in_use = self.npu().context.bind()?;
        // SAFETY: the caller's promise.
        unsafe { call!(aclrtMemsetAsync(address as *mut c_void, len, byte.into(), len, self.raw())) }
    }
}
