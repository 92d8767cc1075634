//! What a test can ask of the stand-in beyond CANN.
//!
//! | Variable | Effect |
//! |---|---|
//! | `STAND_IN_VERSION` | The CANN version, 8.5.0 by default |
//! | `STAND_IN_MEMORY` | Bytes per device, 16 GiB by default |
//! | `STAND_IN_FAIL_CALL` | As [`standInFailCall`] before the first call |
//! | `STAND_IN_CRASH_IN` | The operator, such as `aclnnCast`, whose first phase aborts the process |
//! | `STAND_IN_FAULT_IN` | The operator whose kernel raises a device fault |
//!
//! A returned string lives until the thread's next control call.

use std::cell::RefCell;
use std::env;
use std::ffi::{CString, c_char};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::call::lend;
use crate::error::{Error, INTERNAL, Result};
use crate::runtime::census;

pub struct Settings {
    pub version: String,
    pub memory: usize,
    pub crash_in: String,
    pub fault_in: String,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    version: setting("STAND_IN_VERSION").unwrap_or_else(|| "8.5.0".into()),
    memory: setting("STAND_IN_MEMORY").unwrap_or(16 << 30),
    crash_in: setting("STAND_IN_CRASH_IN").unwrap_or_default(),
    fault_in: setting("STAND_IN_FAULT_IN").unwrap_or_default(),
});

/// One bug in a loop repeats without end, and the first reports are the telling ones.
const MAX_VIOLATIONS: usize = 100;

static CALLS: AtomicU64 = AtomicU64::new(0);
static WAITS: AtomicU64 = AtomicU64::new(0);
static CALL_TO_FAIL: LazyLock<AtomicU64> =
    LazyLock::new(|| AtomicU64::new(setting("STAND_IN_FAIL_CALL").unwrap_or(0)));
static FAILED_CALL: Mutex<&str> = Mutex::new("");
static VIOLATIONS: Mutex<Vec<String>> = Mutex::new(Vec::new());

thread_local!(static REPLY: RefCell<CString> = RefCell::default());

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

/// Counts a call, and says whether it is to fail.
pub fn count_call(name: &'static str) -> bool {
    let fails = CALLS.fetch_add(1, Relaxed) + 1 == CALL_TO_FAIL.load(Relaxed);
    if fails {
        *FAILED_CALL.lock() = name;
    }
    fails
}

pub fn count_wait() {
    WAITS.fetch_add(1, Relaxed);
}

pub fn add_violation(text: String) {
    let mut violations = VIOLATIONS.lock();
    if violations.len() < MAX_VIOLATIONS {
        violations.push(text);
    }
}

pub fn check_no_violations() -> Result {
    let violations = VIOLATIONS.lock();
    if violations.is_empty() {
        return Ok(());
    }
    Err(Error::new(INTERNAL, format!("earlier misuse: {}", violations.join("\n"))))
}

/// The number of fallible CANN calls so far.
#[unsafe(no_mangle)]
pub extern "C" fn standInCalls() -> u64 {
    CALLS.load(Relaxed)
}

/// The number of calls so far that made the host wait.
#[unsafe(no_mangle)]
pub extern "C" fn standInWaits() -> u64 {
    WAITS.load(Relaxed)
}

/// Makes the `n`-th fallible call from now fail once: 1 is the next, and 0 is none.
#[unsafe(no_mangle)]
pub extern "C" fn standInFailCall(n: u64) {
    if n > 0 {
        *FAILED_CALL.lock() = "";
    }
    CALL_TO_FAIL.store(if n == 0 { 0 } else { standInCalls().saturating_add(n) }, Relaxed);
}

/// The name of the call that was failed since the last arming, if any. Disarming keeps it.
#[unsafe(no_mangle)]
pub extern "C" fn standInFailedCall() -> *const c_char {
    lend(&REPLY, FAILED_CALL.lock().to_string())
}

/// One line that counts what has been made and not yet released.
#[unsafe(no_mangle)]
pub extern "C" fn standInLive() -> *const c_char {
    lend(&REPLY, census::describe(&census::everything()))
}

/// The misuses so far, one a line. They are then forgotten.
#[unsafe(no_mangle)]
pub extern "C" fn standInTakeViolations() -> *const c_char {
    lend(&REPLY, std::mem::take(&mut *VIOLATIONS.lock()).join("\n"))
}
