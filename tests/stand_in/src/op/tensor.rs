//! Views of device memory, as an operator's arguments describe them.

use std::ops::Deref;
use std::sync::Arc;

use super::DType;
use super::shape::{MAX_RANK, broadcast_shapes, extent};
use crate::error::{Result, require};
use crate::runtime::block::{Block, Region};

/// A snapshot of a descriptor. Its values can be read only in a kernel.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// The parameter's name, for messages.
    pub name: &'static str,
    view: Arc<View>,
}

#[derive(Debug)]
struct View {
    dtype: DType,
    /// The shape and then the strides, in one allocation: millions of views may be queued.
    dims: Box<[usize]>,
    /// `None` only if the view is empty.
    block: Option<Arc<Block>>,
    /// The first element's place in the block, in bytes.
    start: usize,
}

/// A tensor that the operator writes, and may also read.
#[derive(Clone, Debug)]
pub struct Out(pub(super) Tensor);

impl Deref for Out {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl Tensor {
    /// The caller has checked that the view lies inside the block.
    pub(super) fn new(dtype: DType, dims: Box<[usize]>, block: Option<Arc<Block>>, start: usize) -> Self {
        Self { name: "tensor", view: Arc::new(View { dtype, dims, block, start }) }
    }

    pub(super) fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    pub fn rank(&self) -> usize {
        self.view.dims.len() / 2
    }

    pub fn shape(&self) -> &[usize] {
        &self.view.dims[..self.rank()]
    }

    pub fn strides(&self) -> &[usize] {
        &self.view.dims[self.rank()..]
    }

    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size and stride of each axis that has more than one step, innermost first.
    pub(super) fn moving_axes(&self) -> impl Iterator<Item = (usize, usize)> {
        let axes = self.shape().iter().copied().zip(self.strides().iter().copied());
        axes.rev().filter(|&(size, _)| size > 1)
    }

    pub fn is_contiguous(&self) -> bool {
        let dense =
            self.moving_axes().try_fold(1, |step, (size, stride)| (stride == step).then(|| step * size));
        dense.is_some() || self.numel() == 0
    }

    /// Whether some axis steps to a place inside what the axes with shorter strides cover.
    pub(super) fn has_overlapping_elements(&self) -> bool {
        let mut axes: Vec<_> = self.moving_axes().collect();
        axes.sort_by_key(|&(_, stride)| stride);
        let grow =
            |span, (size, stride): (usize, usize)| (stride >= span).then(|| span + (size - 1) * stride);
        self.numel() > 0 && axes.into_iter().try_fold(1, grow).is_none()
    }

    /// The bytes from the first element to the last, unless there are none.
    pub(super) fn region(&self) -> Option<Region> {
        let size = extent(self.shape(), self.strides()).filter(|&count| count > 0)? * self.dtype().size();
        Some(Region { block: self.view.block.clone()?, range: self.view.start..self.view.start + size })
    }

    /// Whether both are the same elements in the same order.
    pub fn is_same_view(&self, other: &Self) -> bool {
        let place = |tensor: &Self| tensor.region().map(|region| region.block.address + region.range.start);
        (self.dtype(), self.shape(), place(self)) == (other.dtype(), other.shape(), place(other))
            && self.moving_axes().eq(other.moving_axes())
    }

    pub fn require_dtype(&self, allowed: &[DType]) -> Result {
        require!(allowed.contains(&self.dtype()), "{} is {:?}, not in {allowed:?}", self.name, self.dtype());
        Ok(())
    }

    pub fn require_shape(&self, shape: &[usize]) -> Result {
        require!(self.shape() == shape, "{} has shape {:?}, not {shape:?}", self.name, self.shape());
        Ok(())
    }

    /// Requires the dtype and shape of `other`.
    pub fn require_like(&self, other: &Self) -> Result {
        self.require_dtype(&[other.dtype()]).and_then(|()| self.require_shape(other.shape()))
    }

    /// The shape, which must have rank `N`.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        require!(self.rank() == N, "{} has shape {:?}, not rank {N}", self.name, self.shape());
        Ok(std::array::from_fn(|axis| self.shape()[axis]))
    }

    fn with_layout(&self, dims: Box<[usize]>, skipped: usize) -> Self {
        let start = self.view.start + skipped * self.dtype().size();
        Self::new(self.dtype(), dims, self.view.block.clone(), start).named(self.name)
    }

    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let fits = shape.len() <= MAX_RANK && broadcast_shapes(self.shape(), shape)? == shape;
        require!(fits, "{} of shape {:?} does not broadcast to {shape:?}", self.name, self.shape());
        let added = std::iter::repeat_n(0, shape.len() - self.rank());
        let kept =
            self.shape().iter().zip(self.strides()).map(|(&size, &step)| if size == 1 { 0 } else { step });
        Ok(self.with_layout(shape.iter().copied().chain(added).chain(kept).collect(), 0))
    }

    /// The `len` steps of `axis` from `start` on.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let size = self.shape()[axis];
        let fits = start <= size && len <= size - start;
        require!(fits, "{len} from {start} on is out of range for axis {axis} of {}: {size}", self.name);
        let mut dims = self.view.dims.clone();
        dims[axis] = len;
        Ok(self.with_layout(dims, start * self.strides()[axis]))
    }

    /// The view whose axis `i` is our axis `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Self {
        assert!(order.len() == self.rank() && (0..order.len()).all(|axis| order.contains(&axis)));
        let reordered = [self.shape(), self.strides()].map(|dims| order.iter().map(|&axis| dims[axis]));
        self.with_layout(reordered.into_iter().flatten().collect(), 0)
    }
}

impl Out {
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        self.0.narrow(axis, start, len).map(Self)
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        Self(self.0.permute(order))
    }
}
