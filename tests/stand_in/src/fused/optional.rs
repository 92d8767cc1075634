//! Arguments that may be NULL.

use std::ops::Deref;

use crate::op::Result;
use crate::op::argument::{Argument, Uses};

/// `operator!` cannot take a bare `Option`, whose own `take` hides that of [`Argument`].
pub struct Optional<T>(pub Option<T>);

impl<T> Deref for Optional<T> {
    type Target = Option<T>;

    fn deref(&self) -> &Option<T> {
        &self.0
    }
}

impl<T: Argument<Raw = usize>> Argument for Optional<T> {
    type Raw = usize;

    unsafe fn take(pointer: usize, name: &'static str, uses: &mut Uses) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Argument::take(pointer, name, uses) }.map(Self)
    }
}
