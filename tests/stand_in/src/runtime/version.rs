//! The two ways to ask for CANN's version.

use std::ffi::{CStr, c_char};

use crate::call::{call, output};
use crate::control::SETTINGS;
use crate::error::{Error, INVALID_FILE, Status, rule};

const LAST_PACKAGE: i32 = 7;

#[repr(C)]
pub struct PackageVersion {
    pub version: [u8; 128],
    /// Major, minor, release and patch.
    pub parts: [[u8; 64]; 4],
    pub reserved: [u8; 128],
}

fn c_buffer<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().filter(|_| i + 1 < N).unwrap_or(0))
}

/// # Safety
/// `package` is NULL or ends in NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclsysGetVersionStr(
    package: *const c_char,
    version: Option<&mut [u8; 128]>,
) -> Status {
    call("aclsysGetVersionStr", || {
        rule!(!package.is_null(), "the package name is NULL");
        // SAFETY: the caller vouches for the NUL.
        let package = unsafe { CStr::from_ptr(package) };
        if package != c"runtime" {
            return Err(Error::new(INVALID_FILE, format!("there is no package {package:?}")));
        }
        output(version).map(|version| *version = c_buffer(&SETTINGS.version))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclsysGetCANNVersion(package: i32, version: Option<&mut PackageVersion>) -> Status {
    call("aclsysGetCANNVersion", || {
        rule!((0..=LAST_PACKAGE).contains(&package), "there is no package {package}");
        let mut parts = SETTINGS.version.splitn(4, '.');
        let parts = std::array::from_fn(|_| c_buffer(parts.next().unwrap_or("")));
        *output(version)? =
            PackageVersion { version: c_buffer(&SETTINGS.version), parts, reserved: [0; 128] };
        Ok(())
    })
}
