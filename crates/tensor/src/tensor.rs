//! The tensor type and its views.

use std::{fmt, sync::atomic::Ordering};

use backfuse_core::{DType, Error, Layout, Result};
use triomphe::Arc;

use crate::{
    Device, ForeignMemory, Lender,
    storage::{Memory, Storage},
};

/// A view of numbers on one device. Clones and views share the memory and its version counter.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) storage: Arc<Storage>,
    /// Always lies within the storage; `None` for the storage's own layout. Out of line, because moving
    /// shapes and strides around would be most of the cost of a small op.
    pub(crate) view: Option<Arc<Layout>>,
}

impl Tensor {
    /// A tensor over another library's memory, without a copy.
    pub fn from_foreign(memory: ForeignMemory, layout: Layout, dtype: DType) -> Result<Tensor> {
        let (device, bytes, address) = (memory.device, memory.bytes, memory.lender.address());
        if !address.is_multiple_of(dtype.size()) {
            let got = format_args!("at {address:#x}");
            return Err(Error::argument(
                "from_foreign",
                "memory",
                got,
                format_args!("it aligned for {dtype}"),
            ));
        }
        let whole = Layout::contiguous(&[bytes / dtype.size()])?;
        let storage = Storage {
            borrowed: true,
            made_in: 0,
            ..Storage::new(Memory::Foreign(memory), device, whole, dtype)
        };
        Tensor { storage: Arc::new(storage), view: None }.with_layout(layout)
    }

    /// The owner of its memory, if that is another library's.
    pub fn lender(&self) -> Option<&dyn Lender> {
        match &self.storage.memory {
            Memory::Foreign(memory) => Some(memory.lender.as_ref()),
            _ => None,
        }
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout().shape()
    }

    /// The distance between neighbours along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        self.layout().strides()
    }

    /// Shape, strides and offset.
    #[inline]
    pub fn layout(&self) -> &Layout {
        self.view.as_deref().unwrap_or(&self.storage.layout)
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.view.as_ref().map_or(self.storage.numel, |view| view.numel())
    }

    /// The bytes that the elements would take without gaps or repeats.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype().size()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.storage.dtype
    }

    /// Where the memory is.
    #[inline]
    pub fn device(&self) -> Device {
        self.storage.device
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.view.as_ref().is_none_or(|view| view.is_contiguous())
    }

    /// Whether two elements may share an address, as in a broadcast view.
    #[inline]
    pub fn may_overlap(&self) -> bool {
        self.view.as_ref().is_some_and(|view| view.may_overlap())
    }

    /// Whether the shape is this one.
    #[inline]
    pub fn has_shape(&self, shape: &[usize]) -> bool {
        // `==` on slices calls `memcmp`, which is slow for so few elements.
        self.shape().iter().eq(shape)
    }

    /// A count that every write through any view of this memory raises.
    #[inline]
    pub fn version(&self) -> u64 {
        self.storage.version.load(Ordering::Acquire)
    }

    /// Raises the version, for a write that backfuse does not see or has yet to make.
    #[inline]
    pub fn mark_written(&self) {
        self.storage.version.fetch_add(1, Ordering::AcqRel);
        self.note_use(true);
    }

    /// Whether both are views of one memory, or borrow memory that overlaps.
    #[inline]
    pub fn shares_storage(&self, other: &Tensor) -> bool {
        let starts_before_end = |first: &Storage, second: &Storage| {
            first.address() < second.address() + second.numel * second.dtype.size()
        };
        let (own, other) = (&self.storage, &other.storage);
        Arc::ptr_eq(own, other)
            || own.borrowed
                && other.borrowed
                && own.device == other.device
                && starts_before_end(own, other)
                && starts_before_end(other, own)
    }

    /// Whether a write to this tensor is possible and can be seen through nothing else.
    #[inline]
    pub fn is_exclusive(&self) -> bool {
        self.storage.is_unique() && !self.storage.borrowed && !self.may_overlap()
    }

    /// Whether the last axis is dense, and every run of it starts at a multiple of `elements` in memory.
    pub fn has_aligned_rows(&self, elements: usize) -> bool {
        let mut axes = self.layout().axes().rev();
        let first = self.storage.address() / self.dtype().size() + self.layout().offset();
        axes.next().is_none_or(|(len, stride)| len <= 1 || stride == 1)
            && first.is_multiple_of(elements)
            && axes.all(|(len, stride)| len <= 1 || stride.is_multiple_of(elements))
    }

    /// `len` positions of `axis`, from `start`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Tensor> {
        self.slice(axis, start, len, 1)
    }

    /// `len` positions of `axis`: `start`, `start + step` and so on.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Result<Tensor> {
        self.with_layout(self.layout().slice(axis, start, len, step)?)
    }

    /// Swaps two axes.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Tensor> {
        self.with_layout(self.layout().transpose(first, second)?)
    }

    /// Axis `i` of the result is axis `order[i]` of this tensor.
    pub fn permute(&self, order: &[usize]) -> Result<Tensor> {
        self.with_layout(self.layout().permute(order)?)
    }

    /// Repeats axes of length 1, and adds leading axes, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Tensor> {
        self.with_layout(self.layout().broadcast_to(shape)?)
    }

    /// The same elements in row-major order under another shape, or `None` if that needs a copy.
    pub fn try_view(&self, shape: &[usize]) -> Result<Option<Tensor>> {
        self.layout().view(shape)?.map(|layout| self.with_layout(layout)).transpose()
    }

    /// As [`Tensor::try_view`], where needing a copy is an error.
    pub fn view(&self, shape: &[usize]) -> Result<Tensor> {
        let needs_copy = || {
            Error::argument(
                "view",
                "input",
                format_args!("{self:?}"),
                format_args!("strides that allow {shape:?}"),
            )
        };
        self.try_view(shape)?.ok_or_else(needs_copy)
    }

    /// Any other view of the same memory.
    #[inline]
    pub fn with_layout(&self, layout: Layout) -> Result<Tensor> {
        let (span, room) = (layout.span(), self.storage.numel);
        if span > 0 && layout.offset() + span > room {
            let expected = format_args!("one within the storage's {room} elements");
            return Err(Error::argument("view", "layout", format_args!("{layout:?}"), expected));
        }
        Ok(Tensor {
            storage: self.storage.clone(),
            view: (layout != self.storage.layout).then(|| Arc::new(layout)),
        })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.dtype(), self.shape(), self.device())?;
        if !self.is_contiguous() {
            write!(f, " with strides {:?}", self.strides())?;
        }
        Ok(())
    }
}
