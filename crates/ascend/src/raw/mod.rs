//! CANN's C interface, as far as we call it. Each declaration can spell itself in C, so that a compiler can
//! compare it with the vendor's headers.

pub mod functions;
mod libraries;
pub mod types;

pub use libraries::{Library, findings};

use backfuse_core::{Error, Result};
use once_cell::sync::OnceCell;

use self::types::CType;

/// A function that is looked up when first called. `F` is its pointer's type.
pub struct Function<F> {
    /// Its symbol.
    pub name: &'static str,
    library: Library,
    /// A symbol that must come from the same file.
    beside: &'static str,
    pointer: OnceCell<F>,
}

impl<F: Copy> Function<F> {
    /// # Safety
    /// `F` must be a pointer to a function with the symbol's prototype.
    pub const unsafe fn new(library: Library, name: &'static str, beside: &'static str) -> Self {
        Function { name, library, beside, pointer: OnceCell::new() }
    }

    /// The pointer, or why there is none.
    #[inline]
    pub fn get(&self) -> Result<F> {
        let find = || {
            // SAFETY: `new`'s promise. The files are never unloaded.
            let symbol =
                |file: &libloading::Library, name: &str| unsafe { file.get::<F>(name) }.ok().map(|f| *f);
            let mut files = self.library.files()?.iter();
            let found = files
                .find(|file| symbol(file, self.beside).is_some())
                .and_then(|file| symbol(file, self.name));
            found.ok_or_else(|| Error::unavailable(self.name, self.library.lacks_symbol()))
        };
        self.pointer.get_or_try_init(find).copied()
    }
}

/// A function of any prototype.
pub trait Declaration: Sync {
    /// Its symbol.
    fn name(&self) -> &'static str;

    /// Its type in C, without `const`.
    fn prototype(&self) -> String;

    /// Whether the installed CANN has it.
    fn is_present(&self) -> bool;
}

impl<F: CType + Copy + Send + Sync> Declaration for Function<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn prototype(&self) -> String {
        F::spelling()
    }

    fn is_present(&self) -> bool {
        self.get().is_ok()
    }
}
