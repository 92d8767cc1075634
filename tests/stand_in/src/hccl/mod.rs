//! HCCL: communicators, and the codes in which it reports.

pub mod collective;
mod meeting;

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::SystemTime;

use self::meeting::Meeting;
use crate::call::{call, output, release};
use crate::error::{DRIVER, Error, INVALID_PARAMETER, Result, Status, rule};
use crate::handle::{Handle, Table, new_handle};
use crate::runtime::device::current_device;

pub const PARAMETER: Status = 1;
const INTERNAL: Status = 4;
const SYSTEM_CALL: Status = 8;
const TIMED_OUT: Status = 9;
const RUNTIME: Status = 15;
const REMOTE: Status = 21;

const ROOT_INFO_MAGIC: &[u8] = b"stand-in:";

/// The magic word, the path of the meeting's folder, and NULs.
pub type RootInfo = [u8; 4108];

pub static COMMUNICATORS: Table<Communicator> = Table::new("communicator");

#[derive(Clone)]
pub struct Communicator {
    pub device: usize,
    /// Each queued collective holds a reference.
    meeting: Arc<Meeting>,
}

/// HCCL's code for a status that may be the runtime's.
fn translate(status: Status) -> Status {
    match status {
        0..=REMOTE => status,
        INVALID_PARAMETER => PARAMETER,
        DRIVER => INTERNAL,
        _ => RUNTIME,
    }
}

fn folder_in(info: Option<&RootInfo>) -> Result<&OsStr> {
    let path = info.and_then(|info| CStr::from_bytes_until_nul(info.strip_prefix(ROOT_INFO_MAGIC)?).ok());
    let path = path.ok_or_else(|| Error::misuse(PARAMETER, "the root info is not from HcclGetRootInfo"))?;
    Ok(OsStr::from_bytes(path.to_bytes()))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRootInfo(info: Option<&mut RootInfo>) -> Status {
    translate(call("HcclGetRootInfo", || {
        current_device()?;
        // The first rank to join makes the folder, so an unused root info leaves nothing behind.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("hccl-stand-in-{}-{now:x}-{:x}", std::process::id(), new_handle());
        let text = [ROOT_INFO_MAGIC, std::env::temp_dir().join(name).as_os_str().as_bytes()].concat();
        *output(info)? = std::array::from_fn(|i| text.get(i).copied().unwrap_or(0));
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfo(
    ranks: u32,
    info: Option<&RootInfo>,
    rank: u32,
    handle: Option<&mut Handle>,
) -> Status {
    translate(call("HcclCommInitRootInfo", || {
        let (handle, device) = (output(handle)?, current_device()?);
        rule!(rank < ranks, "rank {rank} is not one of {ranks}");
        let meeting = Meeting::join(folder_in(info)?.into(), rank, ranks)?;
        let greeting = [ranks, std::process::id(), device as u32].map(u32::to_le_bytes);
        let greetings = meeting.exchange(meeting.next_round(), greeting.as_flattened())?;
        for (other, theirs) in greetings.iter().enumerate() {
            rule!(theirs.starts_with(&greeting[0]), "rank {other} does not expect {ranks} ranks");
            if greetings[..other].contains(theirs) {
                return Err(Error::new(PARAMETER, format!("rank {other} shares its device with another")));
            }
        }
        *handle = COMMUNICATORS.insert(Communicator { device, meeting: Arc::new(meeting) });
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDestroy(handle: Handle) -> Status {
    translate(release("HcclCommDestroy", || {
        let idle =
            COMMUNICATORS.with(handle, |communicator| Arc::strong_count(&communicator.meeting) == 1)?;
        rule!(idle, "the communicator is destroyed while a collective is queued");
        COMMUNICATORS.remove(handle).map(drop)
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetErrorString(status: Status) -> *const c_char {
    let text = match status {
        0 => c"success",
        PARAMETER => c"bad parameter",
        INTERNAL => c"internal error",
        SYSTEM_CALL => c"a system call failed",
        TIMED_OUT => c"timed out",
        RUNTIME => c"a runtime call failed",
        REMOTE => c"another rank failed",
        _ => c"unknown error",
    };
    text.as_ptr()
}
