//! How kernels reach a tensor's memory. Every way to write raises the version.

use std::sync::{Arc, atomic::Ordering};

use backfuse_core::{DType, Element, Error, Result};
use backfuse_cpu::{Floats, FloatsMut, Matrix, MatrixMut};
use backfuse_cuda::Stream;

use crate::{
    Device, Tensor,
    arena::Lease,
    storage::{Memory, Storage},
};

/// Shared access to a CPU tensor's memory, from its first element to its last.
pub struct Reader<'a>(&'a Tensor);

/// Exclusive access to a CPU tensor's memory, from its first element to its last.
pub struct Writer<'a>(&'a Tensor);

impl Tensor {
    /// Fails if the tensor is not on the CPU, or while its memory is being written.
    #[inline]
    pub fn read(&self) -> Result<Reader<'_>> {
        self.use_on(Device::Cpu)?;
        let add_reader = |readers| (readers >= 0).then_some(readers + 1);
        self.storage
            .borrows
            .try_update(Ordering::Acquire, Ordering::Relaxed, add_reader)
            .map_err(|_| Error::InUse)?;
        Ok(Reader(self))
    }

    /// Fails if the tensor is not on the CPU, or while its memory is being read or written.
    #[inline]
    pub fn write(&self) -> Result<Writer<'_>> {
        self.use_on(Device::Cpu)?;
        self.storage
            .borrows
            .compare_exchange(0, -1, Ordering::Acquire, Ordering::Relaxed)
            .map_err(|_| Error::InUse)?;
        self.mark_written();
        Ok(Writer(self))
    }

    /// As [`Tensor::write`], without its atomic operations where no other handle to the memory exists.
    #[inline]
    pub fn write_owned(&mut self) -> Result<Writer<'_>> {
        match triomphe::Arc::get_mut(&mut self.storage) {
            Some(Storage { device: Device::Cpu, borrows, version, .. }) => {
                *borrows.get_mut() = -1;
                *version.get_mut() += 1;
                Ok(Writer(self))
            }
            _ => self.write(),
        }
    }

    /// The first element's address, for a kernel on `stream` that reads it.
    #[inline]
    pub fn address(&self, stream: &Arc<Stream>) -> Result<u64> {
        self.use_on(Device::Cuda(stream.gpu().ordinal()))?;
        stream.require_turn()?;
        let start = match &self.storage.memory {
            _ if stream.is_for_recording() => self.storage.address() as u64,
            Memory::Cuda(buffer) => buffer.address_on(stream)?,
            Memory::Foreign(memory) if let Some(lease) = Lease::of(memory) => lease.address_on(stream)?,
            _ => self.storage.address() as u64,
        };
        Ok(start + (self.layout().offset() * self.dtype().size()) as u64)
    }

    /// The first element's address, for a kernel on `stream` that writes it.
    #[inline]
    pub fn address_mut(&self, stream: &Arc<Stream>) -> Result<u64> {
        self.mark_written();
        self.address(stream)
    }

    /// The address that the layout counts from, for an operator on `stream`. A writer must also raise the version.
    pub fn storage_on_npu(&self, stream: &Arc<backfuse_ascend::Stream>) -> Result<u64> {
        self.use_on(Device::Ascend(stream.npu().ordinal()))?;
        match &self.storage.memory {
            Memory::Ascend(buffer) => buffer.address_on(stream),
            _ => Ok(self.storage.address() as u64),
        }
    }

    /// As [`Tensor::storage_on_npu`], but the first element's address.
    pub fn address_on_npu(&self, stream: &Arc<backfuse_ascend::Stream>) -> Result<u64> {
        Ok(self.storage_on_npu(stream)? + (self.layout().offset() * self.dtype().size()) as u64)
    }

    /// As [`Tensor::address`], or null for an input that is not given.
    pub fn optional_address(tensor: Option<&Tensor>, stream: &Arc<Stream>) -> Result<u64> {
        tensor.map_or(Ok(0), |tensor| tensor.address(stream))
    }

    /// As [`Tensor::address_mut`], or null for an output that nobody wants.
    pub fn optional_address_mut(tensor: Option<&Tensor>, stream: &Arc<Stream>) -> Result<u64> {
        tensor.map_or(Ok(0), |tensor| tensor.address_mut(stream))
    }

    /// A matrix with dense rows, as device code's `Rows<const T>`.
    pub fn rows_arg(&self, stream: &Arc<Stream>) -> Result<(u64, usize)> {
        Ok((self.address(stream)?, self.strides()[0]))
    }

    /// A matrix with dense rows, as device code's `Rows<T>`.
    pub fn rows_arg_mut(&self, stream: &Arc<Stream>) -> Result<(u64, usize)> {
        Ok((self.address_mut(stream)?, self.strides()[0]))
    }

    /// As [`Tensor::rows_arg`], or null for an input that is not given.
    pub fn optional_rows_arg(tensor: Option<&Tensor>, stream: &Arc<Stream>) -> Result<(u64, usize)> {
        tensor.map_or(Ok((0, 0)), |tensor| tensor.rows_arg(stream))
    }

    /// As [`Tensor::rows_arg_mut`], or null for an output that nobody wants.
    pub fn optional_rows_arg_mut(tensor: Option<&Tensor>, stream: &Arc<Stream>) -> Result<(u64, usize)> {
        tensor.map_or(Ok((0, 0)), |tensor| tensor.rows_arg_mut(stream))
    }

    /// Four axes of which the last is dense, as device code's `Heads<const T>`.
    pub fn heads_arg(&self, stream: &Arc<Stream>) -> Result<(u64, [usize; 3])> {
        Ok((self.address(stream)?, std::array::from_fn(|axis| self.strides()[axis])))
    }

    /// Four axes of which the last is dense, as device code's `Heads<T>`.
    pub fn heads_arg_mut(&self, stream: &Arc<Stream>) -> Result<(u64, [usize; 3])> {
        self.mark_written();
        self.heads_arg(stream)
    }

    #[inline]
    fn use_on(&self, device: Device) -> Result<()> {
        if self.device() == device {
            self.note_use(false);
            Ok(())
        } else {
            Err(Error::argument("access", "tensor", self.device(), device))
        }
    }

    #[inline]
    fn host_bytes(&self) -> *mut [u8] {
        let (offset, span) = match self.view.as_ref().map(|view| (view.offset(), view.span())) {
            None => (0, self.storage.numel),
            Some((_, 0)) => (0, 0),
            Some(extent) => extent,
        };
        let size = self.dtype().size();
        let first = std::ptr::with_exposed_provenance_mut(self.storage.address() + offset * size);
        std::ptr::slice_from_raw_parts_mut(first, span * size)
    }

    /// Rows, columns and pitch of a matrix with dense rows.
    fn matrix_sizes(&self) -> (usize, usize, usize) {
        assert!(self.rank() == 2 && self.has_aligned_rows(1), "{self:?} is not a matrix with dense rows");
        (self.shape()[0], self.shape()[1], if self.numel() == 0 { 0 } else { self.strides()[0] })
    }
}

impl Reader<'_> {
    /// The memory as elements of the tensor's own type.
    #[inline]
    pub fn elements<T: Element>(&self) -> &[T] {
        assert_eq!(T::DTYPE, self.0.dtype());
        bytemuck::cast_slice(self.bytes())
    }

    /// The memory as bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the layout lies within initialised host memory, and the borrow count keeps writers out.
        unsafe { &*self.0.host_bytes() }
    }

    /// The memory of a float tensor.
    #[inline]
    pub fn floats(&self) -> Floats<'_> {
        Floats::new(self.bytes(), self.0.dtype())
    }

    /// A float tensor with two axes, the last dense.
    pub fn matrix(&self) -> Matrix<'_> {
        let (rows, cols, pitch) = self.0.matrix_sizes();
        Matrix { data: self.floats(), rows, cols, pitch }
    }

    /// The element at `offset` of an integer tensor.
    #[inline(always)]
    pub fn index(&self, offset: usize) -> i64 {
        match self.0.dtype() {
            DType::I16 => bytemuck::cast_slice::<_, i16>(self.bytes())[offset].into(),
            DType::I32 => bytemuck::cast_slice::<_, i32>(self.bytes())[offset].into(),
            _ => bytemuck::cast_slice(self.bytes())[offset],
        }
    }
}

impl<'a> Writer<'a> {
    /// The tensor that is being written.
    #[inline]
    pub fn tensor(&self) -> &'a Tensor {
        self.0
    }

    /// The memory as bytes.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the layout lies within initialised host memory, and the borrow count keeps all others out.
        unsafe { &mut *self.0.host_bytes() }
    }

    /// The memory as elements of the tensor's own type.
    #[inline]
    pub fn elements<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(T::DTYPE, self.0.dtype());
        bytemuck::cast_slice_mut(self.bytes())
    }

    /// The memory of a float tensor.
    #[inline]
    pub fn floats(&mut self) -> FloatsMut<'_> {
        let dtype = self.0.dtype();
        FloatsMut::new(self.bytes(), dtype)
    }

    /// A float tensor with two axes, the last dense.
    pub fn matrix(&mut self) -> MatrixMut<'_> {
        let (rows, cols, pitch) = self.0.matrix_sizes();
        MatrixMut::new(self.floats(), rows, cols, pitch)
    }
}

impl Drop for Reader<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.storage.borrows.fetch_sub(1, Ordering::Release);
    }
}

impl Drop for Writer<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.storage.borrows.store(0, Ordering::Release);
    }
}
