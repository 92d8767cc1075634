//! Noticing that a saved tensor has changed between forward and backward.
//!
//! candle counts no writes, and comparing every element would cost as much as most ops. A few elements spread over
//! the tensor show an optimiser's step or a `Var::set`, but can miss a write to a small part.

mod cuda;

use backfuse_tensor::{Backend, Context, DType, Result};

use crate::Array;

/// How many elements are compared.
const PLACES: usize = 64;

/// The end of the error's message.
pub const EXPECTED: &str = "it unchanged until backward, so call `Var::set` or the optimiser after that";

/// The bits of some of an array's elements.
pub struct Samples {
    /// In bytes, from the first element.
    offsets: [usize; PLACES],
    bits: Array,
}

impl Samples {
    pub fn take(ctx: &Context, array: &Array) -> Result<Samples> {
        let samples = Samples { offsets: offsets(array), bits: ctx.empty(&[PLACES], DType::I64)? };
        match ctx.backend() {
            _ if array.numel() == 0 => {}
            Backend::Cuda(stream) => cuda::launch(stream, &samples, array, false)?,
            _ => samples.bits.write()?.elements().copy_from_slice(&samples.read(array)?),
        }
        Ok(samples)
    }

    /// Whether `array` still has these bits. A card says yes, and reports a difference as it does a bad index.
    pub fn agree(&self, ctx: &Context, array: &Array) -> Result<bool> {
        match ctx.backend() {
            _ if array.numel() == 0 => Ok(true),
            Backend::Cuda(stream) => cuda::launch(stream, self, array, true).map(|()| true),
            _ => Ok(self.bits.read()?.elements::<i64>() == self.read(array)?),
        }
    }

    fn read(&self, array: &Array) -> Result<[i64; PLACES]> {
        let (reader, size) = (array.read()?, array.dtype().size());
        let join = |bytes: &[u8]| bytes.iter().fold(0, |bits, &byte| bits << 8 | i64::from(byte));
        Ok(self.offsets.map(|offset| join(&reader.bytes()[offset..][..size])))
    }
}

/// Only the view's own elements count, since a cache may grow in the gaps between them.
fn offsets(array: &Array) -> [usize; PLACES] {
    let last = array.numel().saturating_sub(1);
    std::array::from_fn(|place| {
        let mut index = last / (PLACES - 1) * place + last % (PLACES - 1) * place / (PLACES - 1);
        let mut offset = 0;
        for (len, stride) in array.layout().axes().rev().filter(|&(len, _)| len > 1) {
            (offset, index) = (offset + index % len * stride, index / len);
        }
        offset * array.dtype().size()
    })
}
