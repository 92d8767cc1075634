//! Where arrays come from.

use std::sync::Arc;

use backfuse_ascend::{Stream, launch::Number};
use backfuse_tensor::{Context, DType, Layout, Result, Scalar, Tensor};

use crate::{Array, Operand, array::Element, operators::Arange};

/// f32 counts exactly up to here, and an NPU's vector units have few instructions for integers.
const LARGEST_EXACT: usize = 1 << 24;

/// A context on an NPU. Its stream takes the operators, and its allocator gives their results and workspaces.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    /// The context.
    pub ctx: &'a Context,
    pub(crate) stream: &'a Arc<Stream>,
}

impl<'a> Queue<'a> {
    /// `stream` is the context's.
    pub fn new(ctx: &'a Context, stream: &'a Arc<Stream>) -> Queue<'a> {
        Queue { ctx, stream }
    }

    /// A view of `tensor`.
    pub fn array(self, tensor: &Tensor) -> Array<'a> {
        let element =
            if tensor.dtype() == DType::Bool { Element::Bool } else { Element::Number(tensor.dtype()) };
        Array { queue: self, memory: Ok(tensor.clone()), element, layout: tensor.layout().clone() }
    }

    /// Truth values from the host.
    pub fn upload(self, values: &[bool], shape: &[usize]) -> Result<Array<'a>> {
        Ok(self.array(&self.ctx.scope(|| Tensor::from_bools(values, shape, self.ctx.device()))?))
    }

    /// A view of `tensor`, if there is one.
    pub fn optional(self, tensor: Option<&Tensor>) -> Option<Array<'a>> {
        tensor.map(|tensor| self.array(tensor))
    }

    /// One f32.
    pub fn scalar(self, scalar: &Scalar) -> Array<'a> {
        match scalar {
            Scalar::Host(value) => self.constant(*value, DType::F32),
            Scalar::Device(tensor) => self.array(tensor).reshape(&[]),
        }
    }

    /// A dense array of unspecified content.
    pub fn empty(self, shape: &[usize], dtype: DType) -> Array<'a> {
        self.allocate(shape, Element::Number(dtype))
    }

    /// A dense array that `make` writes, unless it has no elements.
    pub fn produce(
        self,
        shape: &[usize],
        dtype: DType,
        make: impl FnOnce(&Array<'a>) -> Result<()>,
    ) -> Array<'a> {
        self.empty(shape, dtype).written_by(make)
    }

    /// In `dtype`. A number becomes an array with no axes.
    pub fn constant(self, value: impl Into<Operand<'a>>, dtype: DType) -> Array<'a> {
        match value.into() {
            Operand::Array(array) => array.cast(dtype),
            number => self.full(&[], number, dtype),
        }
    }

    /// A dense array with `value` everywhere.
    pub fn full(self, shape: &[usize], value: impl Into<Operand<'a>>, dtype: DType) -> Array<'a> {
        self.produce(shape, dtype, |out| out.assign(value))
    }

    /// 0, 1, 2 and so on, in [`Queue::counting_dtype`].
    pub fn counting(self, len: usize) -> Array<'a> {
        self.counting_in(len, Queue::counting_dtype(len))
    }

    /// The quickest dtype that holds every integer from 0 to `largest`.
    pub fn counting_dtype(largest: usize) -> DType {
        if largest <= LARGEST_EXACT { DType::F32 } else { DType::I64 }
    }

    pub(crate) fn counting_in(self, len: usize, dtype: DType) -> Array<'a> {
        self.produce(&[len], dtype, |out| Arange::run(self, Number::Integer(len as i64), out))
    }

    pub(crate) fn allocate(self, shape: &[usize], element: Element) -> Array<'a> {
        let allocate = |layout: &Layout| match element {
            Element::Number(dtype) => self.ctx.empty(shape, dtype),
            Element::Bool => self.bytes(layout.numel()),
        };
        match Layout::contiguous(shape) {
            Ok(layout) => Array { queue: self, memory: allocate(&layout), element, layout },
            Err(error) => self.allocate(&[], element).failed_if(Err(error)),
        }
    }

    pub(crate) fn workspace(self, bytes: usize) -> Result<(Tensor, u64)> {
        let tensor = self.bytes(bytes)?;
        tensor.storage_on_npu(self.stream).map(|address| (tensor, address))
    }

    fn bytes(self, count: usize) -> Result<Tensor> {
        self.ctx.empty(&[count.div_ceil(2)], DType::I16)
    }
}
