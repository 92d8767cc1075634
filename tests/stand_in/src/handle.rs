//! Opaque handles. They are numbers that never recur, so a stale or foreign one is always noticed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::error::{Error, INVALID_PARAMETER, Result};

/// A pointer, as far as C can tell.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 60);
    NEXT.fetch_add(16, Relaxed)
}

/// The live objects of one kind.
pub struct Table<T> {
    kind: &'static str,
    live: Mutex<BTreeMap<Handle, T>>,
}

impl<T> Table<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, live: Mutex::new(BTreeMap::new()) }
    }

    pub fn insert(&self, object: T) -> Handle {
        let handle = new_handle();
        self.live.lock().insert(handle, object);
        handle
    }

    /// Runs `visit` with the table locked.
    pub fn with<R>(&self, handle: Handle, visit: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.live.lock().get_mut(&handle).map(visit).ok_or_else(|| self.dead(handle))
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        self.live.lock().remove(&handle).ok_or_else(|| self.dead(handle))
    }

    pub fn count(&self, counts: impl Fn(&T) -> bool) -> usize {
        self.live.lock().values().filter(|object| counts(object)).count()
    }

    fn dead(&self, handle: Handle) -> Error {
        let state = if handle == 0 { "NULL" } else { "not live: already used up, destroyed or never made" };
        Error::misuse(INVALID_PARAMETER, format!("the {} is {state}", self.kind))
    }
}

impl<T: Clone> Table<T> {
    pub fn get(&self, handle: Handle) -> Result<T> {
        self.with(handle, |object| object.clone())
    }

    pub fn all(&self) -> Vec<T> {
        self.live.lock().values().cloned().collect()
    }
}
