//! Failures and the vendor's codes for them.

pub type Status = i32;
pub type Result<T = ()> = std::result::Result<T, Error>;

pub const INVALID_PARAMETER: Status = 100_000;
pub const UNINITIALISED: Status = 100_001;
pub const REPEATED_INIT: Status = 100_002;
pub const INVALID_FILE: Status = 100_003;
pub const BAD_DEVICE: Status = 107_001;
pub const NO_CONTEXT: Status = 107_002;
pub const OTHER_CONTEXT: Status = 107_003;
pub const NULL_ARGUMENT: Status = 161_001;
pub const BAD_ARGUMENT: Status = 161_002;
pub const NOT_SUPPORTED: Status = 207_000;
pub const OUT_OF_MEMORY: Status = 207_001;
pub const NO_EVENTS_LEFT: Status = 207_007;
pub const INTERNAL: Status = 500_000;
pub const DEVICE_FAULT: Status = 507_015;
pub const DRIVER: Status = 507_899;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: Status,
    pub message: String,
    /// A bug in the caller, which is remembered in case it ignores the status.
    pub is_misuse: bool,
}

impl Error {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), is_misuse: false }
    }

    pub fn misuse(status: Status, message: impl Into<String>) -> Self {
        Self { is_misuse: true, ..Self::new(status, message) }
    }
}

/// Returns 161002 with a message. In a kernel, that becomes a device fault.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::error::Error::new($crate::error::BAD_ARGUMENT, format!($($message)+)))
    };
}

/// Refuses unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::error::refuse!($($message)+);
        }
    }};
}

/// Returns a misuse unless the condition holds.
macro_rules! rule {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            let message = format!($($message)+);
            return Err($crate::error::Error::misuse($crate::error::INVALID_PARAMETER, message));
        }
    };
}

pub(crate) use {refuse, require, rule};
