//! How tensors are split over a mesh of ranks, and the collectives between them.
//!
//! ```
//! use backfuse_shard::xent::{Attributes, forward};
//!
//! // Tokens are split over the mesh's first dimension, and classes over its second.
//! let mappings = forward(Attributes::default(), &[Some(0), Some(1)], &[None, None])?;
//! assert_eq!(mappings.labels, [Some(0), None]);
//! assert_eq!(mappings.loss, [Some(0), None]);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod hccl;
mod mapping;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
pub mod xent;

pub use backfuse_ascend::HcclId;
pub use backfuse_cuda::NcclId;
pub use hccl::Hccl;
pub use mapping::Mapping;
pub use nccl::Nccl;

#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;

use std::{fmt, sync::Arc};

use backfuse_elementwise::copy;
use backfuse_tensor::{Context, DType, Device, Error, Result, Tensor};

/// The elements that are summed at once, where that takes a copy.
const BUCKET: usize = 1 << 24;

/// The ranks along one dimension of a mesh. All of them must make the same calls in the same order, on
/// tensors of one shape and dtype.
pub trait Collectives: Send + Sync {
    /// This rank's place in the group.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Every rank's tensor, bit for bit, along a new first axis.
    fn all_gather(&self, ctx: &Context, own: &Tensor) -> Result<Tensor>;

    /// The sum of every rank's float tensor, in f32.
    fn all_reduce(&self, ctx: &Context, own: &Tensor) -> Result<Tensor>;

    /// Overwrites a dense f32 vector, such as all of a model's gradients, with its sum over the ranks. However long
    /// it is, little other memory is needed.
    fn all_reduce_in_place(&self, ctx: &Context, values: &Tensor) -> Result<()> {
        check_vector(ctx, values)?;
        (0..values.numel()).step_by(BUCKET).try_for_each(|start| {
            let bucket = values.narrow(0, start, BUCKET.min(values.numel() - start))?;
            copy(ctx, &bucket, &self.all_reduce(ctx, &bucket)?)
        })
    }
}

fn check_vector(ctx: &Context, values: &Tensor) -> Result<()> {
    let is_vector = values.rank() == 1 && values.is_contiguous() && values.dtype() == DType::F32;
    ctx.begin("all_reduce", values).require(is_vector, "values", values, "a dense f32 vector")
}

impl fmt::Debug for dyn Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}

/// What `make` gives on the first rank, on every rank. A failure there is one on all, so that none is left waiting.
fn id_of_first_rank<const N: usize>(
    op: &'static str,
    group: &dyn Collectives,
    make: impl FnOnce() -> Result<[u8; N]>,
) -> Result<[u8; N]> {
    let own = if group.rank() == 0 { make() } else { Ok([0; N]) };
    let message = [&own.clone().unwrap_or([0; N])[..], &[u8::from(own.is_ok()); 4]].concat();
    let message = Tensor::from_bytes(&message, &[message.len() / 4], DType::I32, Device::Cpu)?;
    let all = own.and(group.all_gather(&Context::current(Device::Cpu)?, &message))?.to_bytes()?;
    match all[N] {
        0 => Err(Error::unavailable(op, "rank 0 could not name the group; see that rank's error")),
        _ => Ok(std::array::from_fn(|at| all[at])),
    }
}

/// How a loss's inputs are split. Mappings are aligned at the last axis, and missing leading axes are not split.
#[derive(Clone, Debug)]
pub struct Sharding {
    /// This rank's group along each dimension of the mesh.
    pub mesh: Vec<Arc<dyn Collectives>>,
    /// Of the logits.
    pub logits: Mapping,
    /// Of the labels, counting a class axis even where they have none.
    pub labels: Mapping,
}

impl Sharding {
    /// The classes split over `group` in rank order, in parts of any sizes. Every rank has all the tokens.
    pub fn vocabulary(group: Arc<dyn Collectives>) -> Sharding {
        Sharding { mesh: vec![group], logits: vec![Some(0)], labels: Vec::new() }
    }
}
