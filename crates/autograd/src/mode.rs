//! Whether this thread records ops.

use std::cell::Cell;

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

/// Runs `body` without recording: its results are untracked, and nothing is saved for backward.
pub fn no_grad<T>(body: impl FnOnce() -> T) -> T {
    with_recording(false, body)
}

/// Runs `body` with recording on, even inside [`no_grad`].
pub fn enable_grad<T>(body: impl FnOnce() -> T) -> T {
    with_recording(true, body)
}

#[inline]
pub(crate) fn is_recording() -> bool {
    RECORDING.get()
}

fn with_recording<T>(recording: bool, body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            RECORDING.set(self.0);
        }
    }
    let _restore = Restore(RECORDING.replace(recording));
    body()
}
