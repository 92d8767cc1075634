//! How tensors are split over a mesh of ranks, and the collectives between them.

mod mapping;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
pub mod xent;

pub use backfuse_cuda::NcclId;
pub use mapping::Mapping;
pub use nccl::Nccl;

#[cfg(feature = "mpi")]
pub use self::mpi::Mpi;

use std::{fmt, sync::Arc};

use backfuse_tensor::{Context, Result, Tensor};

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
}

impl fmt::Debug for dyn Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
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
