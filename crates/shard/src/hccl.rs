use backfuse_ascend::{Communicator, HcclId, Npu, Stream};
use backfuse_elementwise::{cast, contiguous};
use backfuse_tensor::{Backend, Context, DType, Device, Error, Result, Tensor};

use crate::{Collectives, id_of_first_rank};

/// A group of Ascend NPUs, one for each rank. Collectives are queued on the context's stream, and dropping the
/// group waits for them.
pub struct Hccl {
    communicator: Communicator,
    device: Device,
    rank: usize,
    size: usize,
}

impl Hccl {
    /// A name for a group, which the rank on `device` hands to the others.
    pub fn new_id(device: Device) -> Result<HcclId> {
        HcclId::new(npu(device)?)
    }

    /// Waits until all `size` ranks have joined under `id`.
    pub fn join(device: Device, id: &HcclId, rank: usize, size: usize) -> Result<Hccl> {
        Ok(Hccl { communicator: Communicator::join(npu(device)?, id, rank, size)?, device, rank, size })
    }

    /// Joins the ranks of another group, such as MPI's, which carries the id.
    pub fn alongside(device: Device, group: &dyn Collectives) -> Result<Hccl> {
        let id = id_of_first_rank("HCCL", group, || Hccl::new_id(device).map(|id| id.0))?;
        Hccl::join(device, &HcclId(id), group.rank(), group.size())
    }

    /// Lets `queue` fill the fresh `out` from the contiguous `own`, unless they are empty.
    fn exchange(
        &self,
        ctx: &Context,
        [own, out]: [Tensor; 2],
        queue: impl FnOnce(&Stream, [u64; 2], &Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        match ctx.backend() {
            Backend::Ascend(_) if ctx.device() == self.device && own.numel() == 0 => Ok(out),
            Backend::Ascend(stream) if ctx.device() == self.device => {
                queue(stream, [own.address_on_npu(stream)?, out.address_on_npu(stream)?], &own).map(|()| out)
            }
            _ => Err(Error::argument("hccl", "tensor", format_args!("on {}", ctx.device()), self.device)),
        }
    }
}

fn npu(device: Device) -> Result<&'static Npu> {
    match device {
        Device::Ascend(ordinal) => Npu::get(ordinal),
        _ => Err(Error::argument("hccl", "device", device, "an Ascend NPU")),
    }
}

impl Collectives for Hccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        let all = ctx.empty(&[&[self.size], own.shape()].concat(), own.dtype())?;
        // SAFETY: both tensors are contiguous, and `all` has room for each rank.
        self.exchange(ctx, [contiguous(ctx, own)?, all], |stream, addresses, own| unsafe {
            self.communicator.all_gather(stream, addresses, own.bytes())
        })
    }

    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor> {
        // The vendor does not say that it can sum in place.
        let tensors = [cast(ctx, own, DType::F32)?, ctx.empty(own.shape(), DType::F32)?];
        // SAFETY: both are contiguous f32 of one shape.
        self.exchange(ctx, tensors, |stream, addresses, own| unsafe {
            self.communicator.all_reduce(stream, addresses, own.numel())
        })
    }
}
