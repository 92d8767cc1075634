//! The stream and the allocator that an op uses.

use std::{cell::RefCell, sync::Arc};

use backfuse_ascend::Npu;
use backfuse_core::{DType, Error, Layout, Result};
use backfuse_cpu::simd::Level;
use backfuse_cuda::{Gpu, Stream};

use crate::{
    Device, ForeignMemory, Tensor,
    storage::{Memory, Storage},
};

/// What an op dispatches on.
#[derive(Clone)]
pub enum Backend {
    /// The host's processors.
    Cpu,
    /// A stream of an NVIDIA card.
    Cuda(Arc<Stream>),
    /// A stream of an Ascend NPU.
    Ascend(Arc<backfuse_ascend::Stream>),
}

/// A source of outputs and scratch other than backfuse's pools, such as PyTorch's allocator.
pub trait Allocator: Send + Sync {
    /// At least `bytes` that nothing else uses, aligned to 64 bytes, or 256 on an NVIDIA card. An NPU's
    /// operators may read 32 bytes past the next multiple of 32, as `aclrtMalloc` and `torch_npu` allow for.
    /// On the CPU, `malloc`'s 16 bytes will do, at some cost in speed.
    fn allocate(&self, device: Device, bytes: usize) -> Result<ForeignMemory>;

    /// As [`Allocator::allocate`], for an allocator that wants to know what the memory will hold.
    fn allocate_for(&self, device: Device, shape: &[usize], dtype: DType) -> Result<ForeignMemory> {
        self.allocate(device, (Layout::count(shape)? * dtype.size()).max(1))
    }
}

/// Where an op runs, and where its outputs and scratch come from.
#[derive(Clone)]
pub struct Context {
    backend: Backend,
    allocator: Option<Arc<dyn Allocator>>,
    temporary_bytes: usize,
}

thread_local! {
    static SCOPES: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
}

impl Context {
    /// A context on this back end that allocates from backfuse's pool.
    pub fn new(backend: Backend) -> Context {
        Context { backend, allocator: None, temporary_bytes: usize::MAX }
    }

    /// The innermost [`Context::scope`] for `device` on this thread, or else the device's default stream and pool.
    #[inline]
    pub fn current(device: Device) -> Result<Context> {
        let scoped =
            SCOPES.with_borrow(|scopes| scopes.iter().rfind(|scope| scope.device() == device).cloned());
        Ok(match (scoped, device) {
            (Some(context), _) => context,
            (None, Device::Cpu) => Level::check().map(|()| Context::new(Backend::Cpu))?,
            (None, Device::Cuda(ordinal)) => {
                Context::new(Backend::Cuda(Gpu::get(ordinal)?.default_stream()?.clone()))
            }
            (None, Device::Ascend(ordinal)) => {
                Context::new(Backend::Ascend(Npu::get(ordinal)?.default_stream()?))
            }
        })
    }

    /// A context with a stream of its own. Tensors may pass freely between streams.
    pub fn with_new_stream(device: Device) -> Result<Context> {
        Ok(Context::new(match device {
            Device::Cpu => Backend::Cpu,
            Device::Cuda(ordinal) => Backend::Cuda(Stream::new(Gpu::get(ordinal)?)?),
            Device::Ascend(ordinal) => Backend::Ascend(backfuse_ascend::Stream::new(Npu::get(ordinal)?)?),
        }))
    }

    /// Takes outputs and scratch from `allocator`.
    pub fn with_allocator(self, allocator: Arc<dyn Allocator>) -> Context {
        Context { allocator: Some(allocator), ..self }
    }

    /// Has an op that is composed of several steps, as many on an NPU are, keep their temporaries within `bytes`.
    pub fn with_temporary_bytes(self, bytes: usize) -> Context {
        Context { temporary_bytes: bytes, ..self }
    }

    /// What [`Context::with_temporary_bytes`] set.
    pub fn temporary_bytes(&self) -> usize {
        self.temporary_bytes
    }

    /// Makes this the [`Context::current`] for its device while `body` runs.
    pub fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                SCOPES.with_borrow_mut(Vec::pop);
            }
        }
        SCOPES.with_borrow_mut(|scopes| scopes.push(self.clone()));
        let _leave = Leave;
        body()
    }

    /// What to dispatch on.
    #[inline]
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// The device that ops run on.
    #[inline]
    pub fn device(&self) -> Device {
        match &self.backend {
            Backend::Cpu => Device::Cpu,
            Backend::Cuda(stream) => Device::Cuda(stream.gpu().ordinal()),
            Backend::Ascend(stream) => Device::Ascend(stream.npu().ordinal()),
        }
    }

    /// The elements that this device's row-wise kernels move at once along `tensor`'s last axis. Rows
    /// must start at a multiple of it.
    pub fn pack_len(&self, tensor: &Tensor) -> usize {
        self.pack_len_at(tensor.dtype(), tensor.shape().last().map_or(1, |&width| width))
    }

    /// The most that [`Context::pack_len`] can be for `dtype`.
    pub fn widest_pack(&self, dtype: DType) -> usize {
        self.pack_len_at(dtype, 0)
    }

    #[inline]
    fn pack_len_at(&self, dtype: DType, width: usize) -> usize {
        match &self.backend {
            Backend::Cpu | Backend::Ascend(_) => 1,
            Backend::Cuda(_) => backfuse_cuda::pack_len(dtype, width),
        }
    }

    /// Waits for queued work, and reports a bad index that a kernel met.
    pub fn synchronize(&self) -> Result<()> {
        match &self.backend {
            Backend::Cpu => Ok(()),
            Backend::Cuda(stream) => stream.synchronize(),
            Backend::Ascend(stream) => stream.synchronize(),
        }
    }

    /// Reports a bad index that a kernel has met by now. It waits for queued work only if there is one.
    #[inline]
    pub fn check_faults(&self) -> Result<()> {
        match &self.backend {
            Backend::Cpu => Ok(()),
            Backend::Cuda(stream) => stream.check_faults(),
            Backend::Ascend(stream) => stream.check_faults(),
        }
    }

    /// A contiguous tensor of unspecified content.
    #[inline]
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let bytes = Layout::count(shape)? * dtype.size();
        if let Backend::Cuda(stream) = &self.backend {
            stream.require_turn()?;
        }
        let memory = match (&self.allocator, &self.backend) {
            (Some(allocator), _) => {
                Memory::Foreign(self.accept(allocator.allocate_for(self.device(), shape, dtype)?, bytes)?)
            }
            (None, Backend::Cpu) => Memory::Cpu(backfuse_cpu::Buffer::new(bytes)?),
            (None, Backend::Cuda(stream)) => Memory::Cuda(backfuse_cuda::Buffer::new(stream, bytes)?),
            (None, Backend::Ascend(stream)) => Memory::Ascend(backfuse_ascend::Buffer::new(stream, bytes)?),
        };
        let layout = Layout::contiguous(shape)?;
        Ok(Tensor {
            storage: triomphe::Arc::new(Storage::new(memory, self.device(), layout, dtype)),
            view: None,
        })
    }

    /// A contiguous tensor of unspecified content, with the shape and dtype of `model`.
    #[inline]
    pub fn empty_like(&self, model: &Tensor) -> Result<Tensor> {
        self.empty(model.shape(), model.dtype())
    }

    /// As [`Context::empty_like`], if the tensor is `wanted`.
    pub fn empty_like_if(&self, wanted: bool, model: &Tensor) -> Result<Option<Tensor>> {
        wanted.then(|| self.empty_like(model)).transpose()
    }

    fn accept(&self, memory: ForeignMemory, bytes: usize) -> Result<ForeignMemory> {
        let (device, address) = (self.device(), memory.lender.address());
        let alignment = match device {
            Device::Cpu => 16,
            Device::Cuda(_) => 256,
            Device::Ascend(_) => 64,
        };
        if memory.device != device || memory.bytes < bytes || !address.is_multiple_of(alignment) {
            let got = format_args!("{} bytes at {address:#x} on {}", memory.bytes, memory.device);
            let expected = format_args!("{bytes} bytes aligned to {alignment} on {device}");
            return Err(Error::argument("allocate", "memory", got, expected));
        }
        Ok(memory)
    }
}
