//! Events: points in one stream that the host or another stream can wait for.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::device::{DEVICE_COUNT, current_device};
use super::stream::{Mark, Stream, synchronise};
use crate::call::{call, output, release};
use crate::error::{Error, INVALID_PARAMETER, NO_EVENTS_LEFT, Result, Status, rule};
use crate::handle::{Handle, Table};

pub const SYNC: u32 = 1;
const STREAM_PROGRESS: u32 = 2;
pub const TIME_LINE: u32 = 8;
const MAX_SYNC_EVENTS: usize = 65_536;

pub static EVENTS: Table<Event> = Table::new("event");
static SYNC_EVENTS: [AtomicUsize; DEVICE_COUNT] = [const { AtomicUsize::new(0) }; DEVICE_COUNT];

pub struct Event {
    pub device: usize,
    /// Whether a stream may wait for it.
    is_sync: bool,
    record: Option<Mark>,
    waits: Vec<Mark>,
}

impl Event {
    fn recorded(&self) -> Result<Mark> {
        self.record.clone().ok_or_else(|| Error::misuse(INVALID_PARAMETER, "the event has not been recorded"))
    }
}

/// Visits an event, which must belong to the current device.
fn with_event<R>(handle: Handle, visit: impl FnOnce(&mut Event) -> Result<R>) -> Result<R> {
    let device = current_device()?;
    EVENTS.with(handle, |event| {
        rule!(event.device == device, "the event is of device {}, not of the current {device}", event.device);
        visit(event)
    })?
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateEventWithFlag(handle: Option<&mut Handle>, flags: u32) -> Status {
    call("aclrtCreateEventWithFlag", || {
        let (handle, device, is_sync) = (output(handle)?, current_device()?, flags & SYNC != 0);
        rule!(flags != 0 && flags & !(SYNC | STREAM_PROGRESS | TIME_LINE) == 0, "bad flags {flags:#x}");
        let one_more = |count| (count < MAX_SYNC_EVENTS).then_some(count + 1);
        if is_sync && SYNC_EVENTS[device].try_update(Relaxed, Relaxed, one_more).is_err() {
            return Err(Error::new(NO_EVENTS_LEFT, format!("device {device} has {MAX_SYNC_EVENTS} events")));
        }
        *handle = EVENTS.insert(Event { device, is_sync, record: None, waits: Vec::new() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyEvent(handle: Handle) -> Status {
    release("aclrtDestroyEvent", || {
        let idle =
            with_event(handle, |event| Ok(event.record.iter().chain(&event.waits).all(Mark::is_reached)))?;
        rule!(idle, "the event is destroyed while its record or a wait is queued");
        let event = EVENTS.remove(handle)?;
        SYNC_EVENTS[event.device].fetch_sub(event.is_sync.into(), Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtRecordEvent(handle: Handle, stream: Handle) -> Status {
    call("aclrtRecordEvent", || {
        let stream = Stream::current(stream)?;
        with_event(handle, |event| {
            // The vendor promises that a new record replaces the old only for aclrtCreateEventExWithFlag.
            rule!(
                event.waits.is_empty(),
                "a stream has waited for the event, so reuse needs aclrtResetEvent"
            );
            event.record = Some(stream.submit("aclrtRecordEvent", [], || Ok(()))?);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtStreamWaitEvent(stream: Handle, handle: Handle) -> Status {
    call("aclrtStreamWaitEvent", || {
        let stream = Stream::current(stream)?;
        with_event(handle, |event| {
            rule!(event.is_sync, "a stream can wait only for an event with ACL_EVENT_SYNC");
            let record = event.recorded()?;
            event.waits.push(stream.submit("aclrtStreamWaitEvent", [], move || {
                record.reach();
                Ok(())
            })?);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeEvent(handle: Handle) -> Status {
    call("aclrtSynchronizeEvent", || {
        let record = with_event(handle, |event| event.recorded())?;
        synchronise(record.stream.device, [record])
    })
}

/// Asking does not make the stream advance.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtQueryEventStatus(handle: Handle, status: Option<&mut i32>) -> Status {
    call("aclrtQueryEventStatus", || {
        *output(status)? = with_event(handle, |event| event.recorded())?.is_reached().into();
        Ok(())
    })
}
