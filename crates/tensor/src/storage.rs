//! The memory behind a tensor and all its views.

use std::{
    any::Any,
    sync::{
        Arc, OnceLock,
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
    /// Tells a [`watch`](crate::watch) whether this was made within it.
    pub made_in: u64,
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
            made_in: crate::watch::latest(),
        }
    }

    #[inline]
    pub fn address(&self) -> usize {
        match &self.memory {
            Memory::Cpu(buffer) => buffer.as_ptr().expose_provenance(),
            Memory::Cuda(buffer) => buffer.address() as usize,
            Memory::Ascend(buffer) => buffer.address() as usize,
            Memory::Foreign(memory) => memory.lender.address(),
        }
    }
}

/// Memory that another library allocated. backfuse never frees it, and only drops its owner.
pub struct ForeignMemory {
    pub(crate) device: Device,
    pub(crate) bytes: usize,
    pub(crate) lender: Arc<dyn Lender>,
}

/// An owner of memory that may move it between ops, as PyTorch does when it recomputes or offloads a saved tensor.
pub trait Lender: Any + Send + Sync {
    /// Where the memory is now.
    fn address(&self) -> usize;
}

struct Fixed<T> {
    address: usize,
    _owner: T,
}

impl<T: Any + Send + Sync> Lender for Fixed<T> {
    fn address(&self) -> usize {
        self.address
    }
}

impl ForeignMemory {
    /// Borrows `bytes` at `address` for as long as `owner` lives.
    ///
    /// # Safety
    /// The memory must be on `device`, initialised, not null, and valid to read and write until `owner` is
    /// dropped and the work queued by then has run. Nothing else may write it while an op uses it, or use
    /// it while an op writes it; on an accelerator, that means working on the context's stream.
    pub unsafe fn new(device: Device, address: usize, bytes: usize, owner: impl Any + Send + Sync) -> Self {
        ForeignMemory { device, bytes, lender: Arc::new(Fixed { address, _owner: owner }) }
    }

    /// Borrows `bytes` wherever `lender` says that they are.
    ///
    /// # Safety
    /// As for [`ForeignMemory::new`], whenever an op uses the memory. It must not move during an op, and a move
    /// must keep its content, and its alignment up to 64 bytes.
    pub unsafe fn lent(device: Device, bytes: usize, lender: Arc<dyn Lender>) -> Self {
        ForeignMemory { device, bytes, lender }
    }
}
