//! Errors on their way between Rust and Python.

use backfuse_tensor::Error;
use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyIndexError, PyRuntimeError, PyValueError},
    prelude::*,
};

use crate::torch::Torch;

/// The exception that PyTorch would raise for the like.
pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    let message = error.to_string();
    match (error, Torch::get(py)) {
        (Error::Argument { .. }, _) => PyValueError::new_err(message),
        (Error::Index { .. }, _) => PyIndexError::new_err(message),
        (Error::OutOfMemory { .. }, Ok(torch)) => {
            PyErr::from_type(torch.out_of_memory.bind(py).clone(), message)
        }
        _ => PyRuntimeError::new_err(message),
    }
}

/// Holds the exception of a call back into Python while the op unwinds, so that the caller gets that very one.
#[derive(Default)]
pub struct Raised(Mutex<Option<PyErr>>);

impl Raised {
    /// Runs `callback` with the interpreter's lock.
    pub fn during<T>(&self, callback: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Error> {
        Python::attach(|py| {
            callback(py).map_err(|raised| {
                let message = raised.to_string();
                let earlier = self.0.lock().replace(raised);
                drop(earlier);
                Error::Vendor { call: "PyTorch", message }
            })
        })
    }

    /// What to raise for an op that ended with `error`.
    pub fn or(&self, py: Python<'_>, error: Error) -> PyErr {
        let raised = self.0.lock().take();
        raised.unwrap_or_else(|| exception(py, error))
    }
}
