//! Streams. Their work runs on whichever thread synchronises, and no earlier.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::block::{Block, Claim};
use super::device::{check_no_fault, current_device, raise_fault};
use super::memory::check_on_device;
use crate::call::{call, contain_panic, output, release};
use crate::control::{check_no_violations, count_wait};
use crate::error::{Error, OTHER_CONTEXT, Result, Status, rule};
use crate::handle::{Handle, Table};

pub static STREAMS: Table<Arc<Stream>> = Table::new("stream");

pub struct Stream {
    pub device: usize,
    queue: Mutex<Queue>,
    progress: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    submitted: u64,
    finished: u64,
    is_running: bool,
}

struct Job {
    name: &'static str,
    work: Box<dyn FnOnce() -> Result + Send>,
    _claims: Box<[Claim]>,
}

/// A point in a stream's work.
#[derive(Clone)]
pub struct Mark {
    pub stream: Arc<Stream>,
    jobs: u64,
}

impl Stream {
    /// The stream behind `handle`, which must belong to the current context.
    pub fn current(handle: Handle) -> Result<Arc<Self>> {
        let (device, stream) = (current_device()?, STREAMS.get(handle)?);
        if stream.device != device {
            let message = format!("the stream is of device {}, not of the current {device}", stream.device);
            return Err(Error::misuse(OTHER_CONTEXT, message));
        }
        Ok(stream)
    }

    /// Queues `work`, which uses `blocks`, and returns the point after it. If it fails, the device has faulted.
    pub fn submit<'a>(
        self: &Arc<Self>,
        name: &'static str,
        blocks: impl IntoIterator<Item = &'a Arc<Block>>,
        work: impl FnOnce() -> Result + Send + 'static,
    ) -> Result<Mark> {
        let claim = |block: &Arc<Block>| check_on_device(block, self.device).and_then(|()| block.claim());
        let _claims = blocks.into_iter().map(claim).collect::<Result<_>>()?;
        let mut queue = self.queue.lock();
        queue.jobs.push_back(Job { name, work: Box::new(work), _claims });
        queue.submitted += 1;
        Ok(Mark { stream: self.clone(), jobs: queue.submitted })
    }

    /// The point after everything submitted so far.
    pub fn end(self: &Arc<Self>) -> Mark {
        Mark { stream: self.clone(), jobs: self.queue.lock().submitted }
    }

    fn run(&self, job: Job) {
        if check_no_fault(self.device).is_ok()
            && let Err(error) = contain_panic(job.work)
        {
            raise_fault(self.device, format!("{}: {}", job.name, error.message));
        }
    }
}

impl Mark {
    pub fn is_reached(&self) -> bool {
        self.stream.queue.lock().finished >= self.jobs
    }

    /// Runs the stream up to here. No lock is held during a job, which may wait for another stream or rank.
    pub fn reach(&self) {
        let stream = &*self.stream;
        let mut queue = stream.queue.lock();
        while queue.finished < self.jobs {
            if queue.is_running {
                stream.progress.wait(&mut queue);
            } else if let Some(job) = queue.jobs.pop_front() {
                queue.is_running = true;
                MutexGuard::unlocked(&mut queue, || stream.run(job));
                queue.is_running = false;
                queue.finished += 1;
                stream.progress.notify_all();
            }
        }
    }
}

/// Makes the host wait for `marks`, and reports whatever has gone wrong so far.
pub fn synchronise(device: usize, marks: impl IntoIterator<Item = Mark>) -> Result {
    count_wait();
    marks.into_iter().for_each(|mark| mark.reach());
    check_no_violations().and_then(|()| check_no_fault(device))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCreateStream(handle: Option<&mut Handle>) -> Status {
    call("aclrtCreateStream", || {
        let stream = Stream { device: current_device()?, queue: Mutex::default(), progress: Condvar::new() };
        output(handle).map(|handle| *handle = STREAMS.insert(Arc::new(stream)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtDestroyStream(handle: Handle) -> Status {
    release("aclrtDestroyStream", || {
        rule!(Stream::current(handle)?.end().is_reached(), "the stream is destroyed while work is queued");
        STREAMS.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeStream(handle: Handle) -> Status {
    call("aclrtSynchronizeStream", || {
        let stream = Stream::current(handle)?;
        synchronise(stream.device, [stream.end()])
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSynchronizeDevice() -> Status {
    call("aclrtSynchronizeDevice", || {
        let (device, streams) = (current_device()?, STREAMS.all());
        // Newest first: a side stream that forgot to wait for the main one then runs too early.
        synchronise(device, streams.iter().rev().filter(|stream| stream.device == device).map(Stream::end))
    })
}
