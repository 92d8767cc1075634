//! The record in which kernels report a bad index, so that the host need not wait to check indices.

use backfuse_core::{Error, Result};
use cudarc::driver::result;
use parking_lot::RwLock;

use crate::{Stream, gpu::During};

/// `Fault` in `prelude.cuh`: the site (0 for none), the row, the index and its limit.
const RECORD_BYTES: usize = 32;

/// Makes an error of the op's name and the row, value and limit that its kernel reported.
type Explain = fn(&'static str, usize, i64, usize) -> Error;

/// The ops that may report, by site number less one.
static SITES: RwLock<Vec<(&'static str, Explain)>> = RwLock::new(Vec::new());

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
        self.explained_fault_site(op, |op, row, value, limit| Error::Index { op, row, value, limit })
    }

    /// As [`Stream::fault_site`], for an op whose bad values are not indices. An op has one explanation.
    pub fn explained_fault_site(&self, op: &'static str, explain: Explain) -> FaultSite {
        let known = SITES.read().iter().position(|&(name, _)| name == op);
        let index = known.unwrap_or_else(|| {
            let mut sites = SITES.write();
            sites.push((op, explain));
            sites.len() - 1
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
        let (op, explain) = SITES.read()[site - 1];
        Err(explain(op, row, value, limit))
    }
}
