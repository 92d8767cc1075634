//! CUDA graphs: queued work that is recorded once, and then launched as a whole.

use std::sync::Arc;

use backfuse_core::{Error, Result};
use cudarc::driver::sys;

use crate::{Gpu, Stream, gpu::During};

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
        let outcome = body(&stream);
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

impl Drop for Graph {
    fn drop(&mut self) {
        if self.gpu.bind().is_ok() {
            // SAFETY: the graph is ours, and the driver lets a launch under way finish.
            let _ = unsafe { sys::cuGraphExecDestroy(self.raw) };
        }
    }
}
