//! `backfuse._native`: the op crates on PyTorch's tensors. It reaches PyTorch through Python alone, so one build
//! serves every version of it.

mod call;
mod distributed;
mod error;
mod memory;
mod openmp;
mod ops;
mod place;
mod state;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::path::PathBuf;

    use pyo3::{
        prelude::*,
        types::{PyDict, PyTuple},
    };

    #[pymodule_export]
    use crate::state::State;
    use crate::{
        call::{Call, Outcome, optional},
        place::Place,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the op of this name. Bit `i` of `needs` says that tensor `i` wants a gradient.
    #[pyfunction]
    fn forward<'py>(
        place: Place<'py>,
        name: &str,
        tensors: Bound<'py, PyTuple>,
        options: Bound<'py, PyDict>,
        needs: u32,
    ) -> PyResult<Outcome> {
        let (name, op) = crate::ops::find(name)?;
        op(&Call { name, place, tensors: optional(&tensors), options, needs })
    }

    /// Waits for the stream, and reports a bad index that the device has met.
    #[pyfunction]
    fn synchronize(place: Place<'_>) -> PyResult<()> {
        place.run(&Default::default(), |ctx| ctx.synchronize())
    }

    /// Says where pip's packages are, and which library PyTorch's OpenMP can be reached through.
    #[pyfunction]
    fn configure(sites: Vec<PathBuf>, torch_library: PathBuf) {
        backfuse_cuda::prefer_pip_sites(sites);
        crate::openmp::find_in(&torch_library);
    }
}
