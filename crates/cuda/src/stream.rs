//! Queues of device work, and copies between host and device.

use std::sync::Arc;

use backfuse_core::{Error, Result, ordered};
use cudarc::driver::{result, sys};

use crate::{Gpu, gpu::During};

/// A CUDA stream, ours or the caller's.
pub struct Stream {
    gpu: &'static Gpu,
    raw: sys::CUstream,
    /// Never reused, unlike `raw`, so the pool cannot mistake a new stream for a dead one.
    pub(crate) id: u64,
    owned: bool,
    is_for_recording: bool,
}

// SAFETY: any thread may queue work on a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream that does not wait for CUDA's legacy default stream.
    pub fn new(gpu: &'static Gpu) -> Result<Arc<Stream>> {
        Stream::create(gpu).map(Arc::new)
    }

    pub(crate) fn for_recording(gpu: &'static Gpu) -> Result<Arc<Stream>> {
        let mut stream = Stream::create(gpu)?;
        stream.is_for_recording = true;
        Ok(Arc::new(stream))
    }

    fn create(gpu: &'static Gpu) -> Result<Stream> {
        gpu.bind()?;
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking).during("cuStreamCreate")?;
        Ok(Stream::wrap(gpu, raw, true))
    }

    /// Queues work on someone else's stream.
    ///
    /// # Safety
    /// `raw` must be a `CUstream` of this card's primary context that outlives the result and its buffers.
    pub unsafe fn borrowed(gpu: &'static Gpu, raw: usize) -> Arc<Stream> {
        Arc::new(Stream::wrap(gpu, raw as sys::CUstream, false))
    }

    fn wrap(gpu: &'static Gpu, raw: sys::CUstream, owned: bool) -> Stream {
        Stream { gpu, raw, id: ordered::new_id(), owned, is_for_recording: false }
    }

    /// Whether this is a stream of [`Graph::record`](crate::Graph::record), on which nothing runs.
    #[inline]
    pub fn is_for_recording(&self) -> bool {
        self.is_for_recording
    }

    /// The card that this stream runs on.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The `CUstream`.
    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    /// Waits for the queued work, and reports a bad index that a kernel met.
    pub fn synchronize(&self) -> Result<()> {
        self.take_fault()
    }

    /// Whether work on this stream is being recorded as a CUDA graph.
    pub fn is_capturing(&self) -> Result<bool> {
        self.gpu.bind()?;
        // SAFETY: the stream is alive.
        let status = unsafe { result::stream::is_capturing(self.raw) }.during("cuStreamIsCapturing")?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Queues a copy from the host. The driver has read `bytes` by the time this returns.
    ///
    /// # Safety
    /// `address` must have room for `bytes`.
    pub unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // A graph would record the host's address, and read whatever lies there when it is replayed.
        if self.is_capturing()? {
            let expected = "it before the capture, as for tables and packed sequences";
            return Err(Error::argument(
                "upload",
                "tensor",
                "made from host data during a CUDA graph capture",
                expected,
            ));
        }
        let must_wait = is_page_locked(bytes)?;
        // SAFETY: the caller's promise. The driver stages pageable memory before it returns, and we wait for any other.
        unsafe {
            result::memcpy_htod_async(address, bytes, self.raw).during("cuMemcpyHtoDAsync")?;
            if must_wait {
                result::stream::synchronize(self.raw).during("cuStreamSynchronize")
            } else {
                Ok(())
            }
        }
    }

    /// Copies to the host once the queued work is done.
    ///
    /// # Safety
    /// `address` must be readable for the length of `bytes`.
    pub unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the caller's promise, and `bytes` stays borrowed until the copy is done.
        unsafe {
            result::memcpy_dtoh_async(bytes, address, self.raw).during("cuMemcpyDtoHAsync")?;
            result::stream::synchronize(self.raw).during("cuStreamSynchronize")
        }
    }
}

/// Whether the driver knows this memory, and so would read it only when the copy runs.
fn is_page_locked(bytes: &[u8]) -> Result<bool> {
    if bytes.is_empty() {
        return Ok(false);
    }
    let (mut asked, mut kind) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let mut answer = (&raw mut kind).cast();
    // SAFETY: it writes one u32, which is 0 for memory that it does not know.
    unsafe { sys::cuPointerGetAttributes(1, &mut asked, &mut answer, bytes.as_ptr() as u64) }
        .result()
        .during("cuPointerGetAttributes")?;
    Ok(kind != 0)
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned && self.gpu.bind().is_ok() {
            // SAFETY: the stream is ours, and the driver finishes its queued work first.
            let _ = unsafe { result::stream::destroy(self.raw) };
        }
    }
}
