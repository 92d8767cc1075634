//! Requests from outside to save and stop.

use std::{
    io,
    sync::{Arc, atomic::AtomicBool},
};

use signal_hook::{
    consts::{SIGINT, SIGTERM, SIGUSR1, SIGXFSZ},
    flag,
};

/// The exit status of a run that was stopped, which is a shell's for Ctrl-C.
pub const STOPPED: u8 = 130;

/// From now on these signals only set the flag, but for a second Ctrl-C.
pub fn catch_signals() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::default();
    flag::register_conditional_shutdown(SIGINT, STOPPED.into(), Arc::clone(&stop))?;
    // `mpirun` passes SIGUSR1 on, whereas after the other two it soon kills its ranks.
    for signal in [SIGINT, SIGTERM, SIGUSR1] {
        flag::register(signal, Arc::clone(&stop))?;
    }
    // So that a limit on the size of files is an error that names the file.
    flag::register(SIGXFSZ, Arc::default())?;
    Ok(stop)
}
