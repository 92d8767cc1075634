//! The memory behind a tensor and all its views.

use std::{
    any::Any,
    sync::{
        OnceLock,
        atomic::{AtomicIsize, AtomicU64},
    },
};

use backfuse_core::{DType, Layout};

use crate::{Device, saved::Recipe};

pub(crate) struct Storage {
    pub memory: Memory,
    pub device: Device,
    /// Contiguous, and covers all `numel` elements.
    pub layout: Layout,
    pub numel: usize,
    pub dtype: DType,
    /// Whether another library may hold this memory too.
    pub borrowed: bool,
    /// Raised by every write.
    pub version: AtomicU64,
    /// The number of host readers, or -1 for a writer.
    pub borrows: AtomicIsize,
    pub recipe: OnceLock<Box<Recipe>>,
}

pub(crate) enum Memory {
    Cpu(backfuse_cpu::Buffer),
    Cuda(backfuse_cuda::Buffer),
    Ascend(backfuse_ascend::Buffer),
    Foreign(ForeignMemory),
}

impl Storage {
    #[inline(always)]
    pub fn new(memory: Memory, device: Device, layout: Layout, dtype: DType) -> Storage {
        Storage {
            memory,
            device,
            numel: layout.numel(),
            layout,
            dtype,
            borrowed: false,
            version: AtomicU64::new(0),
            borrows: AtomicIsize::new(0),
            recipe: OnceLock::new(),
        }
    }

    #[inline]
    pub fn address(&self) -> usize {
        match &self.memory {
            Memory::Cpu(buffer) => buffer.as_ptr().expose_provenance(),
            Memory::Cuda(buffer) => buffer.address() as usize,
            Memory::Ascend(buffer) => buffer.address() as usize,
            Memory::Foreign(memory) => memory.address,
        }
    }
}

/// Memory that another library allocated. backfuse never frees it, and only drops its owner.
pub struct ForeignMemory {
    pub(crate) device: Device,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

impl ForeignMemory {
    /// Borrows `bytes` at `address` for as long as `owner` lives.
    ///
    /// # Safety
    /// The memory must be on `device`, initialised, not null, and valid to read and write until `owner` is
    /// dropped and the work queued by then has run. Nothing else may write it while an op uses it, or use
    /// it while an op writes it; on an accelerator, that means working on the context's stream.
    pub unsafe fn new(device: Device, address: usize, bytes: usize, owner: impl Any + Send + Sync) -> Self {
        ForeignMemory { device, address, bytes, _owner: Box::new(owner) }
    }
}
