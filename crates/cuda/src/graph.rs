//! CUDA graphs: queued work that is recorded once, and then launched as a whole.

use std::{cell::Cell, sync::Arc};

use backfuse_core::{Error, Result};
use cudarc::driver::sys;

use crate::{Gpu, Stream, gpu::During};

thread_local! {
    /// The stream that this thread is recording.
    static RECORDING: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Recorded work, ready to launch.
pub struct Graph {
    gpu: &'static Gpu,
    raw: sys::CUgraphExec,
}

// SAFETY: any thread may use a graph, and launching takes it mutably.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `body` queues on the stream that it is given, and runs none of it. Buffers are not ordered
    /// against that stream.
    pub fn record<E: From<Error>>(
        gpu: &'static Gpu,
        body: impl FnOnce(&Arc<Stream>) -> Result<(), E>,
    ) -> Result<Graph, E> {
        let (stream, mut recorded, mut raw) =
            (Stream::for_recording(gpu)?, std::ptr::null_mut(), std::ptr::null_mut());
        // The stricter modes would fail other threads' allocations.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is new.
        unsafe { sys::cuStreamBeginCapture_v2(stream.raw(), mode) }
            .result()
            .during("cuStreamBeginCapture")?;
        let outcome = stream.take_turn(body);
        gpu.bind()?;
        // SAFETY: the stream is being captured, and the recording is destroyed once, after its last use.
        let made = unsafe {
            sys::cuStreamEndCapture(stream.raw(), &mut recorded)
                .result()
                .during("cuStreamEndCapture")
                .and_then(|()| {
                    let made = sys::cuGraphInstantiateWithFlags(&mut raw, recorded, 0);
                    let _ = sys::cuGraphDestroy(recorded);
                    made.result().during("cuGraphInstantiate").map(|()| Graph { gpu, raw })
                })
        };
        outcome.and(made.map_err(E::from))
    }

    /// Queues the recorded work.
    ///
    /// # Safety
    /// All memory that it uses must still be there, and ordered for `stream`.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the caller's promise.
        unsafe { sys::cuGraphLaunch(self.raw, stream.raw()) }.result().during("cuGraphLaunch")
    }
}

impl Stream {
    /// Requires that a recording thread uses only the stream that it records, and that nothing else uses that one.
    /// Otherwise a graph would miss work, or use memory that nobody holds for it.
    #[inline]
    pub fn require_turn(&self) -> Result<()> {
        if RECORDING.get() == self.is_for_recording().then_some(self.id) {
            return Ok(());
        }
        let got = match self.is_for_recording() {
            true => "from another thread's recording or an earlier one",
            false => "from outside the recording",
        };
        Err(Error::argument("replay", "context", got, "the current one"))
    }

    fn take_turn<T>(self: &Arc<Stream>, body: impl FnOnce(&Arc<Stream>) -> T) -> T {
        struct Leave(Option<u64>);
        impl Drop for Leave {
            fn drop(&mut self) {
                RECORDING.set(self.0);
            }
        }
        let _leave = Leave(RECORDING.replace(Some(self.id)));
        body(self)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.gpu.bind().is_ok() {
            // SAFETY: the graph is ours, and the driver lets a launch under way finish.
            let _ = unsafe { sys::cuGraphExecDestroy(self.raw) };
        }
    }
}
