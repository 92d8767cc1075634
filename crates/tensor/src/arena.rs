//! The memory of a recorded graph's temporaries. Their addresses are fixed, so it must stay out of the pool.

use std::{collections::BTreeMap, sync::Arc};

use backfuse_core::Result;
use backfuse_cuda::{Buffer, Stream};
use parking_lot::Mutex;

use crate::{Allocator, Device, ForeignMemory};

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
}

struct Lease {
    arena: Arena,
    place: (usize, usize),
    bytes: usize,
}

impl Arena {
    /// For one run of the work on `stream`.
    pub fn allocator(&self, stream: &Arc<Stream>) -> Result<Arc<dyn Allocator>> {
        self.0.lock().opened = 0;
        self.order_for(stream).map(|()| Arc::new((self.clone(), stream.clone())) as _)
    }

    pub fn order_for(&self, stream: &Arc<Stream>) -> Result<()> {
        self.0.lock().all.iter().try_for_each(|block| block.address_on(stream).map(drop))
    }
}

impl Allocator for (Arena, Arc<Stream>) {
    fn allocate(&self, device: Device, bytes: usize) -> Result<ForeignMemory> {
        let ((arena, stream), bytes) = (self, bytes.max(1).next_multiple_of(ALIGNMENT));
        let blocks = &mut *arena.0.lock();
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
        // SAFETY: the lease keeps the block, and these bytes of it from everything else.
        Ok(unsafe {
            ForeignMemory::new(device, address, bytes, Lease { arena: arena.clone(), place, bytes })
        })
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
