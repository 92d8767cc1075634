//! Whether this thread records ops, and what they keep.

use std::{cell::Cell, thread::LocalKey};

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
    static RECOMPUTING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` without recording: its results are untracked, and nothing is saved for backward.
///
/// ```
/// # use backfuse::{Device::Cpu, *};
/// let x = Var::from_slice(&[1.0f32], &[1], Cpu)?.trainable()?;
/// assert!(!no_grad(|| x.exp())?.requires_grad());
/// # Ok::<(), Error>(())
/// ```
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    with(&RECORDING, false, body)
}

/// Runs `body` with recording on, even inside [`no_grad`].
pub fn enable_grad<T>(body: impl FnOnce() -> T) -> T {
    with(&RECORDING, true, body)
}

/// Runs `body` so that the results of its RMSNorms and of [`split_rope`](crate::split_rope) are not kept for backward,
/// which computes them again. That costs one more pass over each, and changes no gradient.
pub fn recompute_cheap<T>(body: impl FnOnce() -> T) -> T {
    with(&RECOMPUTING, true, body)
}

pub(crate) fn recomputes_cheap() -> bool {
    RECOMPUTING.get() && is_recording()
}

#[inline]
pub(crate) fn is_recording() -> bool {
    RECORDING.get()
}

fn with<T>(flag: &'static LocalKey<Cell<bool>>, value: bool, body: impl FnOnce() -> T) -> T {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(value));
    body()
}
