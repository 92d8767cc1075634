//! Moving a view's elements to and from dense row-major vectors.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use super::shape::MAX_RANK;
use super::{DType, Element, Out, Tensor};
use crate::error::{Result, require};

impl Tensor {
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        Ok(match self.dtype() {
            DType::F32 => self.gather(f32::to),
            // Only the conversion of whole slices uses the processor's instructions for F16.
            DType::F16 => self.gather(|x: f16| x).to_f32_vec().into_iter().map(f32::to).collect(),
            DType::BF16 => self.gather(bf16::to),
            DType::I8 => self.gather(i8::to),
            DType::U8 => self.gather(u8::to),
            DType::I16 => self.gather(i16::to),
            DType::I32 => self.gather(i32::to),
            DType::I64 => self.gather(i64::to),
            DType::Bool => self.read_bytes()?.into_iter().map(u8::to).collect(),
        })
    }

    /// The elements exactly as stored.
    pub fn read_bytes(&self) -> Result<Vec<u8>> {
        let bytes = match self.dtype().size() {
            1 => self.gather(|x: u8| x),
            2 => self.gather(|x: [u8; 2]| x).into_flattened(),
            4 => self.gather(|x: [u8; 4]| x).into_flattened(),
            _ => self.gather(|x: [u8; 8]| x).into_flattened(),
        };
        let valid = self.dtype() != DType::Bool || bytes.iter().fold(0, |bits, byte| bits | byte) <= 1;
        require!(valid, "{} holds a BOOL byte other than 0 and 1", self.name);
        Ok(bytes)
    }

    fn gather<S: Pod, T: Copy>(&self, convert: impl Fn(S) -> T) -> Vec<T> {
        let mut values = Vec::with_capacity(self.numel());
        self.for_each_run(|run: &mut [S], len, stride| match stride {
            0 => values.resize(values.len() + len, convert(run[0])),
            1 => values.extend(run.iter().map(|&x| convert(x))),
            _ => values.extend((0..len).map(|i| convert(run[i * stride]))),
        });
        values
    }

    /// Visits the longest evenly spaced runs in order, with the storage that each spans, its length and its stride.
    fn for_each_run<S: Pod>(&self, mut visit: impl FnMut(&mut [S], usize, usize)) {
        let Some(region) = self.region() else { return };
        let (mut axes, mut last) = ([(1, 1); MAX_RANK + 1], 0);
        for (size, stride) in self.moving_axes() {
            match axes[last] {
                (1, _) => axes[last] = (size, stride),
                (inner, step) if inner * step == stride => axes[last].0 *= size,
                _ => (axes[last + 1], last) = ((size, stride), last + 1),
            }
        }
        let (len, stride) = axes[0];
        region.block.access(region.range, |bytes| {
            let storage = cast_slice_mut(bytes);
            let (mut index, mut start) = ([0; MAX_RANK], 0);
            for _ in 0..self.numel() / len {
                visit(&mut storage[start..=start + (len - 1) * stride], len, stride);
                for (position, &(size, step)) in index.iter_mut().zip(&axes[1..=last]) {
                    (*position, start) = (*position + 1, start + step);
                    if *position < size {
                        break;
                    }
                    (*position, start) = (0, start - size * step);
                }
            }
        });
    }
}

impl Out {
    /// Writes every element, rounding floats to nearest even.
    pub fn write<T: Element>(&self, values: &[T]) -> Result {
        match self.dtype() {
            DType::F32 => self.scatter(values, T::to::<f32>),
            DType::F16 => {
                let floats: Vec<f32> = values.iter().map(|x| x.to()).collect();
                self.scatter(&Vec::<f16>::from_f32_slice(&floats), |x| x)
            }
            DType::BF16 => self.scatter(values, T::to::<bf16>),
            DType::I8 => self.scatter(values, T::to::<i8>),
            DType::U8 => self.scatter(values, T::to::<u8>),
            DType::I16 => self.scatter(values, T::to::<i16>),
            DType::I32 => self.scatter(values, T::to::<i32>),
            DType::I64 => self.scatter(values, T::to::<i64>),
            DType::Bool => self.scatter(values, |x| u8::from(x.to::<bool>())),
        }
    }

    pub fn write_bytes(&self, bytes: &[u8]) -> Result {
        match self.dtype().size() {
            1 => self.scatter(bytes, |x| x),
            2 => self.scatter(cast_slice(bytes), |x: [u8; 2]| x),
            4 => self.scatter(cast_slice(bytes), |x: [u8; 4]| x),
            _ => self.scatter(cast_slice(bytes), |x: [u8; 8]| x),
        }
    }

    /// Writes the values of `source`, which has as many, in our dtype. Within one dtype the bits are kept.
    pub fn copy_from(&self, source: &Tensor) -> Result {
        match source.dtype() {
            dtype if dtype == self.dtype() => self.write_bytes(&source.read_bytes()?),
            dtype if dtype.is_float() => self.write(&source.read::<f32>()?),
            _ => self.write(&source.read::<i64>()?),
        }
    }

    fn scatter<T: Copy, S: Pod>(&self, mut values: &[T], convert: impl Fn(T) -> S) -> Result {
        require!(
            values.len() == self.numel(),
            "{} values for {} of {:?}",
            values.len(),
            self.name,
            self.shape()
        );
        self.for_each_run(|run: &mut [S], len, stride| {
            let next;
            (next, values) = values.split_at(len);
            match stride {
                1 => run.iter_mut().zip(next).for_each(|(place, &x)| *place = convert(x)),
                _ => run.iter_mut().step_by(stride).zip(next).for_each(|(place, &x)| *place = convert(x)),
            }
        });
        Ok(())
    }
}
