//! Allocation, and finding the block behind an address.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::block::{Block, Region};
use super::device::{DEVICE_COUNT, current_device};
use crate::call::{call, output, release};
use crate::control::SETTINGS;
use crate::error::{Error, INVALID_PARAMETER, OUT_OF_MEMORY, Result, Status, rule};

const ALIGNMENT: usize = 512;

struct Heap {
    blocks: BTreeMap<usize, Arc<Block>>,
    used: [usize; DEVICE_COUNT],
    /// How much of the reservation has been handed out. It never shrinks, so addresses never recur.
    spent: usize,
}

static HEAP: Mutex<Heap> = Mutex::new(Heap { blocks: BTreeMap::new(), used: [0; DEVICE_COUNT], spent: 0 });

/// The addresses of device memory, which the host can neither read nor write.
static RESERVATION: LazyLock<std::ops::Range<usize>> = LazyLock::new(|| {
    let reserve = |size: usize| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| start as usize..start as usize + size)
    };
    (30..=44).rev().find_map(|bits| reserve(1 << bits)).unwrap_or(0..0)
});

/// What a block of `size` bytes takes from an A2 device.
fn footprint(size: usize) -> usize {
    size.div_ceil(32).saturating_add(1).saturating_mul(32)
}

pub fn count_blocks(counts: impl Fn(Option<usize>) -> bool) -> usize {
    HEAP.lock().blocks.values().filter(|block| counts(block.device)).count()
}

/// The device or pinned memory at `address`, or `None` for ordinary host memory.
pub fn find_region(address: usize, size: usize) -> Result<Option<Region>> {
    rule!(address != 0, "a memory address is NULL");
    let nearest = HEAP.lock().blocks.range(..=address).next_back().map(|(_, block)| block.clone());
    let Some(block) = nearest.filter(|block| address - block.address < block.size) else {
        rule!(!RESERVATION.contains(&address), "{address:#x} is in no live device block");
        return Ok(None);
    };
    let start = address - block.address;
    rule!(size <= block.size - start, "{size} bytes at offset {start} overrun a block of {}", block.size);
    Ok(Some(Region { block, range: start..start + size }))
}

/// The memory at `address`, which must be on some device.
pub fn device_region(address: usize, size: usize) -> Result<Region> {
    let region = find_region(address, size)?.filter(|region| region.block.device.is_some());
    region.ok_or_else(|| Error::misuse(INVALID_PARAMETER, format!("{address:#x} is not device memory")))
}

pub fn check_on_device(block: &Block, device: usize) -> Result {
    let owner = block.device.unwrap_or(device);
    rule!(owner == device, "memory of device {owner} is used on device {device}");
    Ok(())
}

fn free(address: usize, on_device: bool) -> Result {
    current_device()?;
    let mut heap = HEAP.lock();
    let Some(block) = heap.blocks.get(&address).cloned() else {
        let message = format!("{address:#x} does not start a live block: a double free or a stray pointer");
        return Err(Error::misuse(INVALID_PARAMETER, message));
    };
    rule!(block.device.is_some() == on_device, "{address:#x} is the other kind of memory");
    block.mark_freed()?;
    heap.blocks.remove(&address);
    if let Some(device) = block.device {
        heap.used[device] -= footprint(block.size);
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMalloc(pointer: Option<&mut usize>, size: usize, policy: i32) -> Status {
    call("aclrtMalloc", || {
        let (pointer, device) = (output(pointer)?, current_device()?);
        rule!(size > 0, "the size is 0");
        rule!((0..=2).contains(&policy), "policy {policy} is not imitated");
        let mut heap = HEAP.lock();
        let left = (SETTINGS.memory - heap.used[device]).min(RESERVATION.len().saturating_sub(heap.spent));
        if footprint(size) > left {
            let message = format!("out of memory: {size} bytes wanted, {left} left on device {device}");
            return Err(Error::new(OUT_OF_MEMORY, message));
        }
        let block = Block::on_device(device, RESERVATION.start + heap.spent, size)?;
        heap.spent += footprint(size).next_multiple_of(ALIGNMENT);
        heap.used[device] += footprint(size);
        *pointer = block.address;
        heap.blocks.insert(block.address, Arc::new(block));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtMallocHost(pointer: Option<&mut usize>, size: usize) -> Status {
    call("aclrtMallocHost", || {
        let pointer = output(pointer)?;
        current_device()?;
        rule!(size > 0, "the size is 0");
        let block = Block::pinned(size)?;
        *pointer = block.address;
        HEAP.lock().blocks.insert(block.address, Arc::new(block));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtFree(address: usize) -> Status {
    release("aclrtFree", || free(address, true))
}

#[unsafe(no_mangle)]
pub extern "C" fn aclrtFreeHost(address: usize) -> Status {
    release("aclrtFreeHost", || free(address, false))
}
