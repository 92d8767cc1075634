//! Pooled device memory that stays ordered across streams.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Error, Result,
    pool::{Mode, Pool},
};

/// An accelerator's queue of work, as its buffers see it.
pub trait Stream {
    /// One allocation from the driver. Dropping it waits for the device, and frees it.
    type Block: 'static;

    /// Never that of another stream, dead or alive.
    fn id(&self) -> u64;

    /// The device's.
    ///
    /// # Safety
    /// Every block that enters it must be this device's, of the size that is stated, and idle but for its queue.
    unsafe fn pool(&self) -> &'static Pool<Self::Block>;

    /// A block from [`Stream::pool`], its address and its true size.
    fn take_block(&self, bytes: usize) -> Result<(Self::Block, u64, usize)>;

    /// Holds back later work on this stream until what `other` has queued so far is done.
    fn wait_for(&self, other: &Self) -> Result<()>;

    /// Queues the filling of memory with one byte.
    ///
    /// # Safety
    /// `address` must have room for `len` bytes.
    unsafe fn fill(&self, address: u64, byte: u8, len: usize) -> Result<()>;
}

/// Device memory of unspecified content.
///
/// It belongs to the stream that used it last. Another stream first waits for that one, and when dropped
/// it is reused only there. So callers never order streams by hand.
pub struct Buffer<S: Stream> {
    block: Option<S::Block>,
    address: u64,
    size: usize,
    users: Mutex<Users<S>>,
}

struct Users<S> {
    home: Arc<S>,
    /// The only thread that has asked for the address, or `None` after a second.
    thread: Option<usize>,
    late: Late<S>,
}

/// Earlier homes. A thread queues its work some time after it has the address, and another may have moved the
/// buffer meanwhile, so waiting for the home is then not enough before the memory is reused.
enum Late<S> {
    None,
    One(Arc<S>),
    Many,
}

impl<S: Stream> Buffer<S> {
    /// At least `bytes` of memory, for use on `stream`.
    pub fn new(stream: &Arc<S>, bytes: usize) -> Result<Self> {
        let (block, address, size) = stream.take_block(bytes)?;
        let users = Users { home: stream.clone(), thread: Some(this_thread()), late: Late::None };
        let buffer = Buffer { block: Some(block), address, size, users: Mutex::new(users) };
        if Mode::current() == Mode::Poison {
            // SAFETY: the block holds `size` bytes.
            unsafe { stream.fill(address, Mode::POISON, size) }?;
        }
        Ok(buffer)
    }

    /// The address, for work that the caller is about to queue on `stream`.
    #[inline]
    pub fn address_on(&self, stream: &Arc<S>) -> Result<u64> {
        let mut users = self.users.lock();
        users.thread.take_if(|thread| *thread != this_thread());
        if !Arc::ptr_eq(&users.home, stream) {
            users.move_to(stream)?;
        }
        Ok(self.address)
    }

    /// The address, to judge alignment by.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl<S: Stream> Users<S> {
    fn move_to(&mut self, stream: &Arc<S>) -> Result<()> {
        // SAFETY: the pools are only compared.
        if !unsafe { std::ptr::eq(self.home.pool(), stream.pool()) } {
            return Err(Error::argument("access", "stream", "another device's", "one of the buffer's"));
        }
        stream.wait_for(&self.home)?;
        let left = std::mem::replace(&mut self.home, stream.clone());
        self.late = match &self.late {
            _ if self.thread.is_some() => Late::None,
            Late::None => Late::One(left),
            Late::One(other) if Arc::ptr_eq(other, stream) => Late::One(left),
            _ => Late::Many,
        };
        Ok(())
    }
}

impl<S: Stream> Drop for Buffer<S> {
    fn drop(&mut self) {
        let Users { home, late, .. } = self.users.get_mut();
        let is_ordered = match late {
            Late::None => true,
            Late::One(other) => home.wait_for(other).is_ok(),
            Late::Many => false,
        };
        // SAFETY: the block came from this pool at this size, and goes back only if no other stream can be using it.
        let pool = unsafe { home.pool() };
        match self.block.take() {
            Some(block) if is_ordered => pool.give(home.id(), self.size, block),
            _ => pool.count_given(self.size),
        }
    }
}

/// Differs between threads that are alive, and is quicker to get than a `ThreadId`.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// For [`Stream::id`].
pub fn new_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Mock {
        id: u64,
        pool: &'static Pool<()>,
        waited_for: Mutex<Vec<u64>>,
    }

    impl Stream for Mock {
        type Block = ();

        fn id(&self) -> u64 {
            self.id
        }

        unsafe fn pool(&self) -> &'static Pool<()> {
            self.pool
        }

        fn take_block(&self, bytes: usize) -> Result<((), u64, usize)> {
            Ok(((), 0, self.pool.take(self.id, bytes, |_| Some(())).unwrap().1))
        }

        fn wait_for(&self, other: &Mock) -> Result<()> {
            self.waited_for.lock().push(other.id);
            Ok(())
        }

        unsafe fn fill(&self, _: u64, _: u8, _: usize) -> Result<()> {
            Ok(())
        }
    }

    fn streams_of_a_device() -> [Arc<Mock>; 3] {
        Mode::Reuse.select();
        let pool = &*Box::leak(Box::default());
        [0, 1, 2].map(|id| Arc::new(Mock { id, pool, waited_for: Mutex::default() }))
    }

    #[test]
    fn a_buffer_stays_on_its_device() {
        let ([own, ..], [other, ..]) = (streams_of_a_device(), streams_of_a_device());
        assert!(Buffer::new(&own, 512).unwrap().address_on(&other).is_err());
        assert_eq!((own.pool.usage().idle, other.pool.usage().idle), (512, 0));
    }

    #[test]
    fn memory_that_threads_shared_is_reused_only_after_all_their_streams() {
        // Whether another thread moves it, and to which stream at last; that one's waits, and the bytes kept.
        let cases: [(_, _, &[u64], _); 3] =
            [(false, 2, &[1], 512), (true, 1, &[0, 0], 512), (true, 2, &[1], 0)];
        for (is_shared, last, waits, kept) in cases {
            let streams = streams_of_a_device();
            let buffer = Buffer::new(&streams[0], 512).unwrap();
            let visit = || streams[..=last].iter().try_for_each(|stream| buffer.address_on(stream).map(drop));
            if is_shared { std::thread::scope(|scope| scope.spawn(visit).join().unwrap()) } else { visit() }
                .unwrap();
            drop(buffer);
            let usage = streams[0].pool.usage();
            assert_eq!((&streams[last].waited_for.lock()[..], usage.idle, usage.live), (waits, kept, 0));
        }
    }
}
