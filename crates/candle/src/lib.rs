//! backfuse's fused operators as [candle](candle_core) ops with a backward, on CPU and CUDA tensors.
//!
//! Where `candle_nn` has a function of the same name, ours takes the same arguments. Those that end in `_with`
//! take the library's options. Inputs may have any strides, and are f32, bf16 or f16; indices are u32, i32 or i64.
//!
//! ```
//! use backfuse_candle::{cross_entropy, rms_norm};
//! use candle_core::{DType, Device, Tensor, Var};
//!
//! let x = Tensor::randn(0f32, 1.0, (2, 8), &Device::Cpu)?;
//! let weight = Var::ones(8, DType::F32, &Device::Cpu)?;
//! let target = Tensor::new(&[3u32, 5], &Device::Cpu)?;
//! let loss = cross_entropy(&rms_norm(&x, &weight, 1e-6)?, &target)?;
//! assert!(loss.backward()?.get(&weight).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod call;
mod device;
mod loan;
mod node;
mod ops;
mod results;
mod watch;

pub use backfuse_embed_grad_add::Options as EmbeddingOptions;
pub use backfuse_norm::{Casting, Options as NormOptions};
pub use backfuse_rope::{Options as RopeOptions, Pairing};
pub use backfuse_sdpa::{Causal, Dropout, Options as SdpaOptions, Sequences, Window};
pub use backfuse_swiglu::{Activation, Input as GluInput, Options as GluOptions};
pub use backfuse_tensor::DType as BackfuseDType;
pub use backfuse_xent::{Options as XentOptions, Reduction, linear::Chunking};
pub use device::synchronize;
pub use ops::{embed::*, norm::*, rope::*, sdpa::*, swiglu::*, xent::*};

/// Here `Tensor` is always candle's, and this is ours.
use backfuse_tensor::Tensor as Array;

/// Puts one of the library's errors into candle's.
trait Wrap<T> {
    fn wrap(self) -> candle_core::Result<T>;
}

impl<T> Wrap<T> for backfuse_tensor::Result<T> {
    fn wrap(self) -> candle_core::Result<T> {
        self.map_err(candle_core::Error::wrap)
    }
}
