//! What a forward leaves for its backward, or for later ops.

use std::{
    any::Any,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use backfuse_tensor::{Context, Result, Tensor};
use pyo3::{exceptions::PyRuntimeError, prelude::*, sync::MutexExt, types::PyTuple};

use crate::{
    call::{note_writes, optional},
    memory::{Loan, hand_over},
    place::{Ledger, Place},
};

/// From the results' gradients to the inputs'.
pub type Backward = Box<dyn Fn(&Context, &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

#[pyclass(frozen, module = "backfuse._native")]
pub struct State(Content);

enum Content {
    /// The lock keeps two threads from renewing the loans at once. One ends when a backward uses its memory up.
    Node(&'static str, Backward, Mutex<Vec<Weak<Loan>>>),
    Object(Arc<dyn Any + Send + Sync>),
}

impl State {
    /// `loans` are suspended.
    pub fn of_backward(op: &'static str, backward: Backward, loans: &[Arc<Loan>]) -> State {
        State(Content::Node(op, backward, Mutex::new(loans.iter().map(Arc::downgrade).collect())))
    }

    pub fn of_object(object: Arc<dyn Any + Send + Sync>) -> State {
        State(Content::Object(object))
    }

    pub fn object(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        match &self.0 {
            Content::Object(object) => Some(object.clone()),
            Content::Node(..) => None,
        }
    }
}

#[pymethods]
impl State {
    /// The inputs' gradients. `saved` is what forward gave, and `given` has a gradient or `None` for each of its
    /// results, and then the main gradient or `None`.
    fn backward<'py>(
        &self,
        place: Place<'py>,
        saved: Bound<'py, PyTuple>,
        given: Bound<'py, PyTuple>,
    ) -> PyResult<Vec<Option<Py<PyAny>>>> {
        let (py, ledger) = (place.torch_device.py(), Arc::<Ledger>::default());
        let Content::Node(op, backward, loans) = &self.0 else {
            return Err(PyRuntimeError::new_err("this state has no backward"));
        };
        let loans = loans.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        assert_eq!(saved.len(), loans.len(), "{op} was given back another number of saved tensors");
        let given = optional(&given);
        let run = || {
            for (loan, tensor) in loans.iter().zip(&saved) {
                loan.upgrade().map_or(Ok(()), |loan| loan.renew(&place, &tensor))?;
            }
            let borrow = |(index, tensor): (usize, &Option<Bound<'py, PyAny>>)| {
                let name = if index + 1 == given.len() { "main_grad" } else { "upstream" };
                tensor.as_ref().map(|tensor| ledger.loans.borrow(&place, [op, name], tensor)).transpose()
            };
            let given = given.iter().enumerate().map(borrow).collect::<PyResult<Vec<_>>>()?;
            let grads = place.run(&ledger, |ctx| backward(ctx, &given));
            note_writes(py, &given)?;
            grads?.iter().map(|grad| grad.as_ref().map(|grad| hand_over(py, grad)).transpose()).collect()
        };
        let grads = run();
        loans.iter().filter_map(Weak::upgrade).for_each(|loan| drop(loan.suspend()));
        grads
    }
}
