//! The NPU's record of a bad index.

use std::{
    ffi::c_void,
    sync::atomic::{AtomicBool, Ordering},
};

use backfuse_core::{
    Result,
    fault::{self, RECORD_BYTES},
    ordered::Stream as _,
};

use crate::{
    Stream, buffer::Block, checked::call, npu::Context, raw::types::ACL_MEMCPY_DEVICE_TO_HOST,
    transfer::Pinned,
};

/// `[2, 5]` of i64. The first row is the record, and then 1 if that is filled in. The vendor's operators cannot
/// skip a write, so a check that found nothing writes the second row.
pub struct FaultTable;

#[expect(missing_docs, reason = "the type's comment explains them")]
impl FaultTable {
    pub const SHAPE: [usize; 2] = [2, RECORD_BYTES / 8 + 1];
    pub const BYTES: usize = 8 * FaultTable::SHAPE[0] * FaultTable::SHAPE[1];

    pub fn address(stream: &Stream) -> u64 {
        stream.npu().fault_address
    }

    /// Says that a check has been queued, whose outcome the host should fetch.
    pub fn note_check(stream: &Stream) {
        stream.npu().faults.is_stale.store(true, Ordering::Relaxed);
    }
}

/// What the host knows of the record without waiting.
#[derive(Default)]
pub(crate) struct FaultNews {
    is_stale: AtomicBool,
    is_raised: AtomicBool,
}

/// A copy of the record on its way to the host. Its stream drops it once it has arrived.
struct Errand(Pinned, &'static FaultNews);

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.context.release(|| {
            // SAFETY: the memory holds a record, which starts with its site, and the copy has ended.
            let site = unsafe { self.0.address.cast::<u64>().read_volatile() };
            self.1.is_raised.fetch_or(site != 0, Ordering::Relaxed);
            Ok(())
        });
    }
}

pub(crate) fn allocate_table(context: Context, ordinal: usize) -> Result<Block> {
    let (block, len) = (Block::new(context, ordinal, FaultTable::BYTES)?, FaultTable::BYTES);
    // SAFETY: the memset stays within the new block.
    unsafe { call!(aclrtMemset(block.address as *mut c_void, len, 0, len)) }.map(|()| block)
}

impl Stream {
    /// Reports a bad index that has reached the host, and sends for the record again if a check has been queued since.
    pub fn check_faults(&self) -> Result<()> {
        let (news, record) = (&self.npu().faults, FaultTable::address(self) as *const c_void);
        if news.is_stale.swap(false, Ordering::Relaxed) {
            let errand = Errand(Pinned::copy_of(self.npu().context, &[0; RECORD_BYTES])?, news);
            // SAFETY: both ends are as long as a record.
            self.queue_with(errand, RECORD_BYTES, |Errand(to, _)| unsafe {
                let len = RECORD_BYTES;
                call!(aclrtMemcpyAsync(to.address, len, record, len, ACL_MEMCPY_DEVICE_TO_HOST, self.raw()))
            })?;
        }
        self.release_finished()?;
        if news.is_raised.swap(false, Ordering::Relaxed) { self.take_fault() } else { Ok(()) }
    }

    /// Waits for the stream, then turns a reported index into an error and clears the record.
    pub(crate) fn take_fault(&self) -> Result<()> {
        let (address, mut record) = (FaultTable::address(self), [0; RECORD_BYTES]);
        // SAFETY: the table starts with the record.
        unsafe { self.download(address, &mut record) }?;
        let Err(error) = fault::check(&record) else { return Ok(()) };
        // SAFETY: the table is this long.
        unsafe { self.fill(address, 0, FaultTable::BYTES) }?;
        self.wait().and(Err(error))
    }
}
