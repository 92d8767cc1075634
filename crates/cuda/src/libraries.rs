//! Finding NVIDIA's libraries.
//!
//! `cudarc` opens them by bare name and panics if that fails, so each is probed first. Opening one by its
//! full path makes its bare name resolve too.

use std::{env, path::PathBuf, process::Command};

use backfuse_core::{Error, Result};
use once_cell::sync::OnceCell;

const WHEEL_FOLDERS: &str = "nvidia/*/lib";

static PIP_SITES: OnceCell<Vec<PathBuf>> = OnceCell::new();

/// Says where the Python that runs this process keeps its packages, so that NVIDIA's libraries are taken from
/// there first. Only the first call counts.
pub fn prefer_pip_sites(sites: Vec<PathBuf>) {
    let _ = PIP_SITES.set(sites);
}

/// Stands in for `cudarc`'s probes, which do not exist when another crate, such as candle, has it link the libraries.
#[allow(dead_code)]
unsafe fn is_culib_present() -> bool {
    true
}

/// The probe of this module of `cudarc` if there is one, since an import in a block hides the function above.
macro_rules! probe {
    ($library:ident) => {{
        #[allow(unused_imports)]
        use cudarc::$library::sys::*;
        is_culib_present
    }};
}

/// Whether the driver's library can be opened.
pub fn has_driver() -> bool {
    // SAFETY: this runs the initialisers of NVIDIA's own library.
    unsafe { probe!(driver)() }
}

/// Makes NVRTC callable.
pub fn load_nvrtc() -> Result<()> {
    static LOADED: OnceCell<()> = OnceCell::new();
    let files = ["libnvrtc-builtins.so.1[23].*", "libnvrtc.so.1[23]"];
    LOADED.get_or_try_init(|| load(&files, "nvidia-cuda-nvrtc", probe!(nvrtc))).copied()
}

/// Makes cuBLASLt callable.
pub fn load_cublaslt() -> Result<()> {
    static LOADED: OnceCell<()> = OnceCell::new();
    LOADED.get_or_try_init(|| load(&["libcublasLt.so.1[23]"], "nvidia-cublas", probe!(cublaslt))).copied()
}

/// Opens NCCL. `cudarc` does not know the file name that pip's wheel has, so this is not left to it.
pub fn load_nccl() -> Result<libloading::Library> {
    const FILE: &str = "libnccl.so.2";
    fn open() -> Result<libloading::Library, libloading::Error> {
        // SAFETY: this runs the initialisers of NVIDIA's own library.
        unsafe { libloading::Library::new(FILE) }
    }
    load(&[FILE], "nvidia-nccl-cu13", || open().map(std::mem::forget).is_ok())?;
    open().map_err(|error| Error::unavailable("NCCL", error))
}

fn load(files: &[&str], package: &str, is_present: unsafe fn() -> bool) -> Result<()> {
    // SAFETY: this runs the initialisers of NVIDIA's own library.
    let present = || unsafe { is_present() };
    let chosen = env::var_os("BACKFUSE_CUDA_LIBS").map(PathBuf::from);
    let mut tried = Vec::new();
    let mut open_in = |folder: PathBuf| {
        let paths = files.iter().flat_map(|file| find(&folder, file));
        // SAFETY: as above. The library stays loaded, since `cudarc` keeps its symbols for ever.
        paths.for_each(|path| std::mem::forget(unsafe { libloading::Library::new(&path) }));
        tried.push(folder);
        present()
    };
    let own_wheels = PIP_SITES.get().into_iter().flatten().flat_map(|site| find(site, WHEEL_FOLDERS));
    let own_wheels = own_wheels.filter(|folder| !find(folder, files[files.len() - 1]).is_empty());
    let fallbacks = toolkit_folders().chain(std::iter::once_with(pip_folders).flatten());
    if chosen.into_iter().chain(own_wheels).any(&mut open_in)
        || present()
        || fallbacks.into_iter().any(&mut open_in)
    {
        return Ok(());
    }
    let reason = format!(
        "{} was not found on the library path or in {tried:?}; install the CUDA 12 or 13 toolkit, run \
         `pip install {package}`, or set BACKFUSE_CUDA_LIBS to the folder that holds it",
        files[files.len() - 1],
    );
    Err(Error::unavailable("cuda", reason))
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    named.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from)).map(|root| root.join("lib64"))
}

/// Where pip put NVIDIA's wheels for the `python3` on the path.
fn pip_folders() -> Vec<PathBuf> {
    // `-I` keeps Python from importing anything out of the working directory.
    let script = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')";
    let Ok(output) = Command::new("python3").args(["-I", "-c", script]).output() else { return Vec::new() };
    let sites = String::from_utf8_lossy(&output.stdout);
    sites.lines().flat_map(|site| find(site.as_ref(), WHEEL_FOLDERS)).collect()
}

fn find(folder: &std::path::Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_missing_library_is_an_error_that_says_what_was_tried_and_what_to_do() {
        let error = super::load(&["libabsent.so.1"], "nvidia-absent", || false).unwrap_err().to_string();
        let words =
            ["libabsent.so.1", "/usr/local/cuda/lib64", "pip install nvidia-absent", "BACKFUSE_CUDA_LIBS"];
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}
