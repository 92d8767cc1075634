//! Naming and choosing devices.

use std::{fmt, str::FromStr};

use backfuse_ascend::Npu;
use backfuse_core::{Error, Result, pool::Usage};
use backfuse_cpu::simd::Level;
use backfuse_cuda::Gpu;

/// Where a tensor lives and its ops run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's processors.
    Cpu,
    /// The NVIDIA card with this number.
    Cuda(usize),
    /// The Ascend NPU with this number.
    Ascend(usize),
}

impl Device {
    /// The device that `BACKFUSE_DEVICE` names, or else the first NPU, the first GPU or the CPU.
    /// An accelerator that is present but unusable is an error, never a quiet run on the CPU.
    pub fn auto() -> Result<Device> {
        let (device, reason) = match std::env::var_os("BACKFUSE_DEVICE") {
            Some(name) => (name.to_string_lossy().parse()?, "BACKFUSE_DEVICE names it"),
            None if backfuse_ascend::device_count()? > 0 => (Device::Ascend(0), "it is the first NPU"),
            None if backfuse_cuda::device_count()? > 0 => (Device::Cuda(0), "it is the first GPU"),
            None => (Device::Cpu, "no accelerator was found"),
        };
        let description = device.describe()?;
        tracing::info!(%device, description, reason, "chose a device");
        Ok(device)
    }

    /// Every device of this machine, the CPU first.
    pub fn all() -> Result<Vec<Device>> {
        Ok(std::iter::once(Device::Cpu)
            .chain((0..backfuse_cuda::device_count()?).map(Device::Cuda))
            .chain((0..backfuse_ascend::device_count()?).map(Device::Ascend))
            .collect())
    }

    /// What the hardware is, or why it cannot be used.
    pub fn describe(self) -> Result<String> {
        Ok(match self {
            Device::Cpu => {
                Level::check()?;
                format!(
                    "{}, {} threads",
                    Level::current().name(),
                    backfuse_cpu::parallel::workers(usize::MAX)
                )
            }
            Device::Cuda(ordinal) => {
                let gpu = Gpu::get(ordinal)?;
                format!("{}, sm_{}", gpu.name(), gpu.specs().arch)
            }
            Device::Ascend(ordinal) => Npu::get(ordinal)?.describe()?,
        })
    }

    /// Makes attention's backward on a GPU, and the vendor's operators on an NPU, repeat bit for bit, at some cost
    /// in speed. It holds for the whole process. All other ops repeat anyway.
    pub fn set_deterministic(self, deterministic: bool) -> Result<()> {
        match self {
            Device::Cpu => Ok(()),
            Device::Cuda(ordinal) => Gpu::get(ordinal).map(|gpu| gpu.set_deterministic(deterministic)),
            Device::Ascend(ordinal) => Npu::get(ordinal)?.set_deterministic(deterministic),
        }
    }

    /// Bytes that tensors hold in this device's pool.
    pub fn memory(self) -> Result<Usage> {
        Ok(match self {
            Device::Cpu => backfuse_cpu::usage(),
            Device::Cuda(ordinal) => Gpu::get(ordinal)?.usage(),
            Device::Ascend(ordinal) => Npu::get(ordinal)?.usage(),
        })
    }

    /// Starts the peak of [`Device::memory`] again from what is held now.
    pub fn reset_peak_memory(self) -> Result<()> {
        match self {
            Device::Cpu => backfuse_cpu::reset_peak(),
            Device::Cuda(ordinal) => Gpu::get(ordinal)?.reset_peak(),
            Device::Ascend(ordinal) => Npu::get(ordinal)?.reset_peak(),
        }
        Ok(())
    }

    /// Returns the memory that the pool keeps for reuse to the system.
    pub fn release_idle_memory(self) -> Result<()> {
        match self {
            Device::Cpu => backfuse_cpu::release_idle(),
            Device::Cuda(ordinal) => Gpu::get(ordinal)?.release_idle(),
            Device::Ascend(ordinal) => Npu::get(ordinal)?.release_idle(),
        }
        Ok(())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu => f.pad("cpu"),
            Device::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Device::Ascend(ordinal) => f.pad(&format!("ascend:{ordinal}")),
        }
    }
}

/// Parses `cpu`, `cuda`, `cuda:N`, `ascend` or `ascend:N`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device> {
        let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
        match (kind, ordinal.parse()) {
            ("cpu", Ok(0)) => Ok(Device::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
            ("ascend", Ok(ordinal)) => Ok(Device::Ascend(ordinal)),
            _ => Err(Error::argument("parse", "device", name, "cpu, cuda[:N] or ascend[:N]")),
        }
    }
}
