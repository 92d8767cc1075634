//! candle's devices and storage, as the library sees them.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use backfuse_tensor::{Context, DType, Error, Result};
use candle_core::{Device, Storage};

use crate::Wrap;

/// Waits for the device's queued work, and returns the error that a kernel reported, such as a bad target.
pub fn synchronize(device: &Device) -> candle_core::Result<()> {
    context("synchronize", device).and_then(|ctx| ctx.synchronize()).wrap()
}

/// Runs on the stream that candle's own ops use.
pub fn context(op: &'static str, device: &Device) -> Result<Context> {
    match device {
        Device::Cpu => Context::current(backfuse_tensor::Device::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::context(device),
        _ => Err(unsupported(op, device)),
    }
}

/// `len` elements of unspecified content.
pub fn allocate(device: &Device, len: usize, dtype: DType) -> Result<Storage> {
    match device {
        Device::Cpu => cpu::allocate(len, dtype).map(Storage::Cpu),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::allocate(device, len, dtype).map(Storage::Cuda),
        _ => Err(unsupported("allocate", device)),
    }
}

/// Where a storage's memory is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Extent {
    pub address: usize,
    pub bytes: usize,
}

/// Empty if the device or the dtype is not one of ours. With several CUDA streams, this also orders the work
/// queued so far, as a read, against that of the others. So call it both before and after queueing any.
pub fn reading(storage: &Storage) -> Extent {
    match storage {
        Storage::Cpu(storage) => cpu::reading(storage),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => cuda::reading(storage),
        _ => Extent::default(),
    }
}

/// As [`reading`], for a write. Only floats are ever written.
pub fn writing(storage: &mut Storage) -> Extent {
    match storage {
        Storage::Cpu(storage) => cpu::writing(storage),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => cuda::writing(storage),
        _ => Extent::default(),
    }
}

fn unsupported(op: &'static str, device: &Device) -> Error {
    let expected = "the CPU, or CUDA with backfuse-candle's `cuda` feature";
    Error::argument(op, "device", format_args!("{:?}", device.location()), expected)
}
