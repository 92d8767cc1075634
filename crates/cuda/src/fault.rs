//! The card's record of a bad index, which is `Fault` in `prelude.cuh`.

use std::sync::atomic::{AtomicU32, Ordering};

use backfuse_core::{
    Result,
    fault::{self, BAD_INDEX, Explain, RECORD_BYTES},
    ordered::Stream as _,
};
use cudarc::driver::{result, sys};

use crate::{Stream, gpu::During};

/// A kernel argument: where to report a bad index, and under which op's name.
#[derive(Clone, Copy)]
pub struct FaultSite(pub(crate) [u64; 2]);

/// Never freed.
#[derive(Clone, Copy)]
pub(crate) struct FaultRecord {
    address: u64,
    /// The device sets it once the record is filled in.
    notice: &'static AtomicU32,
}

impl FaultRecord {
    /// On the current card.
    pub fn new() -> Result<FaultRecord> {
        let (flags, mut mapped) = (sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP, 0);
        // SAFETY: every write stays within one of the two new allocations.
        unsafe {
            let notice = result::malloc_host(size_of::<u32>(), flags).during("cuMemHostAlloc")?;
            notice.cast::<u32>().write(0);
            sys::cuMemHostGetDevicePointer_v2(&mut mapped, notice, 0)
                .result()
                .during("cuMemHostGetDevicePointer")?;
            let record = [0, 0, 0, 0, mapped];
            let address = result::malloc_sync(size_of_val(&record)).during("cuMemAlloc")?;
            result::memcpy_htod_sync(address, &record).during("cuMemcpyHtoD")?;
            // The copy may still be queued, and our streams do not wait for the default one.
            result::ctx::synchronize().during("cuCtxSynchronize")?;
            Ok(FaultRecord { address, notice: AtomicU32::from_ptr(notice.cast()) })
        }
    }
}

impl Stream {
    /// The argument through which a kernel of `op` reports a bad index, or sees that one was reported.
    pub fn fault_site(&self, op: &'static str) -> FaultSite {
        self.explained_fault_site(op, BAD_INDEX)
    }

    /// As [`Stream::fault_site`], for an op whose bad values are not indices.
    pub fn explained_fault_site(&self, op: &'static str, explain: Explain) -> FaultSite {
        FaultSite([self.gpu().fault_record.address, fault::site(op, explain) as u64])
    }

    /// Reports a bad index that a kernel has met by now. It waits only if there is one, and never during a capture.
    #[inline]
    pub fn check_faults(&self) -> Result<()> {
        let has_fault = self.gpu().fault_record.notice.load(Ordering::Acquire) != 0;
        if has_fault && !self.is_capturing()? { self.take_fault() } else { Ok(()) }
    }

    /// Waits for the stream, then turns a reported index into an error and clears the record.
    pub(crate) fn take_fault(&self) -> Result<()> {
        let (FaultRecord { address, notice }, mut record) = (self.gpu().fault_record, [0; RECORD_BYTES]);
        // SAFETY: the record is this long.
        unsafe { self.download(address, &mut record) }?;
        let Err(error) = fault::check(&record) else { return Ok(()) };
        // First, since no kernel gives notice while the record is filled in.
        notice.store(0, Ordering::Release);
        // SAFETY: as above.
        unsafe { self.fill(address, 0, RECORD_BYTES).and_then(|()| self.download(address, &mut record)) }?;
        Err(error)
    }
}
