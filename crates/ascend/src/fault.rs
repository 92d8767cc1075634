//! The NPU's record of a bad index.

use std::ffi::c_void;

use backfuse_core::{
    Result,
    fault::{self, RECORD_BYTES},
    ordered::Stream as _,
};

use crate::{Stream, buffer::Block, checked::call, npu::Context};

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
}

pub(crate) fn allocate_table(context: Context, ordinal: usize) -> Result<Block> {
    let (block, len) = (Block::new(context, ordinal, FaultTable::BYTES)?, FaultTable::BYTES);
    // SAFETY: the memset stays within the new block.
    unsafe { call!(aclrtMemset(block.address as *mut c_void, len, 0, len)) }.map(|()| block)
}

impl Stream {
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
