//! The memory of a recorded graph's temporaries. Their addresses are fixed, so it must stay out of the pool.

use std::{any::Any, collections::BTreeMap, sync::Arc};

use backfuse_core::{Error, Result};
use backfuse_cuda::{Buffer, Stream};
use parking_lot::Mutex;

use crate::{Allocator, Device, ForeignMemory, Lender};

const ALIGNMENT: usize = 256;

/// Blocks that are cut up and joined again, so that it holds little more than is ever in use at once.
#[derive(Clone, Default)]
pub struct Arena(Arc<Mutex<Blocks>>);

#[derive(Default)]
struct Blocks {
    all: Vec<Buffer>,
    /// The first blocks, which this run may cut from. A run that asks what the last did needs no new block, provided
    /// that it opens them in the same order.
    opened: usize,
    /// The length of each unused run of bytes, by its block and its start.
    free: BTreeMap<(usize, usize), usize>,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Rehearsal,
    Recording,
    Launched,
}

/// The allocator of one run of the work.
struct Run {
    arena: Arena,
    stream: Arc<Stream>,
    phase: Phase,
}

/// The memory of one tensor, which may outlive its run.
pub struct Lease {
    arena: Arena,
    place: (usize, usize),
    address: usize,
    bytes: usize,
    phase: Phase,
}

impl Arena {
    /// For one run of the work on `stream`. It ends any earlier one.
    pub fn allocator(&self, stream: &Arc<Stream>, phase: Phase) -> Result<Arc<dyn Allocator>> {
        self.enter(phase);
        self.order_for(stream)
            .map(|()| Arc::new(Run { arena: self.clone(), stream: stream.clone(), phase }) as _)
    }

    pub fn enter(&self, phase: Phase) {
        let mut blocks = self.0.lock();
        (blocks.phase, blocks.opened) = (phase, 0);
    }

    pub fn order_for(&self, stream: &Arc<Stream>) -> Result<()> {
        self.0.lock().all.iter().try_for_each(|block| block.address_on(stream).map(drop))
    }
}

impl Allocator for Run {
    fn allocate(&self, device: Device, bytes: usize) -> Result<ForeignMemory> {
        let (Run { arena, stream, phase }, bytes) = (self, bytes.max(1).next_multiple_of(ALIGNMENT));
        let blocks = &mut *arena.0.lock();
        // Each launch would overwrite the memory.
        if blocks.phase != *phase {
            return Err(Error::argument("replay", "context", "kept from an earlier run", "the current one"));
        }
        let (len, place) = loop {
            let runs = blocks.free.range(..(blocks.opened, 0)).map(|(&place, &len)| (len, place));
            if let Some(tightest) = runs.filter(|&(len, _)| len >= bytes).min() {
                break tightest;
            }
            if blocks.opened == blocks.all.len() {
                blocks.all.push(Buffer::new(stream, bytes)?);
                blocks.free.insert((blocks.opened, 0), bytes);
            }
            blocks.opened += 1;
        };
        blocks.free.remove(&place);
        if len > bytes {
            blocks.free.insert((place.0, place.1 + bytes), len - bytes);
        }
        let address = blocks.all[place.0].address() as usize + place.1;
        let lease = Arc::new(Lease { arena: arena.clone(), place, address, bytes, phase: *phase });
        // SAFETY: the lease keeps the block, and these bytes of it from everything else.
        Ok(unsafe { ForeignMemory::lent(device, bytes, lease) })
    }
}

impl Lease {
    #[inline]
    pub fn of(memory: &ForeignMemory) -> Option<&Lease> {
        (memory.lender.as_ref() as &dyn Any).downcast_ref()
    }

    /// For work that runs, rather than being recorded.
    pub fn address_on(&self, stream: &Arc<Stream>) -> Result<u64> {
        let blocks = self.arena.0.lock();
        // It holds nothing yet, and kernels trust some tensors' content.
        if self.phase == Phase::Recording && blocks.phase != Phase::Launched {
            return Err(Error::argument(
                "replay",
                "tensor",
                "from a recording that has not run",
                "a computed one",
            ));
        }
        blocks.all[self.place.0].address_on(stream).map(|_| self.address as u64)
    }
}

impl Lender for Lease {
    fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (free, (block, start)) = (&mut self.arena.0.lock().free, self.place);
        let len = self.bytes + free.remove(&(block, start + self.bytes)).unwrap_or(0);
        match free.range_mut((block, 0)..self.place).next_back() {
            Some((&(_, earlier), before)) if earlier + *before == start => *before += len,
            _ => drop(free.insert(self.place, len)),
        }
    }
}
