//! Doing the same work again with one launch.

use std::sync::Arc;

use backfuse_core::{Error, Result};
use backfuse_cuda::{Graph, Stream};

use crate::{
    Backend, Context, Device, Used, UsedTensor,
    arena::{Arena, Phase},
    watch,
};

/// Runs the same ops on the same tensors again and again. On an NVIDIA card it records them as a CUDA graph, after
/// which the host's part of a run is one launch. Other devices just run them.
///
/// So each body must queue what the first did. It takes all that changes from tensors made outside it, and leaves
/// its results in such tensors, main gradients among them. It cannot move data to or from the host. The memory of
/// its temporaries, and every tensor that it uses, is held until the `Replay` is dropped. Its ops must run on the
/// calling thread, in the [`Context::current`] of that run.
#[derive(Default)]
pub struct Replay(Stage);

#[derive(Default)]
enum Stage {
    #[default]
    New,
    /// Kernels are compiled and memory is at hand, neither of which can be done while recording.
    Rehearsed(Arena),
    Recorded(Recording),
}

struct Recording {
    graph: Graph,
    arena: Arena,
    used: Vec<Used>,
}

impl Replay {
    /// Queues `body`'s work on `device`'s current stream. On a card, only the first two runs call it.
    pub fn run<E: From<Error>>(
        &mut self,
        device: Device,
        body: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let ctx = Context::current(device)?;
        let Backend::Cuda(stream) = ctx.backend() else { return body() };
        if stream.is_for_recording() {
            return Err(Error::argument("replay", "body", "running another `Replay`", "plain ops").into());
        }
        let mut recording = match std::mem::take(&mut self.0) {
            Stage::New => {
                let arena = Arena::default();
                ctx.clone().with_allocator(arena.allocator(stream, Phase::Rehearsal)?).scope(body)?;
                self.0 = Stage::Rehearsed(arena);
                return Ok(());
            }
            Stage::Rehearsed(arena) => Recording::new(stream, arena, body)?,
            Stage::Recorded(recording) => recording,
        };
        recording.launch(stream)?;
        self.0 = Stage::Recorded(recording);
        Ok(())
    }
}

impl Recording {
    fn new<E: From<Error>>(
        stream: &Arc<Stream>,
        arena: Arena,
        body: impl FnOnce() -> Result<(), E>,
    ) -> Result<Recording, E> {
        let allocator = arena.allocator(stream, Phase::Recording)?;
        let (graph, used) = watch(|| {
            Graph::record(stream.gpu(), |recorder| {
                Context::new(Backend::Cuda(recorder.clone())).with_allocator(allocator).scope(body)
            })
        });
        Ok(Recording { graph: graph?, arena, used })
    }

    fn launch(&mut self, stream: &Arc<Stream>) -> Result<()> {
        self.arena.order_for(stream)?;
        for Used { tensor: UsedTensor(tensor), is_written } in &self.used {
            match tensor.device() {
                Device::Cuda(_) if *is_written => drop(tensor.address_mut(stream)?),
                Device::Cuda(_) => drop(tensor.address(stream)?),
                other => {
                    return Err(Error::argument(
                        "replay",
                        "tensor",
                        format_args!("on {other}"),
                        "all on the card",
                    ));
                }
            }
        }
        // SAFETY: the work uses only the arena and these tensors, which are held, and have just been ordered.
        unsafe { self.graph.launch(stream) }.map(|()| self.arena.enter(Phase::Launched))
    }
}
