//! Starting and ending AscendCL, which a process does once.

use std::{
    ffi::CStr,
    path::Path,
    ptr::null,
    sync::atomic::{AtomicBool, Ordering},
};

use backfuse_core::{Error, Result};
use once_cell::sync::OnceCell;
use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard};

use crate::{
    checked::{Outcome, call, take_message},
    raw::{functions::aclInit, types::*},
};

const OLDEST_CANN: (u32, u32) = (8, 5);

/// The driver makes this on any host with an NPU.
const DRIVER_NODE: &str = "/dev/davinci_manager";

pub struct Runtime {
    pub devices: usize,
    pub version: Option<String>,
}

/// Whether we started it, and not another library of this process.
static IS_OURS: AtomicBool = AtomicBool::new(false);

/// Every use of CANN holds this for reading.
static HAS_ENDED: RecursiveRwLock<bool> = RecursiveRwLock::new(false);

/// Keeps the runtime from ending.
pub type InUse = RecursiveRwLockReadGuard<'static, bool>;

pub fn enter() -> Result<InUse> {
    let has_ended = HAS_ENDED.read();
    if *has_ended { Err(Error::unavailable("ascend", "it has been shut down")) } else { Ok(has_ended) }
}

pub fn start() -> Result<&'static Runtime> {
    static RUNTIME: OnceCell<Runtime> = OnceCell::new();
    RUNTIME.get_or_try_init(|| {
        let _in_use = enter()?;
        // SAFETY: null asks for the default configuration.
        match unsafe { aclInit.get()?(null()) } {
            ACL_ERROR_REPEAT_INITIALIZE => drop(take_message()),
            status => status.check(aclInit.name).map(|()| IS_OURS.store(true, Ordering::Relaxed))?,
        }
        let (version, mut devices) = (version(), 0);
        if let Some(old) = version.as_deref().filter(|version| is_too_old(version)) {
            let (major, minor) = OLDEST_CANN;
            let reason = format_args!("CANN is {old}, and {major}.{minor} or later is needed");
            return Err(Error::unavailable("ascend", reason));
        }
        // SAFETY: it writes one count.
        unsafe { call!(aclrtGetDeviceCount(&mut devices)) }?;
        Ok(Runtime { devices: devices as usize, version })
    })
}

/// The number of NPUs: 0 without a driver, and an error if the driver is there but CANN does not start.
pub fn device_count() -> Result<usize> {
    match start() {
        Ok(runtime) => Ok(runtime.devices),
        Err(_) if !Path::new(DRIVER_NODE).exists() => Ok(0),
        Err(error) => Err(error),
    }
}

/// `release` runs when nothing else uses CANN, or ever will.
pub fn end(release: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut has_ended = HAS_ENDED.write();
    if std::mem::replace(&mut *has_ended, true) {
        return Ok(());
    }
    let released = release();
    // SAFETY: no call is under way, and none can follow.
    released.and(if IS_OURS.load(Ordering::Relaxed) { unsafe { call!(aclFinalize()) } } else { Ok(()) })
}

/// CANN reads it from a file that some installations lack.
fn version() -> Option<String> {
    let (mut package, mut answer) = (*b"runtime\0", aclCANNPackageVersion([0; _]));
    const { assert!(size_of::<aclCANNPackageVersion>() >= ACL_PKG_VERSION_MAX_SIZE) };
    // SAFETY: either writes within the struct, and starts with the version's string.
    let asked = unsafe {
        call!(aclsysGetVersionStr(package.as_mut_ptr().cast(), answer.0.as_mut_ptr().cast()))
            .or_else(|_| call!(aclsysGetCANNVersion(ACL_PKG_NAME_CANN, &mut answer)))
    };
    asked.ok().and(CStr::from_bytes_until_nul(&answer.0).ok()).map(|version| version.to_string_lossy().into())
}

/// Versions read like `8.3.RC1` or `8.5.0.alpha002`.
fn is_too_old(version: &str) -> bool {
    let mut numbers = version.split('.').map_while(|part| part.parse::<u32>().ok());
    numbers.next().zip(numbers.next()).is_some_and(|release| release < OLDEST_CANN)
}
