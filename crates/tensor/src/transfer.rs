//! Moving numbers between Rust's slices and tensors.

use backfuse_core::{DType, Element, Error, Result, Walk};
use half::{bf16, f16};

use crate::{Backend, Context, Device, Tensor};

impl Tensor {
    /// A copy of `values`, in row-major order.
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize], device: Device) -> Result<Tensor> {
        Tensor::from_bytes(bytemuck::cast_slice(values), shape, T::DTYPE, device)
    }

    /// A copy of truth values, in row-major order.
    pub fn from_bools(values: &[bool], shape: &[usize], device: Device) -> Result<Tensor> {
        Tensor::from_bytes(bytemuck::cast_slice(values), shape, DType::Bool, device)
    }

    /// A copy of elements of `dtype` in row-major order, given as their bytes.
    pub fn from_bytes(bytes: &[u8], shape: &[usize], dtype: DType, device: Device) -> Result<Tensor> {
        let numel = backfuse_core::Layout::count(shape)?;
        if bytes.len() != numel * dtype.size() {
            let got = format_args!("{} elements", bytes.len() as f64 / dtype.size() as f64);
            return Err(Error::argument(
                "tensor",
                "values",
                got,
                format_args!("{numel} for shape {shape:?}"),
            ));
        }
        if dtype == DType::Bool && bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
            return Err(Error::argument("tensor", "values", "a byte above 1", "0 or 1 for each bool"));
        }
        let ctx = Context::current(device)?;
        let tensor = ctx.empty(shape, dtype)?;
        match ctx.backend() {
            Backend::Cpu => tensor.write()?.bytes().copy_from_slice(bytes),
            // SAFETY: the tensor holds as many bytes.
            Backend::Cuda(stream) => unsafe { stream.upload(tensor.address_mut(stream)?, bytes) }?,
            // SAFETY: as above.
            Backend::Ascend(stream) => unsafe { stream.upload(tensor.address_on_npu(stream)?, bytes) }?,
        }
        Ok(tensor)
    }

    /// The elements in row-major order; `T` must match the dtype. On an accelerator this waits for
    /// queued work, and reports a bad index that a kernel met.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            return Err(Error::argument("to_vec", "tensor", self.dtype(), T::DTYPE));
        }
        let ctx = Context::current(self.device())?;
        let mut span = Vec::new();
        // SAFETY: the layout lies within the storage.
        unsafe {
            match ctx.backend() {
                Backend::Cpu => return self.gather(bytemuck::cast_slice(self.read()?.bytes())),
                Backend::Cuda(stream) => stream.download(self.address(stream)?, self.make_room(&mut span)?),
                Backend::Ascend(stream) => {
                    stream.download(self.address_on_npu(stream)?, self.make_room(&mut span)?)
                }
            }
        }?;
        ctx.synchronize()?;
        if self.is_contiguous() { Ok(span) } else { self.gather(&span) }
    }

    /// As [`Tensor::to_vec`], widening any float dtype.
    pub fn to_f32_vec(&self) -> Result<Vec<f32>> {
        match self.dtype() {
            DType::Bf16 => Ok(self.to_vec()?.into_iter().map(bf16::to_f32).collect()),
            DType::F16 => Ok(self.to_vec()?.into_iter().map(f16::to_f32).collect()),
            _ => self.to_vec(),
        }
    }

    /// The value of a float tensor with one element.
    pub fn item(&self) -> Result<f32> {
        match self.numel() {
            1 => Ok(self.to_f32_vec()?[0]),
            _ => Err(Error::shape("item", "tensor", self.shape(), "one element")),
        }
    }

    /// The elements in row-major order, as bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        fn bytes<T: Element>(tensor: &Tensor) -> Result<Vec<u8>> {
            Ok(bytemuck::cast_slice(&tensor.to_vec::<T>()?).to_vec())
        }
        match self.dtype() {
            DType::F32 => bytes::<f32>(self),
            DType::Bf16 => bytes::<bf16>(self),
            DType::F16 => bytes::<f16>(self),
            DType::I16 => bytes::<i16>(self),
            DType::I32 => bytes::<i32>(self),
            DType::I64 => bytes::<i64>(self),
            DType::Bool => self.to_vec(),
        }
    }

    /// A contiguous copy on `device`, made through the host.
    pub fn to_device(&self, device: Device) -> Result<Tensor> {
        Tensor::from_bytes(&self.to_bytes()?, self.shape(), self.dtype(), device)
    }

    /// Makes `span` as long as the memory from the first element to the last.
    fn make_room<'a, T: Element>(&self, span: &'a mut Vec<T>) -> Result<&'a mut [u8]> {
        *span = host_vec(self.layout().span())?;
        span.resize(self.layout().span(), T::zeroed());
        Ok(bytemuck::cast_slice_mut(span))
    }

    fn gather<T: Copy>(&self, span: &[T]) -> Result<Vec<T>> {
        let mut values = host_vec(self.numel())?;
        match self.is_contiguous() {
            true => values.extend_from_slice(span),
            false => values.extend(
                Walk::new(self.shape(), [self.strides()]).offsets(0..self.numel()).map(|[at]| span[at]),
            ),
        }
        Ok(values)
    }
}

/// A broadcast view can be far larger than the memory behind it.
fn host_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(len)
        .map_err(|_| Error::OutOfMemory { device: "cpu".into(), bytes: len * size_of::<T>() })?;
    Ok(values)
}
