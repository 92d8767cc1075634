//! Where a tensor's elements lie in its storage.

use smallvec::SmallVec;

use crate::{Error, Result};

/// One number per axis.
pub type Dims = SmallVec<usize, 4>;

/// As `Dims::from_slice`, without its call to `memcpy`, which shows in the cost of a small op.
#[inline(always)]
pub fn dims(values: &[usize]) -> Dims {
    dims_from(values.len(), |axis| values[axis])
}

#[inline(always)]
fn dims_from(rank: usize, value: impl Fn(usize) -> usize) -> Dims {
    let padded = |axis| if axis < rank { value(axis) } else { 0 };
    match rank {
        ..=4 => {
            let mut dims = Dims::inline([padded(0), padded(1), padded(2), padded(3)]);
            dims.truncate(rank);
            dims
        }
        _ => (0..rank).map(value).collect(),
    }
}

/// The most axes a tensor may have.
pub const MAX_RANK: usize = 8;

/// Leaves room to turn any element count into bytes without overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

/// Shape, strides and offset, all counted in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: Dims,
    strides: Dims,
    offset: usize,
}

impl Layout {
    /// Row-major order with no gaps.
    #[inline(always)]
    pub fn contiguous(shape: &[usize]) -> Result<Layout> {
        check_size(shape)?;
        let stride = |axis: usize| shape[axis + 1..].iter().map(|&len| len.max(1)).product();
        Ok(Layout { shape: dims(shape), strides: dims_from(shape.len(), stride), offset: 0 })
    }

    /// The number of elements of a tensor of this shape, if one may have it.
    #[inline]
    pub fn count(shape: &[usize]) -> Result<usize> {
        check_size(shape).map(|()| shape.iter().product())
    }

    /// Any strides, starting at `offset`.
    pub fn strided(shape: &[usize], strides: &[usize], offset: usize) -> Result<Layout> {
        check_size(shape)?;
        let end = shape.iter().zip(strides).try_fold(offset, |end, (&len, &stride)| {
            end.checked_add(len.max(1).checked_mul(stride)?).filter(|&end| end <= MAX_ELEMENTS)
        });
        if strides.len() != shape.len() || end.is_none() || offset > MAX_ELEMENTS {
            let expected = format_args!("one stride per axis of {shape:?}, within addressable memory");
            return Err(Error::argument("view", "strides", format_args!("{strides:?}"), expected));
        }
        Ok(Layout { shape: shape.into(), strides: strides.into(), offset })
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The distance between neighbours along each axis.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The position of the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The distance from the first element to just past the last.
    #[inline]
    pub fn span(&self) -> usize {
        self.axes().try_fold(1, |span, (len, stride)| Some(span + len.checked_sub(1)? * stride)).unwrap_or(0)
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut next = 1;
        let dense = self.axes().rev().all(|(len, stride)| {
            let fits = len == 1 || stride == next;
            next *= len;
            fits
        });
        dense || self.numel() == 0
    }

    /// Whether two elements may share an address, as in a broadcast view.
    #[inline]
    pub fn may_overlap(&self) -> bool {
        if self.is_contiguous() {
            return false;
        }
        let mut axes: SmallVec<_, 4> = self.axes().filter(|&(len, _)| len > 1).collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let mut span = 1;
        axes.into_iter().any(|(len, stride)| {
            let overlaps = stride < span;
            span += (len - 1) * stride;
            overlaps
        })
    }

    /// `len` positions of `axis`: `start`, `start + step` and so on.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Result<Layout> {
        let size = *self.shape.get(axis).ok_or_else(|| self.bad_axis("slice", axis))?;
        let end = match len {
            0 => start,
            _ => start.saturating_add((len - 1).saturating_mul(step)).saturating_add(1),
        };
        if step == 0 || end > size {
            let got = format_args!("{len} positions from {start} in steps of {step}");
            return Err(Error::argument(
                "slice",
                "range",
                got,
                format_args!("steps above 0, within 0..{size}"),
            ));
        }
        let mut sliced = self.clone();
        sliced.shape[axis] = len;
        // No storage bounds an empty view, whose offset could grow until it overflowed.
        if !sliced.shape.contains(&0) {
            sliced.offset += start * self.strides[axis];
        }
        if len > 1 {
            sliced.strides[axis] *= step;
        }
        Ok(sliced)
    }

    /// Swaps two axes.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Layout> {
        if first.max(second) >= self.shape.len() {
            return Err(self.bad_axis("transpose", first.max(second)));
        }
        let mut swapped = self.clone();
        swapped.shape.swap(first, second);
        swapped.strides.swap(first, second);
        Ok(swapped)
    }

    /// Axis `i` of the result is axis `order[i]` of this layout.
    pub fn permute(&self, order: &[usize]) -> Result<Layout> {
        let rank = self.shape.len();
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            let expected = format_args!("each of 0..{rank} once");
            return Err(Error::argument("permute", "order", format_args!("{order:?}"), expected));
        }
        let pick = |dims: &Dims| order.iter().map(|&axis| dims[axis]).collect();
        Ok(Layout { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset })
    }

    /// Repeats axes of length 1, and adds leading axes, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Layout> {
        check_size(shape)?;
        if broadcast_shapes(&self.shape, shape).as_deref() != Some(shape) {
            return Err(Error::shape(
                "broadcast",
                "input",
                &self.shape,
                format_args!("one that broadcasts to {shape:?}"),
            ));
        }
        let mut strides = Dims::from_iter(std::iter::repeat_n(0, shape.len() - self.shape.len()));
        strides.extend(self.axes().map(|(len, stride)| if len == 1 { 0 } else { stride }));
        Ok(Layout { shape: shape.into(), strides, offset: self.offset })
    }

    /// The same elements in row-major order under another shape, or `None` if that needs a copy.
    pub fn view(&self, shape: &[usize]) -> Result<Option<Layout>> {
        let mut viewed = Layout { offset: self.offset, ..Layout::contiguous(shape)? };
        if viewed.numel() != self.numel() {
            let expected = format_args!("one with the {} elements of {shape:?}", viewed.numel());
            return Err(Error::shape("reshape", "input", &self.shape, expected));
        }
        if self.is_contiguous() {
            return Ok(Some(viewed));
        }
        // From the inside out, each new axis is cut from a run of old axes with one constant stride.
        let mut old = self.axes().rev().filter(|&(len, _)| len != 1);
        let (mut run_len, mut run_stride) = (1, 1);
        for (&len, stride) in shape.iter().zip(&mut viewed.strides).rev() {
            while run_len % len != 0 {
                match old.next() {
                    Some(axis) if run_len == 1 => (run_len, run_stride) = axis,
                    Some((outer, outer_stride)) if outer_stride == run_len * run_stride => run_len *= outer,
                    _ => return Ok(None),
                }
            }
            *stride = run_stride;
            (run_len, run_stride) = (run_len / len, run_stride * len);
        }
        Ok(Some(viewed))
    }

    /// Length and stride of each axis.
    #[inline]
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn bad_axis(&self, op: &'static str, axis: usize) -> Error {
        Error::argument(op, "axis", axis, format_args!("an axis of shape {:?}", self.shape))
    }
}

/// The shape that both shapes broadcast to, by NumPy's rule.
pub fn broadcast_shapes(first: &[usize], second: &[usize]) -> Option<Dims> {
    let (long, short) = if first.len() >= second.len() { (first, second) } else { (second, first) };
    let mut shape = Dims::from(long);
    for (len, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *len == 1 {
            *len = other;
        } else if other != 1 && other != *len {
            return None;
        }
    }
    Some(shape)
}

#[inline]
fn check_size(shape: &[usize]) -> Result<()> {
    let elements = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len.max(1)));
    if shape.len() > MAX_RANK || elements > MAX_ELEMENTS {
        let expected = format_args!("at most {MAX_RANK} axes and {MAX_ELEMENTS} elements");
        return Err(Error::argument("tensor", "shape", format_args!("{shape:?}"), expected));
    }
    Ok(())
}
