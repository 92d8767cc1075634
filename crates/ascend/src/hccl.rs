//! HCCL's collectives.

use std::{ffi::c_void, ptr::null_mut};

use backfuse_core::{Error, Result};
use parking_lot::Mutex;

use crate::{
    Npu, Stream,
    checked::{call, wait_before_release},
    raw::types::*,
};

/// Names a group. One rank makes it and hands its bytes to the others.
#[derive(Clone, Debug)]
pub struct HcclId(pub [u8; size_of::<HcclRootInfo>()]);

impl HcclId {
    /// A new name, for a group that `npu` will join.
    pub fn new(npu: &Npu) -> Result<HcclId> {
        let (_in_use, mut info) = (npu.context.bind()?, HcclRootInfo([0; _]));
        // SAFETY: it writes one struct.
        unsafe { call!(HcclGetRootInfo(&mut info)) }.map(|()| HcclId(info.0))
    }
}

/// One rank's end of a group.
pub struct Communicator {
    npu: &'static Npu,
    /// HCCL allows one thread at a time.
    raw: Mutex<HcclComm>,
}

// SAFETY: the handle is used only under its lock.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Waits until all `size` ranks have joined.
    pub fn join(npu: &'static Npu, id: &HcclId, rank: usize, size: usize) -> Result<Communicator> {
        if rank >= size || u32::try_from(size).is_err() {
            return Err(Error::argument("hccl", "rank", rank, format_args!("one in 0..{size}")));
        }
        let (_in_use, mut raw) = (npu.context.bind()?, null_mut());
        // SAFETY: it reads one struct and writes one handle.
        unsafe { call!(HcclCommInitRootInfo(size as u32, &HcclRootInfo(id.0), rank as u32, &mut raw)) }?;
        Ok(Communicator { npu, raw: Mutex::new(raw) })
    }

    /// Queues a copy of each rank's `bytes` at `own` into `all`, in rank order.
    ///
    /// # Safety
    /// `own` must hold `bytes`, and `all` as many for each rank, apart and on this communicator's NPU.
    pub unsafe fn all_gather(&self, stream: &Stream, [own, all]: [u64; 2], bytes: usize) -> Result<()> {
        let (_in_use, [own, all]) = (self.npu.context.bind()?, [own, all].map(|at| at as *mut c_void));
        // SAFETY: the caller's promise.
        unsafe {
            call!(HcclAllGather(own, all, bytes as u64, HCCL_DATA_TYPE_INT8, *self.raw.lock(), stream.raw()))
        }
    }

    /// Queues the sums over the ranks of `count` f32.
    ///
    /// # Safety
    /// `own` and `sums` must hold that many, apart and on this communicator's NPU.
    pub unsafe fn all_reduce(&self, stream: &Stream, [own, sums]: [u64; 2], count: usize) -> Result<()> {
        let (_in_use, [own, sums]) = (self.npu.context.bind()?, [own, sums].map(|at| at as *mut c_void));
        let (comm, count) = (self.raw.lock(), count as u64);
        // SAFETY: the caller's promise.
        unsafe {
            call!(HcclAllReduce(own, sums, count, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, *comm, stream.raw()))
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and no queued collective is left to use it.
        self.npu.context.release(|| unsafe {
            wait_before_release(|| call!(aclrtSynchronizeDevice()));
            call!(HcclCommDestroy(*self.raw.get_mut()))
        });
    }
}
