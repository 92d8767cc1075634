//! Processes that find the stand-in as their CANN, and its controls.

use std::{
    env,
    ffi::{CStr, c_char},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::LazyLock,
};

use backfuse::Result;
use libloading::Library;
use tempfile::TempDir;

pub const XTASK: &str = env!("CARGO_BIN_EXE_xtask-devices");

/// Marks the process in which a test's body runs.
const IS_CHILD: &str = "BACKFUSE_TEST_CHILD";

pub fn is_child() -> bool {
    env::var_os(IS_CHILD).is_some()
}

pub fn home() -> &'static Path {
    static HOME: LazyLock<PathBuf> = LazyLock::new(|| match is_child() {
        true => env::var_os("ASCEND_HOME_PATH").unwrap().into(),
        false => xtask::stand_in::install().unwrap(),
    });
    &HOME
}

/// An installation that lacks some libraries and symbols.
pub fn home_without(libraries: &[&str], symbols: &[&str]) -> TempDir {
    let (folder, mut bytes) =
        (tempfile::tempdir().unwrap(), fs::read(home().join("lib64/libascendcl.so")).unwrap());
    for symbol in symbols {
        let name = format!("{symbol}\0");
        let places = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(name.as_bytes())));
        assert!(!places.is_empty(), "{symbol}");
        places.into_iter().for_each(|at| bytes[at] = b'_');
    }
    let (file, lib64) = (folder.path().join("stand-in.so"), folder.path().join("lib64"));
    fs::write(&file, bytes).and_then(|()| fs::create_dir(&lib64)).unwrap();
    let names = fs::read_dir(home().join("lib64")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| !libraries.iter().any(|library| name == library)).for_each(|name| {
        symlink(&file, lib64.join(name)).unwrap();
    });
    folder
}

/// A command that finds no CANN but the one in `home`.
pub fn command(program: impl AsRef<std::ffi::OsStr>, home: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("ASCEND_HOME_PATH", home).env_remove("LD_LIBRARY_PATH").env_remove("BACKFUSE_DEVICE");
    command
}

/// The command that runs the calling test again, with [`is_child`] true. CANN starts once in a process.
pub fn again(home: &Path) -> Command {
    let mut command = command(env::current_exe().unwrap(), home);
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(IS_CHILD, "1");
    command
}

/// What it printed.
#[track_caller]
pub fn succeeded(output: Output) -> String {
    let [out, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{out}{error}");
    out
}

/// Runs `test` in a process of its own, and then ends CANN there, which reports any leak.
pub fn alone(settings: &[(&str, &str)], test: impl FnOnce() -> Result<()>) {
    alone_without(&[], &[], settings, test);
}

/// As [`alone`], in [`home_without`].
pub fn alone_without(
    libraries: &[&str],
    symbols: &[&str],
    settings: &[(&str, &str)],
    test: impl FnOnce() -> Result<()>,
) {
    if is_child() {
        return test().and_then(|()| backfuse::ascend::shutdown()).unwrap();
    }
    let home = home_without(libraries, symbols);
    let printed = succeeded(again(home.path()).envs(settings.iter().copied()).output().unwrap());
    assert!(printed.contains("1 passed"), "{printed}");
}

fn control<F: Copy>(name: &str) -> F {
    // SAFETY: this is our own library, and the callers below give each symbol its type.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(home().join("lib64/libascendcl.so")) }.unwrap());
    // SAFETY: as above.
    *unsafe { LIBRARY.get(name) }.unwrap()
}

fn text(name: &str) -> String {
    // SAFETY: the string lives until this thread's next control call.
    unsafe { CStr::from_ptr(control::<extern "C" fn() -> *const c_char>(name)()) }.to_string_lossy().into()
}

/// Makes the `n`th call from now fail, or none for 0.
pub fn fail_call(n: u64) {
    control::<extern "C" fn(u64)>("standInFailCall")(n);
}

/// The call that was made to fail, if it has come.
pub fn failed_call() -> Option<String> {
    Some(text("standInFailedCall")).filter(|name| !name.is_empty())
}

/// Counts of all that has been created and not released.
pub fn live() -> String {
    text("standInLive")
}

pub fn take_violations() -> String {
    text("standInTakeViolations")
}

/// How often the host has waited for a device.
pub fn waits() -> u64 {
    control::<extern "C" fn() -> u64>("standInWaits")()
}

/// Starts the runtime, as another library of the process might.
pub fn start_runtime() {
    assert_eq!(control::<extern "C" fn(*const c_char) -> i32>("aclInit")(std::ptr::null()), 0);
}

/// Returns the status.
pub fn end_runtime() -> i32 {
    control::<extern "C" fn() -> i32>("aclFinalize")()
}
