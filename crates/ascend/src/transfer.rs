//! Copies between the host and an NPU. CANN's plain copy acts at once, ahead of all queued work.

use std::{ffi::c_void, ptr::null_mut};

use backfuse_core::Result;

use crate::{Stream, checked::call, npu::Context, raw::types::*};

/// An upload is staged in pieces of this size.
const PIECE: usize = 32 << 20;

/// Page-locked host memory, the only kind from which a copy can be queued.
pub(crate) struct Pinned {
    pub context: Context,
    pub address: *mut c_void,
}

// SAFETY: it is plain memory.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn copy_of(context: Context, bytes: &[u8]) -> Result<Pinned> {
        let (_in_use, mut address) = (context.bind()?, null_mut());
        // SAFETY: it writes one pointer, to as many fresh bytes as are then copied.
        unsafe {
            call!(aclrtMallocHost(&mut address, bytes.len()))?;
            address.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Ok(Pinned { context, address })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and its stream kept it until the copy had run.
        self.context.release(|| unsafe { call!(aclrtFreeHost(self.address)) });
    }
}

impl Stream {
    /// Queues a copy from the host. `bytes` have been read by the time this returns.
    ///
    /// # Safety
    /// `address` must have room for `bytes`.
    pub unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        bytes.chunks(PIECE).zip((address..).step_by(PIECE)).try_for_each(|(piece, to)| {
            let (to, len) = (to as *mut c_void, piece.len());
            // SAFETY: the caller's promise, and the staged piece is as long.
            self.queue_with(Pinned::copy_of(self.npu().context, piece)?, len, |from| unsafe {
                call!(aclrtMemcpyAsync(to, len, from.address, len, ACL_MEMCPY_HOST_TO_DEVICE, self.raw()))
            })
        })
    }

    /// Copies to the host once the queued work is done.
    ///
    /// # Safety
    /// `address` must be readable for the length of `bytes`.
    pub unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (_in_use, to, len) = (crate::runtime::enter()?, bytes.as_mut_ptr().cast(), bytes.len());
        self.wait()?;
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(aclrtMemcpy(to, len, address as *const c_void, len, ACL_MEMCPY_DEVICE_TO_HOST)) }
    }
}
