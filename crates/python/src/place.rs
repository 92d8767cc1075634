//! Where PyTorch wants an op to run.

use std::{collections::HashMap, sync::Arc};

use backfuse_ascend::Npu;
use backfuse_cuda::Gpu;
use backfuse_tensor::{Allocator, Backend, Context, DType, Device, Error, ForeignMemory, Layout, Result};
use once_cell::sync::Lazy;
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    error::Raised,
    memory::{Loan, Loans, address_of},
    openmp,
    torch::{Torch, device_of_kind},
};

pub struct Place<'py> {
    pub device: Device,
    /// The same as a `torch.device`.
    pub torch_device: Bound<'py, PyAny>,
    /// An accelerator's stream, or the number of the CPU's threads.
    lane: usize,
    /// Makes a tensor there, from a shape, strides and a dtype.
    empty: Bound<'py, PyAny>,
    /// Gives such a tensor's memory another shape, strides and offset.
    alias: Bound<'py, PyAny>,
}

/// From `_devices.Place`.
impl<'py> FromPyObject<'_, 'py> for Place<'py> {
    type Error = PyErr;

    fn extract(place: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (kind, index, torch_device, empty, alias, lane): (Bound<'py, PyAny>, _, _, _, _, _) =
            place.extract()?;
        Ok(Place { device: device_of_kind(kind.extract()?, index)?, torch_device, lane, empty, alias })
    }
}

/// What one call has borrowed, and what Python has raised during it.
#[derive(Default)]
pub struct Ledger {
    pub loans: Loans,
    pub raised: Raised,
}

impl<'py> Place<'py> {
    /// A copy of `tensor` with the strides of `layout`.
    pub fn relay(&self, tensor: &Bound<'py, PyAny>, layout: &Layout) -> PyResult<Bound<'py, PyAny>> {
        let arguments = (&self.empty, tensor, PyTuple::new(tensor.py(), layout.strides())?);
        tensor.py().import("backfuse._devices")?.call_method1("relay", arguments)
    }

    /// Runs `op` without the interpreter's lock, once no earlier call is known to have met a bad index.
    pub fn run<T: Send>(
        &self,
        ledger: &Arc<Ledger>,
        op: impl FnOnce(&Context) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (py, device, lane) = (self.empty.py(), self.device, self.lane);
        let [empty, alias] = [&self.empty, &self.alias].map(|function| function.clone().unbind());
        let allocator = Arc::new(TorchAllocator { empty, alias, ledger: ledger.clone() });
        let outcome = py.detach(|| {
            let ctx = context(device, lane)?.with_allocator(allocator.clone());
            let threads = if device == Device::Cpu { lane } else { 1 };
            ctx.check_faults()?;
            // For what asks for the current context, as building tables does.
            openmp::team(threads).scope(|| ctx.scope(|| op(&ctx)))
        });
        outcome.map_err(|error| ledger.raised.or(py, error))
    }
}

fn context(device: Device, stream: usize) -> Result<Context> {
    /// Kept, because an NPU's stream holds what its queued work needs, and waits for that when it is dropped.
    static STREAMS: Lazy<Mutex<HashMap<(Device, usize), Backend>>> = Lazy::new(Mutex::default);
    if device == Device::Cpu {
        return Context::current(device);
    }
    let mut streams = STREAMS.lock();
    if let Some(backend) = streams.get(&(device, stream)) {
        return Ok(Context::new(backend.clone()));
    }
    // SAFETY: PyTorch's streams belong to the device's primary context, and a handle is used only in a call for
    // which PyTorch has given it as the current stream.
    let backend = unsafe {
        match device {
            Device::Cuda(index) => Backend::Cuda(backfuse_cuda::Stream::borrowed(Gpu::get(index)?, stream)),
            Device::Ascend(index) => {
                Backend::Ascend(backfuse_ascend::Stream::borrowed(Npu::get(index)?, stream))
            }
            _ => return Err(Error::unavailable(device, "PyTorch has no such device")),
        }
    };
    streams.insert((device, stream), backend.clone());
    Ok(Context::new(backend))
}

struct TorchAllocator {
    empty: Py<PyAny>,
    alias: Py<PyAny>,
    ledger: Arc<Ledger>,
}

impl Allocator for TorchAllocator {
    fn allocate(&self, device: Device, bytes: usize) -> Result<ForeignMemory> {
        self.allocate_for(device, &[bytes.div_ceil(8)], DType::I64)
    }

    fn allocate_for(&self, device: Device, shape: &[usize], dtype: DType) -> Result<ForeignMemory> {
        let layout = Layout::contiguous(shape)?;
        self.ledger.raised.during(|py| {
            let (shape, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, layout.strides())?);
            let tensor = self.empty.bind(py).call1((shape, strides, Torch::get(py)?.their_dtype(dtype)))?;
            let (address, alias) = (address_of(&tensor)?, Some(self.alias.clone_ref(py)));
            Ok(self.ledger.loans.add(Loan::new(tensor, address, layout, dtype, alias), device))
        })
    }
}
