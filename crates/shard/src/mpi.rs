use std::{mem::ManuallyDrop, sync::Arc};

use backfuse_tensor::{Context, Error, Result, Tensor};
use mpi::{
    Threading,
    collective::SystemOperation,
    environment::Universe,
    topology::SimpleCommunicator,
    traits::{Communicator, CommunicatorCollectives},
};
use parking_lot::Mutex;

use crate::Collectives;

/// All the processes that `mpirun` started. Tensors on an accelerator go through the host.
///
/// Call [`Mpi::finish`] when the work has succeeded. Dropping the group does not, because finishing waits for
/// the other ranks: a rank that fails must exit without it, whereupon `mpirun` ends them all.
pub struct Mpi {
    /// `None` once finished. The lock gives MPI one thread at a time.
    universe: Mutex<Option<ManuallyDrop<Universe>>>,
    rank: usize,
    size: usize,
}

impl Mpi {
    /// Starts MPI, which a process can do once.
    pub fn start() -> Result<Arc<Mpi>> {
        let started = mpi::initialize_with_threading(Threading::Serialized);
        let (universe, threading) =
            started.ok_or_else(|| Error::unavailable("MPI", "it was started before"))?;
        if threading < Threading::Serialized {
            return Err(Error::unavailable("MPI", "this build cannot be called from several threads"));
        }
        let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
        Ok(Arc::new(Mpi { universe: Mutex::new(Some(ManuallyDrop::new(universe))), rank, size }))
    }

    /// Waits for every rank to finish too, and ends MPI.
    pub fn finish(&self) {
        drop(self.universe.lock().take().map(ManuallyDrop::into_inner));
    }

    /// `count` is that of the largest buffer, which MPI takes as a 32-bit integer.
    fn with_world(&self, count: usize, call: impl FnOnce(SimpleCommunicator)) -> Result<()> {
        if i32::try_from(count).is_err() {
            return Err(Error::argument("mpi", "message", format_args!("{count} long"), "fewer than 2^31"));
        }
        let universe = self.universe.lock();
        call(universe.as_ref().ok_or_else(|| Error::unavailable("MPI", "it has been finished"))?.world());
        Ok(())
    }
}

impl Collectives for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let (bytes, mut all) = (ctx.scope(|| own.to_bytes())?, vec![0u8; self.size * own.bytes()]);
        self.with_world(all.len(), |world| world.all_gather_into(&bytes[..], &mut all[..]))?;
        ctx.scope(|| {
            Tensor::from_bytes(&all, &[&[self.size], own.shape()].concat(), own.dtype(), ctx.device())
        })
    }

    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let (values, mut sums) = (ctx.scope(|| own.to_f32_vec())?, vec![0.0f32; own.numel()]);
        self.with_world(sums.len(), |world| {
            world.all_reduce_into(&values[..], &mut sums[..], SystemOperation::sum())
        })?;
        ctx.scope(|| Tensor::from_slice(&sums, own.shape(), ctx.device()))
    }
}
