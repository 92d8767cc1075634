//! Rounding to integers.

mod ascend;
mod cpu;
pub mod cuda;

use backfuse_aclnn::Queue;
use backfuse_tensor::{Backend, Context, DType, Error, Result, Tensor};

use crate::arrange::aligned_flat;

const OP: &str = "round_to_integers";

/// The nearest integers, ties to even, as i16, i32 or i64. A NaN, or a number that `dtype` cannot hold, is an
/// error; an accelerator reports it as it does a bad index.
pub fn round_to_integers(ctx: &Context, input: &Tensor, dtype: DType) -> Result<Tensor> {
    let check = ctx.begin(OP, input);
    check.float("input", input)?;
    check.option(dtype.is_integer(), "dtype", dtype, "i16, i32 or i64")?;
    let (out, input) = (ctx.empty(input.shape(), dtype)?, aligned_flat(ctx, input)?);
    match ctx.backend() {
        Backend::Cpu => cpu::run(&input, &out)?,
        Backend::Cuda(stream) => cuda::run(stream, &input, &out)?,
        Backend::Ascend(stream) => ascend::run(Queue::new(ctx, stream), &input, &out)?,
    }
    Ok(out)
}

/// From an element's position, its bits as an f32, and the bits of the dtype that it does not fit.
fn refusal(op: &'static str, position: usize, value: i64, bits: usize) -> Error {
    let got = format_args!("{} at element {position}", f32::from_bits(value as u32));
    Error::argument(op, "input", got, format_args!("numbers that round into i{bits}"))
}
