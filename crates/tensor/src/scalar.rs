//! Numbers that may live on the device.

use std::sync::Arc;

use backfuse_core::{DType, Result};
use backfuse_cuda::Stream;

use crate::{Check, Tensor};

/// A number from the host, or one that the device computed and the host need not wait for.
#[derive(Clone, Debug)]
pub enum Scalar {
    /// Known now.
    Host(f32),
    /// One f32 on the op's device, read when the op runs.
    Device(Tensor),
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Scalar {
        Scalar::Host(value)
    }
}

impl From<Tensor> for Scalar {
    fn from(tensor: Tensor) -> Scalar {
        Scalar::Device(tensor)
    }
}

impl Scalar {
    /// Requires a finite number of at least 0 from the host, or one f32 on the op's device.
    pub fn check(&self, check: &Check, argument: &'static str) -> Result<()> {
        match self {
            Scalar::Host(value) => check.option(
                value.is_finite() && *value >= 0.0,
                argument,
                value,
                "a finite number of at least 0",
            ),
            Scalar::Device(tensor) => check.require(
                tensor.numel() == 1 && tensor.dtype() == DType::F32,
                argument,
                tensor,
                "one f32",
            ),
        }
    }

    /// The number, which waits for an accelerator.
    pub fn get(&self) -> Result<f32> {
        match self {
            Scalar::Host(value) => Ok(*value),
            Scalar::Device(tensor) => tensor.item(),
        }
    }

    /// Device code's `Scalar`.
    pub fn arg(&self, stream: &Arc<Stream>) -> Result<(u64, f32)> {
        match self {
            Scalar::Host(value) => Ok((0, *value)),
            Scalar::Device(tensor) => Ok((tensor.address(stream)?, 0.0)),
        }
    }
}
