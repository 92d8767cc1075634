//! The card's record of a bad index, which is `Fault` in `prelude.cuh`.

use backfuse_core::{
    Result,
    fault::{self, BAD_INDEX, Explain, RECORD_BYTES},
    ordered::Stream as _,
};
use cudarc::driver::result;

use crate::{Stream, gpu::During};

/// A kernel argument: where to report a bad index, and under which op's name.
#[derive(Clone, Copy)]
pub struct FaultSite(pub(crate) [u64; 2]);

pub(crate) fn allocate_record() -> Result<u64> {
    // SAFETY: the memset stays within the new allocation.
    unsafe {
        let address = result::malloc_sync(RECORD_BYTES).during("cuMemAlloc")?;
        result::memset_d8_sync(address, 0, RECORD_BYTES).during("cuMemsetD8")?;
        // The memset may still be queued, and our streams do not wait for the default one.
        result::ctx::synchronize().during("cuCtxSynchronize")?;
        Ok(address)
    }
}

impl Stream {
    /// The argument through which a kernel of `op` reports a bad index, or sees that one was reported.
    pub fn fault_site(&self, op: &'static str) -> FaultSite {
        self.explained_fault_site(op, BAD_INDEX)
    }

    /// As [`Stream::fault_site`], for an op whose bad values are not indices.
    pub fn explained_fault_site(&self, op: &'static str, explain: Explain) -> FaultSite {
        FaultSite([self.gpu().fault_record, fault::site(op, explain) as u64])
    }

    /// Waits for the stream, then turns a reported index into an error and clears the record.
    pub(crate) fn take_fault(&self) -> Result<()> {
        let (address, mut record) = (self.gpu().fault_record, [0; RECORD_BYTES]);
        // SAFETY: the record is this long.
        unsafe { self.download(address, &mut record) }?;
        let Err(error) = fault::check(&record) else { return Ok(()) };
        // SAFETY: as above.
        unsafe { self.fill(address, 0, RECORD_BYTES).and_then(|()| self.download(address, &mut record)) }?;
        Err(error)
    }
}
