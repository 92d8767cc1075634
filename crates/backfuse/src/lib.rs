#![doc = include_str!("../README.md")]

#[cfg(feature = "safetensors")]
pub mod safetensors;

pub use backfuse_autograd::*;
pub use backfuse_embed_grad_add::Options as EmbeddingOptions;
pub use backfuse_matmul::{Options as MatmulOptions, grouped::Groups};
pub use backfuse_moe::{dispatch::Dispatch, route::Options as RouteOptions};
pub use backfuse_norm::{Casting, Options as NormOptions};
pub use backfuse_optim::Options as AdamWOptions;
pub use backfuse_rope::{
    Frequencies as RopeFrequencies, Options as RopeOptions, Pairing, Scaling as RopeScaling, Sections,
    Tables as RopeTables, Yarn,
};
pub use backfuse_sdpa::{Causal, Dropout, Masking, Options as SdpaOptions, Sequences, Window};
pub use backfuse_shard as shard;
pub use backfuse_swiglu::{Activation, Input as GluInput, Options as GluOptions};
pub use backfuse_tensor::{
    Allocator, Backend, Context, DType, Device, Element, Error, ForeignMemory, Layout, Replay, Result,
    SavedTensor, Scalar, Tensor,
};
pub use backfuse_xent::{
    Extras, Options as XentOptions, Reduction, Returns,
    linear::{Chunking, LogProbOptions},
};
pub use half::{bf16, f16};

/// The ops on plain [`Tensor`]s. They know nothing of graphs, and each is also a crate of its own.
pub mod ops {
    pub use backfuse_elementwise as elementwise;
    pub use backfuse_embed_grad_add as embed_grad_add;
    pub use backfuse_matmul as matmul;
    pub use backfuse_moe as moe;
    pub use backfuse_norm as norm;
    pub use backfuse_optim as optim;
    pub use backfuse_rope as rope;
    pub use backfuse_sdpa as sdpa;
    pub use backfuse_swiglu as swiglu;
    pub use backfuse_xent as xent;
}

/// What is particular to Ascend NPUs.
pub mod ascend {
    pub use backfuse_aclnn::{findings, usage};
    pub use backfuse_ascend::shutdown;
}

#[cfg(doctest)]
#[doc = include_str!("../docs/layers.md")]
#[doc = include_str!("../docs/experts.md")]
#[doc = include_str!("../docs/steps.md")]
mod examples_in_the_docs {}
