//! Compiled kernels on disk. A cache that is damaged or cannot be written costs only time.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    sync::Once,
};

use backfuse_core::Result;
use xxhash_rust::xxh3::xxh3_128;

/// The cubin that is kept under `key`, or else the one that `compile` makes.
pub fn get_or_compile(key: u128, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let chosen = env::var_os("BACKFUSE_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    match chosen.or_else(|| Some(dirs::cache_dir()?.join("backfuse"))) {
        Some(folder) => through(&folder.join(format!("{key:032x}.cubin")), compile),
        None => compile(),
    }
}

fn through(path: &Path, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    static WARNING: Once = Once::new();
    if let Some(cubin) = read(path) {
        return Ok(cubin);
    }
    let cubin = compile()?;
    if let Err(error) = write(path, &cubin) {
        WARNING.call_once(|| {
            tracing::warn!(%error, ?path, "the kernel cache cannot be written, so kernels compile on every start")
        });
    }
    Ok(cubin)
}

/// A file is a cubin followed by its hash. The driver trusts a cubin, so damage must be found here.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (cubin, hash) = file.split_last_chunk()?;
    (xxh3_128(cubin) == u128::from_le_bytes(*hash)).then(|| cubin.to_vec())
}

fn write(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(cubin)?;
    file.write_all(&xxh3_128(cubin).to_le_bytes())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CODE: &[u8] = b"machine code";

    fn has_to_compile(path: &Path) -> bool {
        let mut has_compiled = false;
        let cubin = through(path, || (has_compiled = true, Ok(CODE.into())).1);
        assert_eq!(cubin.unwrap(), CODE);
        has_compiled
    }

    #[test]
    fn a_damaged_entry_is_compiled_again_and_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/entry.cubin");
        assert!(has_to_compile(&path) && !has_to_compile(&path));
        let whole = fs::read(&path).unwrap();
        let flipped = [&[!whole[0]], &whole[1..]].concat();
        for damaged in (0..whole.len()).map(|len| &whole[..len]).chain([&flipped[..]]) {
            fs::write(&path, damaged).unwrap();
            assert!(has_to_compile(&path) && !has_to_compile(&path));
        }
    }

    /// Permissions would not stop root.
    #[test]
    fn a_cache_that_cannot_be_written_is_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let [file, taken] = ["file", "taken.cubin"].map(|name| folder.path().join(name));
        fs::write(&file, "").and(fs::create_dir(&taken)).unwrap();
        for path in [file.join("entry.cubin"), taken] {
            assert!(has_to_compile(&path) && has_to_compile(&path));
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
