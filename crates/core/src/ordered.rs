//! Pooled device memory that stays ordered across streams.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Result,
    pool::{Mode, Pool},
};

/// An accelerator's queue of work, as its buffers see it.
pub trait Stream {
    /// One allocation from the driver. Dropping it waits for the device, and frees it.
    type Block: 'static;

    /// Never that of another stream, dead or alive.
    fn id(&self) -> u64;

    /// The device's.
    fn pool(&self) -> &'static Pool<Self::Block>;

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
    home: Mutex<Arc<S>>,
}

impl<S: Stream> Buffer<S> {
    /// At least `bytes` of memory, for use on `stream`.
    pub fn new(stream: &Arc<S>, bytes: usize) -> Result<Self> {
        let (block, address, size) = stream.take_block(bytes)?;
        let buffer = Buffer { block: Some(block), address, size, home: Mutex::new(stream.clone()) };
        if Mode::current() == Mode::Poison {
            // SAFETY: the block holds `size` bytes.
            unsafe { stream.fill(address, Mode::POISON, size) }?;
        }
        Ok(buffer)
    }

    /// The address, for work that the caller is about to queue on `stream`.
    #[inline]
    pub fn address_on(&self, stream: &Arc<S>) -> Result<u64> {
        let mut home = self.home.lock();
        if !Arc::ptr_eq(&home, stream) {
            stream.wait_for(&home)?;
            *home = stream.clone();
        }
        Ok(self.address)
    }

    /// The address, to judge alignment by.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl<S: Stream> Drop for Buffer<S> {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            let home = self.home.get_mut();
            home.pool().give(home.id(), self.size, block);
        }
    }
}

/// For [`Stream::id`].
pub fn new_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}
