//! Running CPU kernels on PyTorch's own threads. Those spin for a while after each of its ops, and would
//! otherwise hold the cores that ours need.

use std::{
    ffi::{c_uint, c_void},
    path::Path,
};

use backfuse_cpu::parallel::{Team, Work};
use once_cell::sync::OnceCell;

/// libgomp's entry for a parallel region, which LLVM's and Intel's runtimes have too: the body, its argument, the
/// number of threads and flags.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static PARALLEL: OnceCell<Parallel> = OnceCell::new();

/// Looks among the dependencies of a library that PyTorch has loaded.
pub fn find_in(library: &Path) {
    // SAFETY: the library is loaded already, and Python never unloads it. The symbol has this type.
    let found = unsafe {
        libloading::Library::new(library)
            .and_then(|library| library.get::<Parallel>(b"GOMP_parallel").map(|symbol| *symbol))
    };
    if let Ok(parallel) = found {
        let _ = PARALLEL.set(parallel);
    }
}

/// With a PyTorch that has no OpenMP, the threads are rayon's.
pub fn team(size: usize) -> Team {
    Team { size, run: PARALLEL.get().map(|_| run as _) }
}

fn run(threads: usize, mut work: Work<'_>) {
    unsafe extern "C" fn body(work: *mut c_void) {
        // SAFETY: this is `run`'s argument, which outlives the region.
        unsafe { (*work.cast::<Work<'_>>())() }
    }
    let parallel = PARALLEL.get().expect("`team` saw it");
    // SAFETY: the call returns once every thread has left `body`.
    unsafe { parallel(body, (&raw mut work).cast(), threads as c_uint, 0) }
}
