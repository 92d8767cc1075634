//! That the stand-in is as strict as it claims.

mod control;
mod hccl;
mod memory;
mod operators;
mod streams;

use crate::control::*;
use crate::error::*;
use crate::runtime::copy::*;
use crate::runtime::device::*;
use crate::runtime::memory::*;
use crate::runtime::stream::*;
use crate::testing::*;

/// Checks that a call failed with `words` in its message, and takes the violation that it left.
#[track_caller]
fn misuse(status: Status, words: &str) {
    let message = outcome(status).expect_err(words).message;
    assert!(message.contains(words), "{message}");
    assert_eq!(text(standInTakeViolations()), message);
}

fn upload<T: bytemuck::Pod>(address: usize, values: &[T]) {
    let size = size_of_val(values);
    // SAFETY: the slice has that size.
    ok(unsafe { aclrtMemcpy(address, size, values.as_ptr() as usize, size, HOST_TO_DEVICE) });
}

fn download<T: bytemuck::Pod, const N: usize>(address: usize) -> [T; N] {
    let (mut values, size) = ([T::zeroed(); N], size_of::<[T; N]>());
    // SAFETY: the array has that size.
    ok(unsafe { aclrtMemcpy(values.as_mut_ptr() as usize, size, address, size, DEVICE_TO_HOST) });
    values
}

/// Queues a copy of one byte between blocks of the library.
fn queue_copy(to: usize, from: usize, kind: i32, stream: usize) -> Status {
    // SAFETY: neither address is pageable memory.
    unsafe { aclrtMemcpyAsync(to, 1, from, 1, kind, stream) }
}

/// Runs `body` with device 1 current, and returns to device 0.
fn on_second_device(body: impl FnOnce()) {
    let first = made(|context| aclrtGetCurrentContext(context));
    ok(aclrtSetDevice(1));
    body();
    ok(aclrtResetDevice(1));
    ok(aclrtSetCurrentContext(first));
}
