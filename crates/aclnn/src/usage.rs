//! Which of the vendor's fused operators may be used, and which were.

use std::{cell::RefCell, collections::BTreeSet, sync::LazyLock};

/// The fused operators that some work ran.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// Their names. There are none if all was composed from simple operators.
    pub fused: BTreeSet<&'static str>,
    /// Whether one of them may have rounded an intermediate value to 16 bits.
    pub rounds_inside: bool,
}

thread_local! {
    static WATCHES: RefCell<Vec<Usage>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work`, and notes what it queues from this thread.
pub fn watch<T>(work: impl FnOnce() -> T) -> (T, Usage) {
    let depth = WATCHES.with_borrow_mut(|watches| {
        watches.push(Usage::default());
        watches.len() - 1
    });
    let outcome = work();
    // A panic that `work` caught may have left watches of its own.
    (outcome, WATCHES.with_borrow_mut(|watches| watches.split_off(depth).swap_remove(0)))
}

pub(crate) fn note(name: &'static str, rounds_inside: bool) {
    WATCHES.with_borrow_mut(|watches| {
        for usage in watches {
            usage.fused.insert(name);
            usage.rounds_inside |= rounds_inside;
        }
    });
}

/// Whether `BACKFUSE_ASCEND_COMPOSED` asks for every op that can be composed to be so.
pub(crate) fn prefers_composed() -> bool {
    static IS_SET: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("BACKFUSE_ASCEND_COMPOSED").is_some_and(|value| value == "1"));
    *IS_SET
}
