use super::*;

#[test]
fn the_host_cannot_read_device_memory() {
    let rig = Rig::new();
    let (address, mut pipe) = (rig.memory(8), [0; 2]);
    // SAFETY: the kernel checks the address, and the pipe is ours to close.
    let (written, error) = unsafe {
        assert_eq!(libc::pipe(pipe.as_mut_ptr()), 0);
        let outcome = (libc::write(pipe[1], address as _, 8), std::io::Error::last_os_error());
        assert_eq!(pipe.map(|end| libc::close(end)), [0, 0]);
        outcome
    };
    assert_eq!((written, error.raw_os_error()), (-1, Some(libc::EFAULT)));
}

#[test]
fn fresh_memory_is_aligned_garbage_at_a_new_address() {
    let rig = Rig::new();
    let first = made(|pointer| aclrtMalloc(pointer, 3, 0));
    ok(aclrtFree(first));
    let second = rig.memory(3);
    assert!(second != first && second.is_multiple_of(512));
    assert_eq!(download::<u8, 3>(second), [0xff; 3]);
}

#[test]
fn a_full_device_refuses_without_blame() {
    let rig = Rig::new();
    rig.memory(9 << 30);
    assert_eq!(aclrtMalloc(Some(&mut 0), 9 << 30, 0), OUT_OF_MEMORY);
    assert_eq!(aclrtMalloc(Some(&mut 0), usize::MAX, 0), OUT_OF_MEMORY);
    on_second_device(|| ok(aclrtFree(made(|pointer| aclrtMalloc(pointer, 9 << 30, 0)))));
}

#[test]
fn bad_allocations_and_frees_are_caught() {
    let rig = Rig::new();
    misuse(aclrtMalloc(Some(&mut 0), 0, 0), "size is 0");
    let address = made(|pointer| aclrtMalloc(pointer, 64, 0));
    misuse(aclrtFree(0), "stray pointer");
    misuse(aclrtFree(address + 32), "stray pointer");
    misuse(aclrtFreeHost(address), "other kind");
    ok(aclrtMemsetAsync(address, 64, 0, 64, rig.stream));
    misuse(aclrtFree(address), "while queued");
    ok(aclrtSynchronizeStream(rig.stream));
    ok(aclrtFree(address));
    misuse(aclrtFree(address), "double free");
    misuse(aclrtMemset(address, 64, 0, 64), "no live device block");
}

#[test]
fn bad_copies_are_caught() {
    let rig = Rig::new();
    let (a, b) = (rig.memory(64), rig.memory(64));
    misuse(aclrtMemset(a, 8, 0, 9), "exceeds");
    misuse(aclrtMemset(a + 1, 64, 0, 64), "overrun");
    misuse(queue_copy(a, b, HOST_TO_DEVICE, rig.stream), "the kind is 1");
    misuse(queue_copy(a, a, DEVICE_TO_DEVICE, rig.stream), "overlap");
    misuse(queue_copy(a, b + 32, DEVICE_TO_DEVICE, rig.stream), "not aligned");
    on_second_device(|| misuse(aclrtMemset(a, 8, 0, 8), "memory of device 0"));
}

#[test]
fn pinned_memory_is_read_only_when_the_stream_runs() {
    let rig = Rig::new();
    let (address, pinned) =
        (rig.memory(1), rig.own(aclrtFreeHost, made(|pointer| aclrtMallocHost(pointer, 1))));
    ok(queue_copy(address, pinned, HOST_TO_DEVICE, rig.stream));
    // SAFETY: the block is live host memory.
    unsafe { *(pinned as *mut u8) = 7 };
    misuse(aclrtFreeHost(pinned), "while queued");
    ok(aclrtSynchronizeStream(rig.stream));
    assert_eq!(download::<u8, 1>(address), [7]);
}

#[test]
fn a_queued_copy_to_pageable_memory_waits() {
    #[repr(align(64))]
    struct Aligned(u8);
    let rig = Rig::new();
    let (address, mut host, waits) = (rig.memory(1), Aligned(0), standInWaits());
    ok(aclrtMemsetAsync(address, 1, 7, 1, rig.stream));
    // SAFETY: `host` has a byte.
    ok(unsafe { aclrtMemcpyAsync(&raw mut host as usize, 1, address, 1, DEVICE_TO_HOST, rig.stream) });
    assert_eq!((host.0, standInWaits()), (7, waits + 1));
}
