use std::sync::Arc;

use backfuse_cuda::{Communicator, Gpu, NcclId, Stream};
use backfuse_elementwise::{cast, contiguous};
use backfuse_tensor::{Backend, Context, DType, Device, Error, Result, Tensor};

use crate::{Collectives, check_vector, id_of_first_rank};

/// A group of NVIDIA cards, one for each rank. Collectives are queued on the context's stream, and dropping
/// the group abandons those that have yet to run, so synchronise first.
pub struct Nccl {
    communicator: Communicator,
    device: Device,
    rank: usize,
    size: usize,
}

impl Nccl {
    /// Waits until all `size` ranks have joined under `id`.
    pub fn join(device: Device, id: NcclId, rank: usize, size: usize) -> Result<Nccl> {
        let Device::Cuda(ordinal) = device else {
            return Err(Error::argument("nccl", "device", device, "an NVIDIA card"));
        };
        Ok(Nccl { communicator: Communicator::join(Gpu::get(ordinal)?, id, rank, size)?, device, rank, size })
    }

    /// Joins the ranks of another group, such as MPI's, which carries the id.
    pub fn alongside(device: Device, group: &dyn Collectives) -> Result<Nccl> {
        let id = id_of_first_rank("NCCL", group, || NcclId::new().map(|id| id.0))?;
        Nccl::join(device, NcclId(id), group.rank(), group.size())
    }

    fn stream<'a>(&self, ctx: &'a Context) -> Result<&'a Arc<Stream>> {
        match ctx.backend() {
            Backend::Cuda(stream) if ctx.device() == self.device => Ok(stream),
            _ => Err(Error::argument("nccl", "tensor", format_args!("on {}", ctx.device()), self.device)),
        }
    }
}

impl Collectives for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let (stream, own) = (self.stream(ctx)?, contiguous(ctx, own)?);
        let all = ctx.empty(&[&[self.size], own.shape()].concat(), own.dtype())?;
        // SAFETY: both tensors are contiguous, and `all` has room for each rank.
        unsafe {
            self.communicator.all_gather(stream, own.address(stream)?, all.address_mut(stream)?, own.bytes())
        }?;
        Ok(all)
    }

    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let sums = cast(ctx, own, DType::F32)?;
        self.all_reduce_in_place(ctx, &sums.view(&[sums.numel()])?).map(|()| sums)
    }

    fn all_reduce_in_place(&self, ctx: &Context, values: &Tensor) -> Result<()> {
        let stream = self.stream(ctx)?;
        check_vector(ctx, values)?;
        // SAFETY: they are contiguous f32.
        unsafe { self.communicator.all_reduce(stream, values.address_mut(stream)?, values.numel()) }
    }
}
