//! The bookkeeping of a memory pool. Each back end supplies the blocks.

use std::sync::{
    LazyLock,
    atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// How pools treat memory. It starts as `BACKFUSE_POOL` says (`poison` or `off`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Keep freed blocks for reuse.
    Reuse,
    /// Also fill each block with NaN when it is handed out, to expose unwritten outputs.
    Poison,
    /// Allocate exact sizes and free at once, so that memory checkers see every buffer.
    Off,
}

static MODE: LazyLock<AtomicU8> = LazyLock::new(|| {
    AtomicU8::new(match std::env::var("BACKFUSE_POOL").as_deref() {
        Ok("poison") => Mode::Poison,
        Ok("off") => Mode::Off,
        _ => Mode::Reuse,
    } as u8)
});

impl Mode {
    /// The byte that [`Mode::Poison`] fills with: NaN in every float dtype, and -1 as an index.
    pub const POISON: u8 = 0xff;

    /// The mode of every pool in this process.
    #[inline]
    pub fn current() -> Mode {
        [Mode::Reuse, Mode::Poison, Mode::Off][usize::from(MODE.load(Relaxed))]
    }

    /// Makes this the mode of every pool in this process.
    pub fn select(self) {
        MODE.store(self as u8, Relaxed);
    }
}

/// Bytes that tensors hold on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Held now.
    pub live: usize,
    /// The most held at once.
    pub peak: usize,
    /// Freed, and kept for reuse.
    pub idle: usize,
}

/// Freed blocks of type `B` by size. Dropping a `B` returns it to the system.
pub struct Pool<B> {
    idle: Mutex<Idle<B>>,
    live: AtomicUsize,
    peak: AtomicUsize,
    /// From before the last reset. It still says how much is worth keeping.
    earlier_peak: AtomicUsize,
}

struct Idle<B> {
    /// By queue and size. Each block carries the time it came back.
    blocks: FxHashMap<(u64, usize), Vec<(u64, B)>>,
    bytes: usize,
    clock: u64,
}

impl<B> Default for Pool<B> {
    fn default() -> Self {
        let idle = Idle { blocks: FxHashMap::default(), bytes: 0, clock: 0 };
        Pool {
            idle: Mutex::new(idle),
            live: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            earlier_peak: AtomicUsize::new(0),
        }
    }
}

impl<B> Pool<B> {
    /// A block of at least `bytes` and its true size. Only blocks given back on the same `queue` are
    /// reused, because another stream may still be working on the rest.
    pub fn take(
        &self,
        queue: u64,
        bytes: usize,
        allocate: impl Fn(usize) -> Option<B>,
    ) -> Option<(B, usize)> {
        let size = if Mode::current() == Mode::Off { bytes.max(1) } else { size_class(bytes)? };
        let reused = self.idle.lock().pop((queue, size));
        let block = reused.or_else(|| {
            // Shapes that never come back would otherwise pin their blocks for ever.
            let Usage { live, peak, .. } = self.usage();
            let (wanted, peak) = (live.saturating_add(size), peak.max(self.earlier_peak.load(Relaxed)));
            self.trim(peak.max(wanted).saturating_mul(2).saturating_sub(wanted));
            allocate(size).or_else(|| {
                self.trim(0);
                allocate(size)
            })
        })?;
        self.count_taken(size);
        Some((block, size))
    }

    /// Takes back a block whose last use was queued on `queue`.
    pub fn give(&self, queue: u64, size: usize, block: B) {
        self.count_given(size);
        if Mode::current() != Mode::Off {
            let mut idle = self.idle.lock();
            idle.bytes += size;
            idle.clock += 1;
            let now = idle.clock;
            idle.blocks.entry((queue, size)).or_default().push((now, block));
        }
    }

    /// Frees idle blocks, those of the longest unused sizes first, until at most `bytes` are left.
    pub fn trim(&self, bytes: usize) {
        let mut idle = self.idle.lock();
        while idle.bytes > bytes {
            let newest = idle.blocks.iter().filter_map(|(key, blocks)| Some((blocks.last()?.0, *key)));
            let Some((_, key)) = newest.min() else { break };
            idle.pop(key);
        }
        idle.blocks.retain(|_, blocks| !blocks.is_empty());
    }

    /// Counts memory that the back end allocated without the pool.
    #[inline]
    pub fn count_taken(&self, bytes: usize) {
        let live = self.live.fetch_add(bytes, Relaxed) + bytes;
        if live > self.peak.load(Relaxed) {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    /// Undoes [`Pool::count_taken`].
    #[inline]
    pub fn count_given(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }

    /// Starts the reported peak again from what is handed out now.
    pub fn reset_peak(&self) {
        self.earlier_peak.fetch_max(self.peak.swap(self.live.load(Relaxed), Relaxed), Relaxed);
    }

    /// What is handed out now, the most that ever was, and what is kept.
    pub fn usage(&self) -> Usage {
        Usage { live: self.live.load(Relaxed), peak: self.peak.load(Relaxed), idle: self.idle.lock().bytes }
    }
}

impl<B> Idle<B> {
    fn pop(&mut self, key: (u64, usize)) -> Option<B> {
        let (_, block) = self.blocks.get_mut(&key)?.pop()?;
        self.bytes -= key.1;
        Some(block)
    }
}

/// The largest request whose block takes at most `bytes`.
pub fn largest_within(bytes: usize) -> usize {
    bytes - bytes % size_step(bytes).unwrap_or(1)
}

/// Sixteen sizes per power of two: similar requests share blocks, and at most 6% is wasted.
fn size_class(bytes: usize) -> Option<usize> {
    bytes.max(1).checked_next_multiple_of(size_step(bytes)?)
}

fn size_step(bytes: usize) -> Option<usize> {
    Some((bytes.checked_next_power_of_two()? / 32).max(512))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_only_on_its_own_queue() {
        let pool = Pool::default();
        let (block, size) = pool.take(1, 1000, |_| Some("first")).unwrap();
        pool.give(1, size, block);
        assert_eq!(pool.take(2, 1000, |_| Some("second")).unwrap().0, "second");
        assert_eq!(pool.take(1, 990, |_| Some("third")).unwrap().0, "first");
    }

    #[test]
    fn growing_requests_leave_a_bounded_cache() {
        let pool = Pool::default();
        for bytes in (1..2000).map(|step| step * 4096) {
            let ((), size) = pool.take(0, bytes, |_| Some(())).unwrap();
            pool.give(0, size, ());
            assert!(pool.usage().idle <= 2 * pool.usage().peak);
        }
        assert_eq!(pool.usage().live, 0);
    }

    #[test]
    fn a_failed_allocation_empties_the_cache_and_counts_nothing() {
        let pool = Pool::default();
        let ((), size) = pool.take(0, 4096, |_| Some(())).unwrap();
        pool.give(0, size, ());
        assert!(pool.take(0, 8192, |_| None).is_none());
        assert_eq!((pool.usage().idle, pool.usage().live), (0, 0));
    }
}
