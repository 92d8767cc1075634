//! Copies, casts, and writes to an array that exists.

use backfuse_ascend::launch::Number;
use backfuse_tensor::{DType, Result};

use crate::{
    Array, Operand,
    array::Element,
    operators::{Cast, InplaceAdd, InplaceCopy, InplaceFillScalar, InplaceMaskedFillScalar, InplaceMul},
};

impl<'a> Array<'a> {
    /// A dense array of its own.
    pub fn copy(&self) -> Array<'a> {
        self.queue.allocate(self.shape(), self.element).written_by(|out| out.assign(self))
    }

    /// In `dtype`. Floats are rounded to the nearest, and truth values become 0 and 1.
    pub fn cast(&self, dtype: DType) -> Array<'a> {
        if self.element == Element::Number(dtype) {
            return self.clone();
        }
        // The vendor casts only dense truth values.
        let input = if self.element == Element::Bool { &self.dense() } else { self };
        self.queue.produce(self.shape(), dtype, |out| Cast::run(self.queue, input, dtype, out))
    }

    /// Floats in f32 and integers in i64, in which all arithmetic is done.
    pub fn wide(&self) -> Array<'a> {
        match self.element {
            Element::Number(dtype) => self.cast(if dtype.is_float() { DType::F32 } else { DType::I64 }),
            Element::Bool => self.clone(),
        }
    }

    /// The nearest values of `dtype`, in f32.
    pub fn rounded(&self, dtype: DType) -> Array<'a> {
        self.cast(dtype).wide()
    }

    /// Overwrites this array with `value`, broadcast to it and rounded to its dtype.
    pub fn assign(&self, value: impl Into<Operand<'a>>) -> Result<()> {
        let value = value.into();
        self.update(|queue| match value {
            Operand::Number(number) => InplaceFillScalar::run(queue, self, number),
            Operand::Array(value) if value.element == self.element => {
                InplaceCopy::run(queue, self, &value.without_repeats())
            }
            Operand::Array(value) if self.is_dense() && value.is_dense() && value.shape() == self.shape() => {
                Cast::run(queue, &value, self.dtype(), self)
            }
            Operand::Array(value) => self.assign(value.without_repeats().cast(self.dtype())),
        })
    }

    /// Lets `make` write this array, by way of another if this one has gaps. Some operators take no such output.
    pub fn write_with(&self, make: impl FnOnce(&Array<'a>) -> Result<()>) -> Result<()> {
        match self.is_dense() {
            true => self.update(|_| make(&self.dense())),
            false => self.assign(self.queue.produce(self.shape(), self.dtype(), make)),
        }
    }

    /// `self += addend`, rounded once.
    pub fn add_assign(&self, addend: &Array<'a>) -> Result<()> {
        match self.in_own_dtype(addend) {
            Some(addend) => self.update(|queue| InplaceAdd::run(queue, self, &addend)),
            None => self.assign(self + addend),
        }
    }

    /// `self *= factor`, rounded once.
    pub fn mul_assign(&self, factor: &Array<'a>) -> Result<()> {
        match self.in_own_dtype(factor) {
            Some(factor) => self.update(|queue| InplaceMul::run(queue, self, &factor)),
            None => self.assign(self * factor),
        }
    }

    /// Overwrites the elements where `mask`, which is broadcast to them, is true.
    pub fn fill_where(&self, mask: &Array<'a>, value: f32) -> Result<()> {
        self.update(|queue| InplaceMaskedFillScalar::run(queue, self, mask, Number::Float(value)))
    }

    /// `other` in this array's dtype, if that holds it exactly.
    fn in_own_dtype(&self, other: &Array<'a>) -> Option<Array<'a>> {
        (!self.is_16_bit() || other.element == self.element)
            .then(|| other.without_repeats().cast(self.dtype()))
    }

    pub(crate) fn update(&self, write: impl FnOnce(crate::Queue<'a>) -> Result<()>) -> Result<()> {
        if self.numel() == 0 { self.memory.clone().map(drop) } else { write(self.queue) }
    }
}
