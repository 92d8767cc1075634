//! Finding out which tensors a piece of work uses, for whoever will do it again later.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::Tensor;

/// How many watches may begin within an outermost one before their numbers could be another thread's.
const NUMBERS_EACH: u64 = 1 << 24;

struct Watch {
    /// Memory made since this watch began has a number from here to the thread's latest.
    number: u64,
    used: HashMap<usize, Used>,
}

thread_local! {
    /// The number of the last watch that began; 0 outside any.
    static LATEST: Cell<u64> = const { Cell::new(0) };
    static WATCHES: RefCell<Vec<Watch>> = const { RefCell::new(Vec::new()) };
}

/// A tensor that was made before the work that used it.
pub struct Used {
    /// One view of its memory.
    pub tensor: Tensor,
    /// Whether the work wrote to that memory.
    pub is_written: bool,
}

/// Runs `body`, and lists the memory from outside it that its ops read or wrote on this thread.
pub fn watch<T>(body: impl FnOnce() -> T) -> (T, Vec<Used>) {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            if WATCHES.with_borrow_mut(|watches| (watches.pop(), watches.is_empty())).1 {
                LATEST.set(0);
            }
        }
    }
    let number = match LATEST.get() {
        0 => NEXT.fetch_add(NUMBERS_EACH, Relaxed),
        latest => latest + 1,
    };
    LATEST.set(number);
    WATCHES.with_borrow_mut(|watches| watches.push(Watch { number, used: HashMap::new() }));
    let (_leave, result) = (Leave, body());
    let used = WATCHES.with_borrow_mut(|watches| watches.last_mut().map(|own| std::mem::take(&mut own.used)));
    (result, used.unwrap_or_default().into_values().collect())
}

/// What new memory is marked with.
#[inline]
pub(crate) fn latest() -> u64 {
    LATEST.get()
}

impl Tensor {
    #[inline]
    pub(crate) fn note_use(&self, is_written: bool) {
        if latest() != 0 {
            self.tell_watches(is_written);
        }
    }

    #[cold]
    fn tell_watches(&self, is_written: bool) {
        let is_older = |watch: &&mut Watch| !(watch.number..=latest()).contains(&self.storage.made_in);
        WATCHES.with_borrow_mut(|watches| {
            for watch in watches.iter_mut().filter(is_older) {
                let first = || Used { tensor: self.clone(), is_written };
                watch.used.entry(self.storage.as_ptr().addr()).or_insert_with(first).is_written |= is_written;
            }
        });
    }
}
