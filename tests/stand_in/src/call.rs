//! What surrounds every exported function: failure injection, the error text and a stop for panics.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::thread::LocalKey;

use crate::control;
use crate::error::{DRIVER, Error, INTERNAL, Result, Status, rule};

thread_local! {
    static RECENT_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
    static LENT_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an export, unless a failure is injected in its place.
pub fn call(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    report(name, || injected(name).and_then(|()| body()))
}

/// Like [`call`], but the body runs even then: the caller cannot retry a release.
pub fn release(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    report(name, || {
        let injected = injected(name);
        body().and(injected)
    })
}

/// Like [`call`], for an export that returns a pointer, which is NULL on failure.
pub fn construct(name: &'static str, body: impl FnOnce() -> Result<usize>) -> usize {
    let mut pointer = 0;
    call(name, || body().map(|made| pointer = made));
    pointer
}

/// Counts a call, and fails if it is the chosen one.
pub fn injected(name: &'static str) -> Result {
    if control::count_call(name) {
        return Err(Error::new(DRIVER, format!("injected failure of {name}")));
    }
    Ok(())
}

/// Turns the outcome of `body` into a status, the thread's error text and perhaps a violation.
pub fn report(name: &str, body: impl FnOnce() -> Result) -> Status {
    let Err(Error { status, message, is_misuse }) = contain_panic(body) else { return 0 };
    let text = if status == DRIVER { message } else { format!("{name}: {message}") };
    if is_misuse {
        control::add_violation(text.clone());
    }
    // A destructor may call us after the thread's own storage is gone.
    let _ = RECENT_ERROR.try_with(|recent| recent.replace(Some(text)));
    status
}

pub fn contain_panic(body: impl FnOnce() -> Result) -> Result {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::new(INTERNAL, format!("the stand-in panicked: {}", text.unwrap_or("no message"))))
    })
}

/// The place for a result, which C passes as a pointer that may be NULL.
pub fn output<T>(place: Option<&mut T>) -> Result<&mut T> {
    rule!(place.is_some(), "the pointer for the result is NULL");
    Ok(place.expect("checked above"))
}

/// Keeps `text` as a C string until the thread next uses `slot`.
pub fn lend(slot: &'static LocalKey<RefCell<CString>>, text: String) -> *const c_char {
    let lent = slot.try_with(|slot| {
        slot.replace(CString::new(text).unwrap_or_default());
        slot.borrow().as_ptr()
    });
    lent.unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    let text = RECENT_ERROR.try_with(RefCell::take).ok().flatten();
    text.map_or(ptr::null(), |text| lend(&LENT_ERROR, text))
}
