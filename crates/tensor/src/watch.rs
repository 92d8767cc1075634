//! Finding out which tensors a piece of work uses, for whoever will do it again later.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{SavedTensor, Tensor};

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
    pub tensor: UsedTensor,
    /// Whether the work wrote to that memory.
    pub is_written: bool,
}

/// Gives no access to the memory, which may hold indices that an op keeps private because its kernels trust them.
pub struct UsedTensor(pub(crate) Tensor);

impl UsedTensor {
    /// As [`Tensor::save`], but the result can only be checked.
    pub fn save(&self) -> SavedTensor {
        self.0.save().sealed()
    }
}

impl fmt::Debug for UsedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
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
                let first = || Used { tensor: UsedTensor(self.clone()), is_written };
                watch.used.entry(self.storage.as_ptr().addr()).or_insert_with(first).is_written |= is_written;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Context, Device, Error};

    #[test]
    fn what_a_watch_saw_can_be_checked_but_not_reached() {
        let private = Tensor::from_slice(&[7i32], &[1], Device::Cpu).unwrap();
        let seen = watch(|| private.to_vec::<i32>()).1[0].tensor.save();
        assert_eq!(seen.check("test"), Ok(()));
        assert!(seen.get(&Context::current(Device::Cpu).unwrap(), "test").is_err());
        private.mark_written();
        assert!(matches!(seen.check("test"), Err(Error::Modified { .. })));
    }
}
