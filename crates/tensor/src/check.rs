//! The argument checks that ops share.

use backfuse_core::{DType, Error, Result};
use backfuse_cpu::simd::Level;
use tracing::span::EnteredSpan;

use crate::{Context, Device, Tensor};

/// One call of an op: a tracing span, and checks whose errors name the op and the argument.
pub struct Check {
    op: &'static str,
    device: Device,
    _span: Option<Box<EnteredSpan>>,
}

impl Context {
    /// Starts a call of `op`, whose main input is `subject`. Keep the result until the call ends.
    #[inline]
    pub fn begin(&self, op: &'static str, subject: &Tensor) -> Check {
        let span = tracing::span_enabled!(tracing::Level::DEBUG).then(|| self.enter_span(op, subject));
        Check { op, device: self.device(), _span: span }
    }

    #[cold]
    fn enter_span(&self, op: &'static str, subject: &Tensor) -> Box<EnteredSpan> {
        let (device, dtype, shape) = (self.device(), subject.dtype(), subject.shape());
        // An accelerator's launch records the kernel.
        let kernel = (device == Device::Cpu).then(|| Level::current().name());
        Box::new(tracing::debug_span!("op", op, %device, %dtype, ?shape, kernel).entered())
    }
}

impl Check {
    /// The op's name.
    pub fn op(&self) -> &'static str {
        self.op
    }

    /// Requires a float tensor on the context's device.
    #[inline]
    pub fn float(&self, argument: &'static str, tensor: &Tensor) -> Result<()> {
        self.require(tensor.dtype().is_float(), argument, tensor, "f32, bf16 or f16")
    }

    /// Requires an i32 or i64 tensor on the context's device.
    pub fn indices(&self, argument: &'static str, tensor: &Tensor) -> Result<()> {
        self.require(matches!(tensor.dtype(), DType::I32 | DType::I64), argument, tensor, "i32 or i64")
    }

    /// Requires a tensor of `dtype` on the context's device.
    #[inline]
    pub fn dtype(&self, argument: &'static str, tensor: &Tensor, dtype: DType) -> Result<()> {
        self.require(tensor.dtype() == dtype, argument, tensor, dtype)
    }

    /// Requires a tensor of `shape` on the context's device.
    #[inline]
    pub fn shape(&self, argument: &'static str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        self.require(tensor.has_shape(shape), argument, tensor, format_args!("shape {shape:?}"))
    }

    /// Requires the shape and dtype of `model`, on the context's device.
    pub fn like(&self, argument: &'static str, tensor: &Tensor, model: &Tensor) -> Result<()> {
        self.shape(argument, tensor, model.shape())?;
        self.dtype(argument, tensor, model.dtype())
    }

    /// Requires a tensor whose elements each have an address of their own.
    #[inline]
    pub fn writable(&self, argument: &'static str, tensor: &Tensor) -> Result<()> {
        self.require(!tensor.may_overlap(), argument, tensor, "a tensor whose elements do not overlap")
    }

    /// Requires `N` axes, and returns their lengths.
    pub fn axes<const N: usize>(
        &self,
        argument: &'static str,
        tensor: &Tensor,
        names: &str,
    ) -> Result<[usize; N]> {
        tensor.shape().try_into().map_err(|_| Error::shape(self.op, argument, tensor.shape(), names))
    }

    /// Requires at least one axis, and returns the other axes and the last one's length.
    pub fn last_axis<'a>(&self, argument: &'static str, tensor: &'a Tensor) -> Result<(&'a [usize], usize)> {
        let split = tensor.shape().split_last().map(|(&last, others)| (others, last));
        split.ok_or_else(|| Error::shape(self.op, argument, &[], "at least one axis"))
    }

    /// Requires `holds` of a tensor, and that it is on the context's device.
    #[inline]
    pub fn require(
        &self,
        holds: bool,
        argument: &'static str,
        tensor: &Tensor,
        expected: impl std::fmt::Display,
    ) -> Result<()> {
        if holds && tensor.device() == self.device {
            Ok(())
        } else {
            Err(self.refusal(argument, tensor, &expected))
        }
    }

    #[cold]
    fn refusal(&self, argument: &'static str, tensor: &Tensor, expected: &dyn std::fmt::Display) -> Error {
        match tensor.device() == self.device {
            true => Error::argument(self.op, argument, format_args!("{tensor:?}"), expected),
            false => Error::argument(self.op, argument, format_args!("on {}", tensor.device()), self.device),
        }
    }

    /// Requires `holds` of an option.
    pub fn option(
        &self,
        holds: bool,
        argument: &'static str,
        got: impl std::fmt::Display,
        expected: impl std::fmt::Display,
    ) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::argument(self.op, argument, got, expected)) }
    }
}
