//! The one error type.

use std::fmt::Display;

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with what the caller needs to put it right.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// An argument has the wrong shape, dtype, device or value.
    #[error("{op}: `{argument}` is {got}, expected {expected}")]
    Argument { op: &'static str, argument: &'static str, got: String, expected: String },

    /// A target or a token id is out of range.
    #[error("{op}: row {row} has index {value}, expected one in 0..{limit}")]
    Index { op: &'static str, row: usize, value: i64, limit: usize },

    /// An allocation failed. The device stays usable.
    #[error("out of memory on {device}: could not allocate {bytes} bytes")]
    OutOfMemory { device: String, bytes: usize },

    /// A tensor that the gradient depends on was overwritten.
    #[error(
        "{op}: a tensor of shape {shape:?} that its gradient depends on was modified in place \
         (version {expected} then, {found} now); write to a copy instead"
    )]
    Modified { op: &'static str, shape: Vec<usize>, expected: u64, found: u64 },

    /// Backward reached a part of the graph that an earlier backward freed.
    #[error("{op}: an earlier backward freed this graph; set `retain_graph` on that call to run another")]
    GraphFreed { op: &'static str },

    /// Backward reached an op whose stored gradient was scaled in place.
    #[error(
        "{op}: an earlier backward scaled its stored gradient in place; turn `in_place` off to run another"
    )]
    Spent { op: &'static str },

    /// An op without a gradient was given a tracked input.
    #[error("{op} has no backward, but an input needs a gradient; detach it or use `no_grad`")]
    NoBackward { op: &'static str },

    /// A write to host memory met another access to it.
    #[error("a tensor's memory is being written by one caller while another uses it")]
    InUse,

    /// A device or one of its libraries is missing or unusable.
    #[error("{device} is not available: {reason}")]
    Unavailable { device: String, reason: String },

    /// A vendor library reported a failure.
    #[error("{call} failed: {message}")]
    Vendor { call: &'static str, message: String },
}

impl Error {
    /// An [`Error::Argument`].
    #[cold]
    pub fn argument(
        op: &'static str,
        argument: &'static str,
        got: impl Display,
        expected: impl Display,
    ) -> Self {
        Error::Argument { op, argument, got: got.to_string(), expected: expected.to_string() }
    }

    /// An [`Error::Argument`] for a tensor of the wrong shape.
    #[cold]
    pub fn shape(op: &'static str, argument: &'static str, got: &[usize], expected: impl Display) -> Self {
        Error::argument(op, argument, format_args!("of shape {got:?}"), expected)
    }

    /// An [`Error::Unavailable`].
    #[cold]
    pub fn unavailable(device: impl Display, reason: impl Display) -> Self {
        Error::Unavailable { device: device.to_string(), reason: reason.to_string() }
    }
}
