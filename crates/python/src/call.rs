//! One call of an op's forward: its arguments, and what becomes of its results.

use std::{any::Any, sync::Arc};

use backfuse_tensor::{Context, DType, Error, Result, Tensor};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    error::exception,
    memory::hand_over,
    place::{Ledger, Place},
    state::{Backward, State},
    torch::Torch,
};

pub struct Call<'py> {
    pub name: &'static str,
    pub place: Place<'py>,
    /// Those that can have a gradient come first.
    pub tensors: Vec<Option<Bound<'py, PyAny>>>,
    pub options: Bound<'py, PyDict>,
    pub needs: u32,
}

/// The results, the state, and the tensors that its backward must be given again.
pub type Outcome = (Vec<Py<PyAny>>, Option<State>, Vec<Py<PyAny>>);

/// What an op gives.
pub struct Done {
    results: Vec<Tensor>,
    kept: Kept,
}

enum Kept {
    Nothing,
    ForBackward(Backward),
    /// For later ops, as their option.
    Object(Arc<dyn Any + Send + Sync>),
}

impl Done {
    pub fn new(results: impl IntoIterator<Item = Tensor>) -> Done {
        Done { results: results.into_iter().collect(), kept: Kept::Nothing }
    }

    /// `backward` gets a gradient or `None` for each result, and gives the same for each input.
    pub fn with_backward<S: Send + Sync + 'static, const N: usize>(
        self,
        saved: S,
        backward: impl Fn(&Context, &S, &[Option<Tensor>]) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
    ) -> Done {
        let backward = move |ctx: &Context, upstream: &[_]| backward(ctx, &saved, upstream).map(Vec::from);
        Done { kept: Kept::ForBackward(Box::new(backward)), ..self }
    }

    /// As [`Done::with_backward`], for an op of which only the first result has a gradient.
    pub fn with_simple_backward<S: Send + Sync + 'static, const N: usize>(
        self,
        saved: S,
        backward: impl Fn(&Context, &S, &Tensor) -> Result<[Option<Tensor>; N]> + Send + Sync + 'static,
    ) -> Done {
        self.with_backward(saved, move |ctx, saved, upstream| match &upstream[0] {
            Some(upstream) => backward(ctx, saved, upstream),
            None => Ok([const { None }; N]),
        })
    }

    pub fn with_object(self, object: impl Any + Send + Sync) -> Done {
        Done { kept: Kept::Object(Arc::new(object)), ..self }
    }
}

impl<'py> Call<'py> {
    pub fn option<T: FromPyObjectOwned<'py>>(&self, name: &'static str) -> PyResult<T> {
        let value = self.options.as_any().get_item(name)?;
        value.extract().map_err(|cause: T::Error| {
            let (py, cause): (_, PyErr) = (value.py(), cause.into());
            let message =
                format!("{}: `{name}` is {:.80}: {}", self.name, format!("{value:?}"), cause.value(py));
            if cause.is_instance_of::<PyTypeError>(py) {
                PyTypeError::new_err(message)
            } else {
                PyValueError::new_err(message)
            }
        })
    }

    /// The one of `choices` that a string names.
    pub fn choice<T: Copy>(&self, name: &'static str, choices: &[(&str, T)]) -> PyResult<T> {
        let given: String = self.option(name)?;
        choices.iter().find(|(choice, _)| *choice == given).map(|&(_, value)| value).ok_or_else(|| {
            let known = Vec::from_iter(choices.iter().map(|(choice, _)| choice));
            self.refusal(name, format_args!("{given:?}"), format_args!("one of {known:?}"))
        })
    }

    pub fn dtype(&self, name: &'static str) -> PyResult<Option<DType>> {
        let Some(given) = self.option::<Option<Bound<'py, PyAny>>>(name)? else { return Ok(None) };
        let ours = Torch::get(given.py())?.our_dtype(&given);
        ours.map(Some).ok_or_else(|| self.refusal(name, &given, "a dtype that backfuse has"))
    }

    /// What an earlier op made, from the handle that carries its state.
    pub fn object<T: Any + Send + Sync>(&self, name: &'static str) -> PyResult<Option<Arc<T>>> {
        let Some(handle) = self.option::<Option<Bound<'py, PyAny>>>(name)? else { return Ok(None) };
        let state = handle.call_method0("untyped_storage")?.getattr_opt("state")?;
        let state =
            state.ok_or_else(|| self.refusal(name, "a copy", "the original"))?.cast_into::<State>()?;
        let object = state.get().object().and_then(|object| object.downcast().ok());
        object.map(Some).ok_or_else(|| self.refusal(name, "of another kind", std::any::type_name::<T>()))
    }

    pub fn refusal(
        &self,
        name: &'static str,
        got: impl std::fmt::Display,
        expected: impl std::fmt::Display,
    ) -> PyErr {
        exception(self.options.py(), Error::argument(self.name, name, got, expected))
    }

    pub fn needs<const N: usize>(&self) -> [bool; N] {
        std::array::from_fn(|index| self.needs >> index & 1 == 1)
    }

    /// Runs `op` on the tensors, which have these `names` in order. One that ends in `?` may be `None`, and `op` is
    /// given those apart from the others.
    pub fn run<const N: usize, const M: usize>(
        &self,
        names: &[&'static str],
        op: impl FnOnce(&Context, [&Tensor; N], [Option<&Tensor>; M]) -> Result<Done> + Send,
    ) -> PyResult<Outcome> {
        self.run_in(Arc::default(), names, op)
    }

    pub fn run_in<const N: usize, const M: usize>(
        &self,
        ledger: Arc<Ledger>,
        names: &[&'static str],
        op: impl FnOnce(&Context, [&Tensor; N], [Option<&Tensor>; M]) -> Result<Done> + Send,
    ) -> PyResult<Outcome> {
        let py = self.options.py();
        let borrow =
            |(index, name): (usize, &&'static str)| match (self.tensors.get(index), name.strip_suffix('?')) {
                (Some(Some(tensor)), bare) => {
                    ledger.loans.borrow(&self.place, [self.name, bare.unwrap_or(name)], tensor).map(Some)
                }
                (_, Some(_)) => Ok(None),
                _ => Err(PyTypeError::new_err(format!("{}: `{name}` is None, expected a tensor", self.name))),
            };
        let inputs = names.iter().enumerate().map(borrow).collect::<PyResult<Vec<_>>>()?;
        let of_kind = |is_optional| {
            inputs
                .iter()
                .zip(names)
                .filter(move |(_, name)| name.ends_with('?') == is_optional)
                .map(|it| it.0.as_ref())
        };
        let (mut required, mut optional) = (of_kind(false).flatten(), of_kind(true));
        let required = std::array::from_fn(|_| required.next().expect("a name for each"));
        let optional = std::array::from_fn(|_| optional.next().flatten());

        let done = self.place.run(&ledger, |ctx| op(ctx, required, optional));
        // Even after a failure, which may have come after a write.
        note_writes(py, &inputs)?;
        let Done { results, kept } = done?;
        let handed = results.iter().map(|result| hand_over(py, result)).collect::<PyResult<_>>()?;
        drop((results, inputs));
        Ok(match kept {
            Kept::Object(object) => (handed, Some(State::of_object(object)), Vec::new()),
            Kept::ForBackward(backward) if self.needs != 0 => {
                let loans = ledger.loans.outstanding();
                let saved = loans.iter().filter_map(|loan| loan.suspend()).collect();
                (handed, Some(State::of_backward(self.name, backward, &loans)), saved)
            }
            _ => (handed, None, Vec::new()),
        })
    }
}

/// Quicker than pyo3's conversion, which takes any sequence.
pub fn optional<'py>(items: &Bound<'py, PyTuple>) -> Vec<Option<Bound<'py, PyAny>>> {
    items.iter().map(|item| (!item.is_none()).then_some(item)).collect()
}

/// Raises PyTorch's version of each tensor that an op has written.
pub fn note_writes(py: Python<'_>, borrowed: &[Option<Tensor>]) -> PyResult<()> {
    for tensor in borrowed.iter().flatten().filter(|tensor| tensor.version() > 0) {
        Torch::get(py)?.increment_version.call1(py, (hand_over(py, tensor)?,))?;
    }
    Ok(())
}
