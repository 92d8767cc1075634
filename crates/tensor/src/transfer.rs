//! Moving numbers between Rust's slices and tensors.

use backfuse_core::{DType, Element, Error, Result, Walk};
use backfuse_cpu::try_vec;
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
        fn widened<T: Element + Into<f32>>(tensor: &Tensor) -> Result<Vec<f32>> {
            let (narrow, mut wide) = (tensor.to_vec::<T>()?, try_vec(tensor.numel())?);
            wide.extend(narrow.into_iter().map(T::into));
            Ok(wide)
        }
        match self.dtype() {
            DType::Bf16 => widened::<bf16>(self),
            DType::F16 => widened::<f16>(self),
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
            let (values, mut bytes) = (tensor.to_vec::<T>()?, try_vec(tensor.bytes())?);
            bytes.extend_from_slice(bytemuck::cast_slice(&values));
            Ok(bytes)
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
        *span = try_vec(self.layout().span())?;
        span.resize(self.layout().span(), T::zeroed());
        Ok(bytemuck::cast_slice_mut(span))
    }

    fn gather<T: Copy>(&self, span: &[T]) -> Result<Vec<T>> {
        let mut values = try_vec(self.numel())?;
        match self.is_contiguous() {
            true => values.extend_from_slice(span),
            false => values.extend(
                Walk::new(self.shape(), [self.strides()]).offsets(0..self.numel()).map(|[at]| span[at]),
            ),
        }
        Ok(values)
    }
}
