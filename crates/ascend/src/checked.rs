//! From CANN's statuses to errors that carry its own message.

use std::ffi::CStr;

use backfuse_core::{Error, Result};
use parking_lot::Mutex;

use crate::raw::{
    functions::{HcclGetErrorString, aclGetRecentErrMsg},
    types::*,
};

/// Calls a [`crate::raw::Function`], and checks what it returns. It needs an `unsafe` block as the call would.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        use $crate::{checked::Outcome, raw::functions::$function};
        match $function.get() {
            Ok(function) => function($($argument),*).check($function.name),
            Err(missing) => Err(missing),
        }
    }};
}

pub(crate) use call;

/// What a C function returns.
pub trait Outcome {
    type Value;

    /// Must follow the call at once, on its thread.
    fn check(self, call: &'static str) -> Result<Self::Value>;
}

impl Outcome for aclError {
    type Value = ();

    #[inline]
    fn check(self, call: &'static str) -> Result<()> {
        if self == ACL_SUCCESS { Ok(()) } else { Err(failure(call, format!("status {self}"))) }
    }
}

impl Outcome for HcclResult {
    type Value = ();

    fn check(self, call: &'static str) -> Result<()> {
        if self == HCCL_SUCCESS {
            return Ok(());
        }
        // SAFETY: HCCL gives a static string for any status.
        let meaning = HcclGetErrorString.get().map(|describe| unsafe { text(describe(self)) });
        Err(failure(call, format!("status {} ({})", self.0, meaning.unwrap_or_default())))
    }
}

impl<T> Outcome for *const T {
    type Value = Self;

    #[inline]
    fn check(self, call: &'static str) -> Result<Self> {
        if self.is_null() { Err(failure(call, "it returned null".into())) } else { Ok(self) }
    }
}

impl<T> Outcome for *mut T {
    type Value = *const T;

    #[inline]
    fn check(self, call: &'static str) -> Result<*const T> {
        self.cast_const().check(call)
    }
}

#[cold]
fn failure(call: &'static str, status: String) -> Error {
    let recent = take_message();
    Error::Vendor { call, message: if recent.is_empty() { status } else { format!("{status}: {recent}") } }
}

/// This thread's. Taking it clears it, so that it cannot explain a later failure.
pub fn take_message() -> String {
    // SAFETY: the string is valid until this thread asks again.
    aclGetRecentErrMsg.get().map(|recent| unsafe { text(recent()) }).unwrap_or_default()
}

/// # Safety
/// `string` must be null or a C string.
pub unsafe fn text(string: *const Char) -> String {
    // SAFETY: the caller's promise.
    let string = if string.is_null() { c"" } else { unsafe { CStr::from_ptr(string.cast()) } };
    string.to_string_lossy().trim().into()
}

/// The first failure in a `drop`, which has nobody to tell.
static DEFERRED: Mutex<Option<Error>> = Mutex::new(None);

/// Keeps a failure for the next [`take_deferred`].
pub fn defer(outcome: Result<()>) {
    if let Err(error) = outcome {
        DEFERRED.lock().get_or_insert(error);
    }
}

pub fn take_deferred() -> Result<()> {
    DEFERRED.lock().take().map_or(Ok(()), Err)
}

/// Runs a wait that must precede a release. If it fails twice, the device has given up its queued work.
pub fn wait_before_release(wait: impl Fn() -> Result<()>) {
    defer(wait().map_err(|first| wait().err().unwrap_or(first)));
}
