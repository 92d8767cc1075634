//! NCCL's collectives. The declarations follow `nccl.h`, version 2.

use std::ffi::{CStr, c_char, c_int, c_void};

use backfuse_core::{Error, Result};
use cudarc::driver::sys::CUstream;
use libloading::Library;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::{Gpu, Stream, libraries};

const UINT8: c_int = 1;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Comm = *mut c_void;

/// Names a group. One rank makes it and hands its bytes to the others.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NcclId(pub [u8; 128]);

struct Api {
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut NcclId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, NcclId, c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Comm, CUstream) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Comm, CUstream) -> c_int,
    _library: Library,
}

impl Api {
    fn get() -> Result<&'static Api> {
        static API: OnceCell<Api> = OnceCell::new();
        let bind = |library: Library| {
            // SAFETY: each field has its symbol's type, and the library is kept beside them.
            unsafe {
                Ok(Api {
                    error_string: *library.get("ncclGetErrorString")?,
                    unique_id: *library.get("ncclGetUniqueId")?,
                    init_rank: *library.get("ncclCommInitRank")?,
                    abort: *library.get("ncclCommAbort")?,
                    all_gather: *library.get("ncclAllGather")?,
                    all_reduce: *library.get("ncclAllReduce")?,
                    _library: library,
                })
            }
        };
        let failure = |error: libloading::Error| Error::unavailable("NCCL", error);
        API.get_or_try_init(|| bind(libraries::load_nccl()?).map_err(failure))
    }

    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        // SAFETY: NCCL gives a static string for any status.
        let message =
            || unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy().into_owned();
        if status == 0 { Ok(()) } else { Err(Error::Vendor { call, message: message() }) }
    }
}

impl NcclId {
    /// A new name.
    pub fn new() -> Result<NcclId> {
        let (api, mut id) = (Api::get()?, NcclId([0; 128]));
        // SAFETY: it writes one id.
        api.check("ncclGetUniqueId", unsafe { (api.unique_id)(&mut id) }).map(|()| id)
    }
}

/// One rank's end of a group.
pub struct Communicator {
    api: &'static Api,
    gpu: &'static Gpu,
    /// NCCL allows one thread at a time.
    raw: Mutex<Comm>,
}

// SAFETY: the handle is used only under its lock.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Waits until all `size` ranks have joined.
    pub fn join(gpu: &'static Gpu, id: NcclId, rank: usize, size: usize) -> Result<Communicator> {
        if rank >= size || c_int::try_from(size).is_err() {
            return Err(Error::argument("nccl", "rank", rank, format_args!("one in 0..{size}")));
        }
        let (api, mut raw) = (Api::get()?, std::ptr::null_mut());
        gpu.bind()?;
        // SAFETY: it writes one handle.
        api.check("ncclCommInitRank", unsafe {
            (api.init_rank)(&mut raw, size as c_int, id, rank as c_int)
        })?;
        Ok(Communicator { api, gpu, raw: Mutex::new(raw) })
    }

    /// Queues a copy of each rank's `bytes` at `own` into `all`, in rank order.
    ///
    /// # Safety
    /// `own` must hold `bytes`, and `all` as many for each rank, on this communicator's card.
    pub unsafe fn all_gather(&self, stream: &Stream, own: u64, all: u64, bytes: usize) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the caller's promise.
        let status = unsafe { (self.api.all_gather)(own, all, bytes, UINT8, *self.raw.lock(), stream.raw()) };
        self.api.check("ncclAllGather", status)
    }

    /// Queues the replacement of `count` f32 by their sums over the ranks.
    ///
    /// # Safety
    /// `values` must hold that many, on this communicator's card.
    pub unsafe fn all_reduce(&self, stream: &Stream, values: u64, count: usize) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the caller's promise.
        let status = unsafe {
            (self.api.all_reduce)(values, values, count, FLOAT32, SUM, *self.raw.lock(), stream.raw())
        };
        self.api.check("ncclAllReduce", status)
    }
}

impl Drop for Communicator {
    /// Aborts, because destroying could wait for ever on a rank that has failed.
    fn drop(&mut self) {
        if self.gpu.bind().is_ok() {
            // SAFETY: the handle is ours.
            let _ = unsafe { (self.api.abort)(*self.raw.get_mut()) };
        }
    }
}
