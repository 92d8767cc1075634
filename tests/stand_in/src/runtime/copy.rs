//! Copying and filling memory. The plain calls act at once, whatever is queued.

use std::slice;

use super::block::Region;
use super::device::{check_no_fault, current_device};
use super::memory::{check_on_device, device_region, find_region};
use super::stream::Stream;
use crate::call::call;
use crate::control::count_wait;
use crate::error::{Error, NOT_SUPPORTED, Result, Status, rule};
use crate::handle::Handle;

pub const HOST_TO_HOST: i32 = 0;
pub const HOST_TO_DEVICE: i32 = 1;
pub const DEVICE_TO_HOST: i32 = 2;
pub const DEVICE_TO_DEVICE: i32 = 3;
/// Only the newest documentation drops this rule for queued copies.
const ASYNC_ALIGNMENT: usize = 64;

/// A checked copy. An end without a region is ordinary, pageable host memory.
struct Transfer {
    to: (usize, Option<Region>),
    from: (usize, Option<Region>),
    size: usize,
}

impl Transfer {
    fn new(to: usize, capacity: usize, from: usize, size: usize, kind: i32) -> Result<Self> {
        let device = current_device()?;
        check_size(size, capacity)?;
        let (target, source) = (find_region(to, capacity)?, find_region(from, size)?);
        let on_device = |end: &Option<Region>| end.as_ref().is_some_and(|end| end.block.device.is_some());
        let actual = match (on_device(&source), on_device(&target)) {
            (false, false) => HOST_TO_HOST,
            (false, true) => HOST_TO_DEVICE,
            (true, false) => DEVICE_TO_HOST,
            (true, true) => DEVICE_TO_DEVICE,
        };
        rule!(kind == actual, "the kind is {kind}, but the addresses make it {actual}");
        rule!(to.abs_diff(from) >= size, "the source and the destination overlap");
        // Another device's memory would need peer access to be enabled.
        target.iter().chain(&source).try_for_each(|end| check_on_device(&end.block, device))?;
        Ok(Self { to: (to, target.map(|region| region.first(size))), from: (from, source), size })
    }

    /// # Safety
    /// An end that is pageable has `size` valid bytes.
    unsafe fn run(&self) {
        let Self { to: (to, target), from: (from, source), size } = self;
        // SAFETY: each slice is made only of a pageable end, and the ends do not overlap.
        unsafe {
            let pageable_source = || slice::from_raw_parts(*from as *const u8, *size);
            let store = |bytes: &[u8]| bytes.as_ptr().copy_to_nonoverlapping(*to as *mut u8, *size);
            match (target, source) {
                (Some(target), Some(source)) => target.write(&source.read()),
                (Some(target), None) => target.write(pageable_source()),
                (None, Some(source)) => source.block.access(source.range.clone(), |bytes| store(bytes)),
                (None, None) => store(pageable_source()),
            }
        }
    }
}

fn check_size(size: usize, capacity: usize) -> Result {
    // The vendor does not promise that 0 is accepted.
    rule!(size > 0, "the count is 0");
    rule!(size <= capacity, "a count of {size} exceeds the maximum of {capacity}");
    Ok(())
}

fn region_to_fill(address: usize, capacity: usize, size: usize) -> Result<Region> {
    check_size(size, capacity)?;
    let region = find_region(address, capacity)?.map_or_else(|| device_region(address, capacity), Ok)?;
    check_on_device(&region.block, current_device()?)?;
    Ok(region.first(size))
}

/// # Safety
/// An address in pageable host memory has `size` valid bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpy(
    to: usize,
    capacity: usize,
    from: usize,
    size: usize,
    kind: i32,
) -> Status {
    call("aclrtMemcpy", || {
        count_wait();
        // SAFETY: the caller's promise is passed on.
        unsafe { Transfer::new(to, capacity, from, size, kind)?.run() };
        Ok(())
    })
}

/// # Safety
/// An address in pageable host memory has `size` valid bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpyAsync(
    to: usize,
    capacity: usize,
    from: usize,
    size: usize,
    kind: i32,
    stream: Handle,
) -> Status {
    call("aclrtMemcpyAsync", || {
        let (stream, transfer) = (Stream::current(stream)?, Transfer::new(to, capacity, from, size, kind)?);
        if kind == HOST_TO_HOST {
            return Err(Error::misuse(NOT_SUPPORTED, "a copy within the host cannot be queued"));
        }
        rule!((to | from).is_multiple_of(ASYNC_ALIGNMENT), "{to:#x} or {from:#x} is not aligned to 64 bytes");
        let blocks: Vec<_> =
            transfer.to.1.iter().chain(&transfer.from.1).map(|end| end.block.clone()).collect();
        let end = stream.submit("aclrtMemcpyAsync", &blocks, move || {
            // SAFETY: with a pageable end, this runs before the call returns.
            unsafe { transfer.run() };
            Ok(())
        })?;
        // With pageable memory, the call returns only when the copy is done.
        if blocks.len() < 2 {
            count_wait();
            end.reach();
            check_no_fault(stream.device)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMemset(address: usize, capacity: usize, value: i32, size: usize) -> Status {
    call("aclrtMemset", || {
        count_wait();
        region_to_fill(address, capacity, size).map(|region| region.fill(value as u8))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMemsetAsync(
    address: usize,
    capacity: usize,
    value: i32,
    size: usize,
    stream: Handle,
) -> Status {
    call("aclrtMemsetAsync", || {
        let (stream, region) = (Stream::current(stream)?, region_to_fill(address, capacity, size)?);
        let work = stream.submit("aclrtMemsetAsync", [&region.block.clone()], move || {
            region.fill(value as u8);
            Ok(())
        });
        work.map(drop)
    })
}
