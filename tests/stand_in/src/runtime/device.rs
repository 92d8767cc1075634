//! Initialisation, the two devices and their default contexts.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::census;
use crate::call::{call, construct, output, release};
use crate::control::check_no_violations;
use crate::error::{
    BAD_DEVICE, DEVICE_FAULT, Error, INTERNAL, NO_CONTEXT, REPEATED_INIT, Result, Status, UNINITIALISED, rule,
};
use crate::handle::{Handle, new_handle};

pub const DEVICE_COUNT: usize = 2;
const OPTION_DETERMINISTIC: i32 = 0;

/// Lives from a device's first `aclrtSetDevice` to the matching `aclrtResetDevice`.
struct Context {
    handle: Handle,
    references: usize,
    deterministic: bool,
    fault: Option<String>,
}

static INITIALISED: AtomicBool = AtomicBool::new(false);
static CONTEXTS: Mutex<[Option<Context>; DEVICE_COUNT]> = Mutex::new([const { None }; DEVICE_COUNT]);

thread_local!(static CURRENT: Cell<Handle> = const { Cell::new(0) });

fn device_of(handle: Handle) -> Option<usize> {
    CONTEXTS.lock().iter().position(|context| context.as_ref().is_some_and(|live| live.handle == handle))
}

fn with_context<R>(device: usize, visit: impl FnOnce(&mut Context) -> R) -> Option<R> {
    CONTEXTS.lock()[device].as_mut().map(visit)
}

pub fn current_device() -> Result<usize> {
    device_of(CURRENT.get()).ok_or_else(|| Error::misuse(NO_CONTEXT, "this thread has no current context"))
}

/// Whether the current context asks for repeatable results. For an operator's first phase.
pub fn deterministic() -> bool {
    current_device().is_ok_and(|device| with_context(device, |context| context.deterministic) == Some(true))
}

/// Marks the device as failed until it is reset.
pub fn raise_fault(device: usize, message: String) {
    with_context(device, |context| _ = context.fault.get_or_insert(message));
}

pub fn check_no_fault(device: usize) -> Result {
    match with_context(device, |context| context.fault.clone()).flatten() {
        Some(fault) => Err(Error::new(DEVICE_FAULT, format!("device {device} faulted in {fault}"))),
        None => Ok(()),
    }
}

fn check_initialised() -> Result {
    INITIALISED.load(Relaxed).then_some(()).ok_or_else(|| Error::misuse(UNINITIALISED, "aclInit has not run"))
}

fn device_index(id: i32) -> Result<usize> {
    check_initialised()?;
    let index = usize::try_from(id).ok().filter(|&index| index < DEVICE_COUNT);
    index.ok_or_else(|| Error::new(BAD_DEVICE, format!("there is no device {id}")))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclInit(_config_path: *const c_char) -> Status {
    call("aclInit", || match INITIALISED.swap(true, Relaxed) {
        true => Err(Error::new(REPEATED_INIT, "already initialised")),
        false => Ok(()),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclFinalize() -> Status {
    release("aclFinalize", || {
        check_initialised()?;
        INITIALISED.store(false, Relaxed);
        let mut live = census::everything();
        live.push(("devices not reset", CONTEXTS.lock().iter().flatten().count()));
        live.retain(|&(_, count)| count > 0);
        let leaks = (!live.is_empty()).then(|| format!("leaked {}", census::describe(&live)));
        let misuse = check_no_violations().err().map(|error| error.message);
        let problems: Vec<_> = leaks.into_iter().chain(misuse).collect();
        if problems.is_empty() { Ok(()) } else { Err(Error::new(INTERNAL, problems.join("; "))) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetSocName() -> *const c_char {
    construct("aclrtGetSocName", || Ok(c"Ascend910B4 stand-in".as_ptr() as usize)) as *const c_char
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetDeviceCount(count: Option<&mut u32>) -> Status {
    call("aclrtGetDeviceCount", || output(count).map(|count| *count = DEVICE_COUNT as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetDevice(id: i32) -> Status {
    call("aclrtSetDevice", || {
        let device = device_index(id)?;
        let fresh = || Context { handle: new_handle(), references: 0, deterministic: false, fault: None };
        let mut contexts = CONTEXTS.lock();
        let context = contexts[device].get_or_insert_with(fresh);
        context.references += 1;
        CURRENT.set(context.handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtResetDevice(id: i32) -> Status {
    release("aclrtResetDevice", || {
        let device = device_index(id)?;
        let mut contexts = CONTEXTS.lock();
        match &mut contexts[device] {
            Some(context) if context.references > 1 => context.references -= 1,
            last => {
                rule!(last.is_some(), "device {id} is reset more often than it was set");
                let mut live = census::on_device(device);
                live.retain(|&(_, count)| count > 0);
                rule!(live.is_empty(), "device {id} still has {}", census::describe(&live));
                *last = None;
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetCurrentContext(context: Option<&mut Handle>) -> Status {
    call("aclrtGetCurrentContext", || {
        // Asking is how a caller finds out that there is none.
        current_device().map_err(|error| Error { is_misuse: false, ..error })?;
        output(context).map(|context| *context = CURRENT.get())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetCurrentContext(context: Handle) -> Status {
    call("aclrtSetCurrentContext", || {
        rule!(device_of(context).is_some(), "the context is NULL or its device was reset");
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtCtxSetSysParamOpt(option: i32, value: i64) -> Status {
    call("aclrtCtxSetSysParamOpt", || {
        let deterministic = asks_for_determinism(option, value)?;
        with_context(current_device()?, |context| context.deterministic = deterministic);
        Ok(())
    })
}

/// The operators here follow the context's setting, as those of CANN 8 do.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetSysParamOpt(option: i32, value: i64) -> Status {
    call("aclrtSetSysParamOpt", || asks_for_determinism(option, value).map(drop))
}

fn asks_for_determinism(option: i32, value: i64) -> Result<bool> {
    rule!(option == OPTION_DETERMINISTIC, "option {option} is not imitated");
    rule!(matches!(value, 0 | 1), "the value {value} is neither 0 nor 1");
    Ok(value == 1)
}
