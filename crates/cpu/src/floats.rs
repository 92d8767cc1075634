//! Slices whose float dtype is known only at run time.
//!
//! Kernels branch on the dtype once per vector. That branch is always predicted, and it lets one compiled
//! kernel serve every dtype and every mix of them. A kernel that memory does not hide can be compiled
//! for each dtype, as a [`TypedKernel`](crate::simd::TypedKernel).

use std::ops::Range;

use backfuse_core::DType;
use half::{bf16, f16};

/// A shared slice of f32, bf16 or f16.
#[derive(Clone, Copy)]
pub struct Floats<'a> {
    bytes: &'a [u8],
    dtype: DType,
}

/// An exclusive slice of f32, bf16 or f16.
pub struct FloatsMut<'a> {
    bytes: &'a mut [u8],
    dtype: DType,
}

/// log2 of a float dtype's size.
#[inline(always)]
fn shift(dtype: DType) -> usize {
    if dtype == DType::F32 { 2 } else { 1 }
}

impl<'a> Floats<'a> {
    /// Reads `bytes` as elements of the float dtype `dtype`.
    #[inline(always)]
    pub fn new(bytes: &'a [u8], dtype: DType) -> Self {
        Floats { bytes, dtype }
    }

    /// The element type.
    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The underlying bytes.
    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The number of elements.
    #[inline(always)]
    pub fn count(self) -> usize {
        self.bytes.len() >> shift(self.dtype)
    }

    /// The elements in `range`.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        let shift = shift(self.dtype);
        Floats { bytes: &self.bytes[range.start << shift..range.end << shift], ..self }
    }

    /// The first `len` elements, which must be of `dtype`. The compiler then knows both.
    #[inline(always)]
    pub fn fixed(self, dtype: DType, len: usize) -> Self {
        assert!(self.dtype == dtype);
        Floats { bytes: &self.bytes[..len << shift(dtype)], dtype }
    }

    /// The elements from `start` on.
    #[inline(always)]
    pub fn skip(self, start: usize) -> Self {
        Floats { bytes: &self.bytes[start << shift(self.dtype)..], ..self }
    }

    /// One element, widened.
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        match self.dtype {
            DType::F32 => f32::from_ne_bytes(self.bytes.as_chunks().0[index]),
            DType::Bf16 => bf16::from_ne_bytes(self.bytes.as_chunks().0[index]).to_f32(),
            _ => f16::from_ne_bytes(self.bytes.as_chunks().0[index]).to_f32(),
        }
    }
}

impl<'a> FloatsMut<'a> {
    /// Reads and writes `bytes` as elements of the float dtype `dtype`.
    #[inline(always)]
    pub fn new(bytes: &'a mut [u8], dtype: DType) -> Self {
        FloatsMut { bytes, dtype }
    }

    /// The same elements, to read.
    #[inline(always)]
    pub fn read(&self) -> Floats<'_> {
        Floats::new(self.bytes, self.dtype)
    }

    /// The underlying bytes.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// The elements in `range`.
    #[inline(always)]
    pub fn slice(&mut self, range: Range<usize>) -> FloatsMut<'_> {
        let shift = shift(self.dtype);
        FloatsMut::new(&mut self.bytes[range.start << shift..range.end << shift], self.dtype)
    }

    /// As [`Floats::fixed`].
    #[inline(always)]
    pub fn fixed(self, dtype: DType, len: usize) -> Self {
        assert!(self.dtype == dtype);
        FloatsMut { bytes: &mut self.bytes[..len << shift(dtype)], dtype }
    }

    /// The elements before `index`, and the rest.
    #[inline]
    pub fn split_at(self, index: usize) -> (Self, Self) {
        let (first, rest) = self.bytes.split_at_mut(index << shift(self.dtype));
        (FloatsMut::new(first, self.dtype), FloatsMut::new(rest, self.dtype))
    }

    /// Pieces of `len` elements; the last may be shorter.
    #[inline]
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = FloatsMut<'a>> {
        self.bytes
            .chunks_mut(len.max(1) << shift(self.dtype))
            .map(move |bytes| FloatsMut::new(bytes, self.dtype))
    }

    /// Rounds and stores one element.
    #[inline(always)]
    pub fn set(&mut self, index: usize, value: f32) {
        match self.dtype {
            DType::F32 => self.bytes.as_chunks_mut().0[index] = value.to_ne_bytes(),
            DType::Bf16 => self.bytes.as_chunks_mut().0[index] = bf16::from_f32(value).to_ne_bytes(),
            _ => self.bytes.as_chunks_mut().0[index] = f16::from_f32(value).to_ne_bytes(),
        }
    }
}

impl<'a> From<&'a [f32]> for Floats<'a> {
    #[inline(always)]
    fn from(values: &'a [f32]) -> Self {
        Floats::new(bytemuck::cast_slice(values), DType::F32)
    }
}

impl<'a> From<&'a mut [f32]> for FloatsMut<'a> {
    #[inline(always)]
    fn from(values: &'a mut [f32]) -> Self {
        FloatsMut::new(bytemuck::cast_slice_mut(values), DType::F32)
    }
}
