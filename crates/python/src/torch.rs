//! PyTorch's names for dtypes and devices.

use backfuse_tensor::{DType, Device};
use pyo3::{exceptions::PyValueError, intern, prelude::*, sync::PyOnceLock, types::PyType};

const DTYPES: [(&str, DType); 7] = [
    ("bfloat16", DType::Bf16),
    ("float32", DType::F32),
    ("int64", DType::I64),
    ("float16", DType::F16),
    ("int32", DType::I32),
    ("bool", DType::Bool),
    ("int16", DType::I16),
];

pub struct Torch {
    dtypes: Vec<(Py<PyAny>, DType)>,
    pub tensor: Py<PyType>,
    pub out_of_memory: Py<PyType>,
    pub increment_version: Py<PyAny>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let dtypes = DTYPES.iter().map(|&(name, dtype)| Ok((torch.getattr(name)?.unbind(), dtype)));
            Ok(Torch {
                dtypes: dtypes.collect::<PyResult<_>>()?,
                tensor: torch.getattr("Tensor")?.extract()?,
                out_of_memory: torch.getattr("OutOfMemoryError")?.extract()?,
                increment_version: py.import("torch.autograd.graph")?.getattr("increment_version")?.unbind(),
            })
        })
    }

    pub fn our_dtype(&self, theirs: &Bound<'_, PyAny>) -> Option<DType> {
        self.dtypes.iter().find(|(known, _)| theirs.is(known)).map(|&(_, ours)| ours)
    }

    pub fn their_dtype(&self, ours: DType) -> &Py<PyAny> {
        &self.dtypes.iter().find(|(_, known)| *known == ours).expect("PyTorch has every dtype").0
    }
}

/// From a `torch.device`.
pub fn our_device(theirs: &Bound<'_, PyAny>) -> PyResult<Device> {
    let py = theirs.py();
    let index = theirs.getattr(intern!(py, "index"))?.extract::<Option<usize>>()?.unwrap_or(0);
    device_of_kind(theirs.getattr(intern!(py, "type"))?.extract()?, index)
}

pub fn device_of_kind(kind: &str, index: usize) -> PyResult<Device> {
    match kind {
        "cpu" => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda(index)),
        "npu" => Ok(Device::Ascend(index)),
        _ => Err(PyValueError::new_err(format!("a tensor is on {kind}, expected cpu, cuda or npu"))),
    }
}
