//! Tensors crossing between PyTorch and the op crates, without a copy.
//!
//! Whatever an op keeps for backward is handed back to PyTorch to save, so that its version checks, checkpointing and
//! offloading apply. It may come back at another address.

use std::{
    any::Any,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use backfuse_tensor::{DType, Device, Dims, Error, ForeignMemory, Layout, Lender, Tensor};
use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyRuntimeError, PyTypeError},
    intern,
    prelude::*,
    types::PyTuple,
};

use crate::{
    error::exception,
    place::Place,
    torch::{Torch, our_device},
};

/// Stands in for the null address of a tensor without elements.
const NOWHERE: usize = 256;

/// What a move must keep.
const ALIGNMENT: usize = 64;

const CHANGED: &str =
    "a tensor that was saved for backward came back freed, or with another shape, dtype or device";

/// The memory of one of PyTorch's tensors, from its first element to its last.
pub struct Loan {
    address: AtomicUsize,
    /// Absent between forward and backward. The layout is that tensor's.
    holder: Mutex<(Option<Py<PyAny>>, Layout)>,
    dtype: DType,
    /// If it came from the allocator: what gives its memory another shape.
    alias: Option<Py<PyAny>>,
}

impl Lender for Loan {
    fn address(&self) -> usize {
        self.address.load(Ordering::Relaxed)
    }
}

/// The loans of one call.
#[derive(Default)]
pub struct Loans(Mutex<Vec<Weak<Loan>>>);

impl Loans {
    pub fn add(&self, loan: Loan, device: Device) -> ForeignMemory {
        let bytes = loan.holder.lock().1.span() * loan.dtype.size();
        let loan = Arc::new(loan);
        self.0.lock().push(Arc::downgrade(&loan));
        // SAFETY: the loan holds the tensor that owns the memory, in every call that can reach it. PyTorch orders
        // the memory's reuse after the work on its current stream, and leaves races between threads to its user.
        unsafe { ForeignMemory::lent(device, bytes, loan) }
    }

    /// Those that something still uses.
    pub fn outstanding(&self) -> Vec<Arc<Loan>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Borrows the op's argument `name`.
    pub fn borrow(
        &self,
        place: &Place<'_>,
        [op, name]: [&'static str; 2],
        tensor: &Bound<'_, PyAny>,
    ) -> PyResult<Tensor> {
        let (py, torch) = (tensor.py(), Torch::get(tensor.py())?);
        if !tensor.is_instance(torch.tensor.bind(py))? {
            let got = tensor.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{op}: `{name}` is of type {got}, expected a tensor")));
        }
        let refusal =
            |got: &dyn std::fmt::Display, expected| exception(py, Error::argument(op, name, got, expected));
        let (dtype, device) = (tensor.getattr(intern!(py, "dtype"))?, tensor.getattr(intern!(py, "device"))?);
        let expected = "float32, bfloat16 or float16, or where it takes them int16, int32, int64 or bool";
        let dtype = torch.our_dtype(&dtype).ok_or_else(|| refusal(&dtype, expected))?;
        let device = if device.eq(&place.torch_device)? { place.device } else { our_device(&device)? };
        let (address, layout) = locate(tensor, dtype)?
            .ok_or_else(|| refusal(&"without plain memory of its own", "an ordinary dense tensor"))?;
        let memory = self.add(Loan::new(tensor.clone(), address, layout.clone(), dtype, None), device);
        Tensor::from_foreign(memory, layout, dtype).map_err(|error| exception(py, error))
    }
}

/// The first element's address, and the layout from there. A wrapper such as a `DTensor` has none, nor does a
/// parameter whose storage was freed, and a lazily negated view does not hold its values.
fn locate(tensor: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Option<(usize, Layout)>> {
    let py = tensor.py();
    let (address, layout) = (address_of(tensor)?, layout_of(tensor)?);
    let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let has_memory =
        address > offset * dtype.size() && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
    Ok((has_memory || layout.numel() == 0).then_some((address, layout)))
}

pub fn address_of(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

fn layout_of(tensor: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let py = tensor.py();
    let axes = |tuple: Bound<'_, PyAny>| -> PyResult<Dims> {
        tuple.cast::<PyTuple>()?.iter_borrowed().map(|len| len.extract::<usize>()).collect()
    };
    let (shape, strides) =
        (tensor.getattr(intern!(py, "shape"))?, tensor.call_method0(intern!(py, "stride"))?);
    Layout::strided(&axes(shape)?, &axes(strides)?, 0).map_err(|error| exception(py, error))
}

/// Whether both reach the same elements in the same order.
fn is_same(first: &Layout, second: &Layout) -> bool {
    let moves_alike =
        || first.axes().zip(second.strides()).all(|((len, own), &other)| len == 1 || own == other);
    first.shape() == second.shape()
        && (first.numel() == 0 || first.offset() == second.offset() && moves_alike())
}

/// PyTorch's tensor for a result. Equal results give one object, so that autograd sees that they are shared.
pub fn hand_over(py: Python<'_>, result: &Tensor) -> PyResult<Py<PyAny>> {
    let loan = result.lender().and_then(|lender| (lender as &dyn Any).downcast_ref::<Loan>());
    let (loan, layout) = (loan.expect("all memory is PyTorch's"), result.layout());
    let (whole, whole_layout) = loan.held(py);
    if is_same(layout, &whole_layout) {
        return Ok(whole.unbind());
    }
    let (shape, strides) = (PyTuple::new(py, layout.shape())?, PyTuple::new(py, layout.strides())?);
    // Neither kind is a view to autograd, which forbids writing to one that a custom function made.
    let view = match &loan.alias {
        Some(alias) => alias.call1(py, (whole, shape, strides, layout.offset()))?,
        // The caller's own tensor, whose version this must share.
        None => py
            .import("backfuse._devices")?
            .call_method1("alias", (whole, shape, strides, layout.offset()))?
            .unbind(),
    };
    if loan.alias.is_some() && layout.numel() == whole_layout.numel() {
        loan.hold(view.clone_ref(py), layout.clone());
    }
    Ok(view)
}

impl Loan {
    pub fn new(
        tensor: Bound<'_, PyAny>,
        address: usize,
        layout: Layout,
        dtype: DType,
        alias: Option<Py<PyAny>>,
    ) -> Loan {
        let address = AtomicUsize::new(if layout.numel() == 0 { NOWHERE } else { address });
        Loan { address, holder: Mutex::new((Some(tensor.unbind()), layout)), dtype, alias }
    }

    fn held<'py>(&self, py: Python<'py>) -> (Bound<'py, PyAny>, Layout) {
        let (tensor, layout) = &*self.holder.lock();
        (tensor.as_ref().expect("a call holds its tensors").bind(py).clone(), layout.clone())
    }

    fn hold(&self, tensor: Py<PyAny>, layout: Layout) {
        // Dropped after the lock, since freeing a tensor lets other threads run.
        let earlier = std::mem::replace(&mut *self.holder.lock(), (Some(tensor), layout));
        drop(earlier);
    }

    /// Gives the tensor up. No op may use the memory until [`Loan::renew`].
    pub fn suspend(&self) -> Option<Py<PyAny>> {
        self.holder.lock().0.take()
    }

    /// Takes what PyTorch gives for the tensor that it saved.
    pub fn renew<'py>(&self, place: &Place<'py>, given: &Bound<'py, PyAny>) -> PyResult<()> {
        let (py, layout) = (given.py(), self.holder.lock().1.clone());
        // Scratch gets a version of its own, since it may become a gradient that others then add to.
        let mut tensor =
            if self.alias.is_some() { given.getattr(intern!(py, "data"))? } else { given.clone() };
        let has_dtype = Torch::get(py)?.our_dtype(&given.getattr(intern!(py, "dtype"))?) == Some(self.dtype);
        if !(has_dtype && address_of(given)? == self.address() && is_same(&layout_of(given)?, &layout)) {
            let is_alike = has_dtype && given.getattr(intern!(py, "device"))?.eq(&place.torch_device)?;
            let found =
                locate(given, self.dtype)?.filter(|(_, found)| is_alike && found.shape() == layout.shape());
            let (address, found) = found.ok_or_else(|| PyRuntimeError::new_err(CHANGED))?;
            let alignment = |address: usize| (address | ALIGNMENT).trailing_zeros();
            if layout.numel() > 0 {
                if !is_same(&found, &layout) || alignment(address) < alignment(self.address()) {
                    tensor = place.relay(&tensor, &layout)?;
                }
                self.address.store(address_of(&tensor)?, Ordering::Relaxed);
            }
        }
        self.hold(tensor.unbind(), layout);
        Ok(())
    }
}
