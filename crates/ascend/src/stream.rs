//! Queues of device work.

use std::{collections::VecDeque, ptr::null_mut, sync::Arc};

use backfuse_core::{Result, ordered};
use parking_lot::{Mutex, ReentrantMutex};

use crate::{
    Npu,
    checked::{call, take_deferred, wait_before_release},
    event::Event,
    raw::types::*,
};

/// The host waits rather than let queued work hold more pinned memory than this, or more of CANN's events.
const MOST_KEPT_BYTES: usize = 256 << 20;
const MOST_KEPT: usize = 256;

/// A CANN stream, ours or the caller's.
pub struct Stream {
    npu: &'static Npu,
    raw: aclrtStream,
    pub(crate) id: u64,
    owned: bool,
    /// Held from an operator's first phase to its second, between which the workspace is allocated.
    pub(crate) launching: ReentrantMutex<()>,
    /// Oldest first.
    kept: Mutex<VecDeque<Kept>>,
}

/// Something of the host's that queued work needs.
struct Kept {
    until: Event,
    bytes: usize,
    _thing: Box<dyn Send>,
}

// SAFETY: any thread may queue work on a stream, once it has bound the stream's context.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream.
    pub fn new(npu: &'static Npu) -> Result<Arc<Stream>> {
        let (_in_use, mut raw) = (npu.context.bind()?, null_mut());
        // SAFETY: it writes one handle.
        unsafe { call!(aclrtCreateStream(&mut raw)) }.map(|()| Stream::wrap(npu, raw, true))
    }

    /// Queues work on someone else's stream.
    ///
    /// # Safety
    /// `raw` must be an `aclrtStream` of this NPU's default context that outlives the result and its buffers.
    pub unsafe fn borrowed(npu: &'static Npu, raw: usize) -> Arc<Stream> {
        Stream::wrap(npu, raw as aclrtStream, false)
    }

    fn wrap(npu: &'static Npu, raw: aclrtStream, owned: bool) -> Arc<Stream> {
        let (launching, kept) = Default::default();
        Arc::new(Stream { npu, raw, id: ordered::new_id(), owned, launching, kept })
    }

    /// The NPU that this stream runs on.
    pub fn npu(&self) -> &'static Npu {
        self.npu
    }

    /// The `aclrtStream`.
    pub fn raw(&self) -> aclrtStream {
        self.raw
    }

    /// Waits for the queued work. Reports a bad index that an op met, and a failure to release something.
    pub fn synchronize(&self) -> Result<()> {
        self.take_fault()?;
        self.release_finished()?;
        take_deferred()
    }

    /// Drops what finished work has kept.
    pub(crate) fn release_finished(&self) -> Result<()> {
        let _in_use = self.npu.context.bind()?;
        release_reached(&mut self.kept.lock())
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let _in_use = self.npu.context.bind()?;
        // SAFETY: the stream is alive.
        unsafe { call!(aclrtSynchronizeStream(self.raw)) }
    }

    /// Runs `queue`, whose work needs `thing`, and keeps that until the work is done.
    pub(crate) fn queue_with<T: Send + 'static>(
        &self,
        thing: T,
        bytes: usize,
        queue: impl FnOnce(&T) -> Result<()>,
    ) -> Result<()> {
        let (_in_use, mut kept) = (self.npu.context.bind()?, self.kept.lock());
        if kept.len() >= MOST_KEPT || kept.iter().map(|kept| kept.bytes).sum::<usize>() > MOST_KEPT_BYTES {
            kept[0].until.wait()?;
        }
        release_reached(&mut kept)?;
        let until = Event::new(self.npu.context, ACL_EVENT_CAPTURE_STREAM_PROGRESS)?;
        queue(&thing)?;
        until.record(self).inspect_err(|_| wait_before_release(|| self.wait()))?;
        kept.push_back(Kept { until, bytes, _thing: Box::new(thing) });
        Ok(())
    }
}

fn release_reached(kept: &mut VecDeque<Kept>) -> Result<()> {
    while kept.front().map_or(Ok(false), |oldest| oldest.until.is_reached())? {
        kept.pop_front();
    }
    Ok(())
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.npu.context.release(|| {
            if self.owned || !self.kept.lock().is_empty() {
                wait_before_release(|| self.wait());
            }
            self.kept.lock().clear();
            // SAFETY: the stream is ours, and idle.
            if self.owned { unsafe { call!(aclrtDestroyStream(self.raw)) } } else { Ok(()) }
        });
    }
}
