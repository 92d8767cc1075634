//! Arrays and their views.

use backfuse_ascend::{launch::View, raw::types::*};
use backfuse_tensor::{DType, Dims, Error, Layout, Result, Tensor, dims};

use crate::Queue;

/// Numbers or truth values on an NPU.
///
/// A step that fails gives an array that holds the error, and so does every step that reads it. The error comes
/// out where the result is written, so a formula needs no `?` of its own. Views and steps that have nothing to
/// do share their operand's memory.
#[derive(Clone)]
pub struct Array<'a> {
    pub(crate) queue: Queue<'a>,
    /// Only its storage counts.
    pub(crate) memory: Result<Tensor>,
    pub(crate) element: Element,
    pub(crate) layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Element {
    Number(DType),
    Bool,
}

impl Element {
    /// The vendor's dtype, and its size.
    pub fn raw(self) -> (aclDataType, usize) {
        let Element::Number(dtype) = self else { return (ACL_BOOL, 1) };
        let raw = match dtype {
            DType::F32 => ACL_FLOAT,
            DType::Bf16 => ACL_BF16,
            DType::F16 => ACL_FLOAT16,
            DType::I16 => ACL_INT16,
            DType::I32 => ACL_INT32,
            DType::I64 => ACL_INT64,
            DType::Bool => ACL_BOOL,
        };
        (raw, dtype.size())
    }
}

impl<'a> Array<'a> {
    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    /// Where it lives.
    pub fn queue(&self) -> Queue<'a> {
        self.queue
    }

    /// Of an array of numbers.
    pub fn dtype(&self) -> DType {
        let Element::Number(dtype) = self.element else { unreachable!("truth values have no dtype") };
        dtype
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// The tensor, of an array that still has the dtype that it was made with.
    pub fn into_tensor(self) -> Result<Tensor> {
        let tensor = self.memory?;
        assert_eq!(self.element, Element::Number(tensor.dtype()));
        tensor.with_layout(self.layout)
    }

    /// `len` positions of `axis`, from `start`.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Array<'a> {
        self.slice(axis, start, len, 1)
    }

    /// `len` positions of `axis`: `start`, `start + step` and so on.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Array<'a> {
        self.with_layout(self.layout.slice(axis, start, len, step))
    }

    /// Swaps two axes.
    pub fn transpose(&self, first: usize, second: usize) -> Array<'a> {
        self.with_layout(self.layout.transpose(first, second))
    }

    /// Repeats axes of length 1, and adds leading axes, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Array<'a> {
        self.with_layout(self.layout.broadcast_to(shape))
    }

    /// Undoes [`Array::broadcast_to`], but for the added axes. The vendor would otherwise write out the repeats.
    pub fn without_repeats(&self) -> Array<'a> {
        let shape = Dims::from_iter(
            self.layout.axes().map(|(len, stride)| if stride == 0 { len.min(1) } else { len }),
        );
        self.with_layout(Layout::strided(&shape, self.layout.strides(), self.layout.offset()))
    }

    /// The same elements in row-major order under another shape, copied if a view cannot have it.
    pub fn reshape(&self, shape: &[usize]) -> Array<'a> {
        match self.layout.view(shape).transpose() {
            Some(layout) => self.with_layout(layout),
            None => self.copy().reshape(shape),
        }
    }

    /// As `[numel]`.
    pub fn flat(&self) -> Array<'a> {
        self.reshape(&[self.numel()])
    }

    /// As `[numel, 1]`.
    pub fn column(&self) -> Array<'a> {
        self.reshape(&[self.numel(), 1])
    }

    /// In row-major order with no gaps, and with the strides of that order on axes of length 1 too. From those,
    /// some operators guess whether a matrix is transposed.
    pub fn dense(&self) -> Array<'a> {
        if self.is_dense() { self.reshape(self.shape()) } else { self.copy() }
    }

    /// The same bytes as i32, of an array of 32 or 64 bits. The latter gains an axis with its low and high half.
    pub fn words(&self) -> Array<'a> {
        match self.element.raw().1 {
            4.. => self.reinterpreted(Element::Number(DType::I32)),
            _ => self.with_layout(Err(Error::argument("aclnn", "array", "narrower", "32 or 64 bits"))),
        }
    }

    pub(crate) fn reinterpreted(&self, element: Element) -> Array<'a> {
        let (ratio, mut shape) = (self.element.raw().1 / element.raw().1, dims(self.shape()));
        let mut strides = Dims::from_iter(self.layout.strides().iter().map(|stride| stride * ratio));
        if ratio > 1 {
            shape.push(ratio);
            strides.push(1);
        }
        Array { element, ..self.with_layout(Layout::strided(&shape, &strides, self.layout.offset() * ratio)) }
    }

    pub(crate) fn is_16_bit(&self) -> bool {
        matches!(self.element, Element::Number(DType::Bf16 | DType::F16))
    }

    pub(crate) fn last_axis(&self) -> usize {
        self.shape().len().saturating_sub(1)
    }

    /// Lets `make` write this fresh array. The vendor's operators differ on empty tensors, so they get none.
    pub(crate) fn written_by(self, make: impl FnOnce(&Array<'a>) -> Result<()>) -> Array<'a> {
        let outcome = if self.numel() == 0 { Ok(()) } else { make(&self) };
        self.failed_if(outcome)
    }

    /// This array, or the error of the operator that was to write it.
    pub fn failed_if(self, outcome: Result<()>) -> Array<'a> {
        Array { memory: self.memory.and_then(|memory| outcome.map(|()| memory)), ..self }
    }

    pub(crate) fn describe(&self, is_written: bool) -> Result<View<'_>> {
        let tensor = self.memory.as_ref().map_err(Clone::clone)?;
        if is_written {
            tensor.mark_written();
        }
        Ok(View {
            address: tensor.storage_on_npu(self.queue.stream)?,
            dtype: self.element.raw(),
            layout: &self.layout,
        })
    }

    fn with_layout(&self, layout: Result<Layout>) -> Array<'a> {
        match layout {
            Ok(layout) => Array { layout, memory: self.memory.clone(), ..*self },
            Err(error) => self.clone().failed_if(Err(error)),
        }
    }
}
