//! Points in a stream's work.

use std::ptr::null_mut;

use backfuse_core::Result;

use crate::{Stream, checked::call, npu::Context, raw::types::*};

/// It is recorded once, and must not be dropped before its record and the waits for it have run. Its methods
/// need its context to be current.
pub struct Event {
    context: Context,
    pub raw: aclrtEvent,
}

// SAFETY: any thread may use an event.
unsafe impl Send for Event {}

impl Event {
    pub fn new(context: Context, purpose: u32) -> Result<Event> {
        let (_in_use, mut raw) = (context.bind()?, null_mut());
        // SAFETY: it writes one handle.
        unsafe { call!(aclrtCreateEventWithFlag(&mut raw, purpose)) }.map(|()| Event { context, raw })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(aclrtRecordEvent(self.raw, stream.raw())) }
    }

    pub fn is_reached(&self) -> Result<bool> {
        let mut status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the handle is alive, and it writes one status.
        unsafe { call!(aclrtQueryEventStatus(self.raw, &mut status)) }?;
        Ok(status == ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        unsafe { call!(aclrtSynchronizeEvent(self.raw)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and no queued work refers to it.
        self.context.release(|| unsafe { call!(aclrtDestroyEvent(self.raw)) });
    }
}
