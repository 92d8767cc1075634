//! The record in which kernels report a bad index, so that the host need not wait to check indices.

use backfuse_core::{Error, Result};
use cudarc::driver::result;
use parking_lot::RwLock;

use crate::{Stream, gpu::During};

/// `Fault` in `prelude.cuh`: the site (0 for none), the row, the index and its limit.
const RECORD_BYTES: usize = 32;

/// The names of the ops that have reported, by site number less one.
static OPS: RwLock<Vec<&'static str>> = RwLock::new(Vec::new());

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
        let known = OPS.read().iter().position(|&name| name == op);
        let index = known.unwrap_or_else(|| {
            let mut ops = OPS.write();
            ops.push(op);
            ops.len() - 1
        });
        FaultSite([self.gpu().fault_record, index as u64 + 1])
    }

    /// Waits for the stream, then turns a reported index into an error and clears the record.
    pub(crate) fn take_fault(&self) -> Result<()> {
        let (address, mut record) = (self.gpu().fault_record, [0; RECORD_BYTES]);
        // SAFETY: the record is this long.
        unsafe { self.download(address, &mut record) }?;
        let field = |index: usize| i64::from_le_bytes(record.as_chunks().0[index]);
        let (site, row, value, limit) = (field(0) as usize, field(1) as usize, field(2), field(3) as usize);
        if site == 0 {
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { self.fill(address, 0, RECORD_BYTES).and_then(|()| self.download(address, &mut record)) }?;
        Err(Error::Index { op: OPS.read()[site - 1], row, value, limit })
    }
}
