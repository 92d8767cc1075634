//! Finding and opening CANN's libraries.

use std::{env, error::Error as _, path::PathBuf};

use backfuse_core::{Error, Result};
use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LAZY};
use once_cell::sync::OnceCell;

/// A part of CANN. Each needs those before it, but HCCL needs only the runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// AscendCL.
    Runtime,
    /// Descriptors and executors.
    Base,
    /// The aclnn operators.
    Operators,
    /// Collectives.
    Hccl,
}

/// The files that opened, which stay loaded, and what came of each attempt.
#[derive(Default)]
struct Search {
    files: Vec<libloading::Library>,
    attempts: Vec<String>,
}

impl Library {
    /// Sets of files. The first set of which any file opens is taken: the operators' single library must not
    /// be mixed with the split ones.
    fn choices(self) -> &'static [&'static [&'static str]] {
        match self {
            Library::Runtime => &[&["libascendcl.so"], &["libacl_rt.so"]],
            Library::Base => &[&["libnnopbase.so"]],
            Library::Operators => &[
                &["libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so", "libopapi_legacy.so"],
                &["libopapi.so"],
            ],
            Library::Hccl => &[&["libhccl.so"]],
        }
    }

    fn search(self) -> &'static Search {
        static SEARCHES: [OnceCell<Search>; 4] = [const { OnceCell::new() }; 4];
        SEARCHES[self as usize].get_or_init(|| {
            match self {
                Library::Runtime => {}
                Library::Base | Library::Hccl => _ = Library::Runtime.search(),
                Library::Operators => _ = Library::Base.search(),
            }
            let mut search = Search::default();
            for names in self.choices() {
                if search.files.is_empty() {
                    names.iter().for_each(|name| search.open(name));
                }
            }
            search
        })
    }

    pub(crate) fn files(self) -> Result<&'static [libloading::Library]> {
        let Search { files, attempts } = self.search();
        if !files.is_empty() {
            return Ok(files);
        }
        let remedy = "Install CANN 8.5 or later with its operators, and source its `set_env.sh`";
        let part = if self == Library::Hccl { "HCCL" } else { "ascend" };
        Err(Error::unavailable(part, format_args!("{}. {remedy}", attempts.join("; "))))
    }

    pub(super) fn lacks_symbol(self) -> String {
        format!("CANN's libraries lack that symbol ({})", self.search().attempts.join("; "))
    }
}

impl Search {
    /// In the CANN that `set_env.sh` named, or else on the library path.
    fn open(&mut self, name: &str) {
        let home = env::var_os("ASCEND_HOME_PATH").map(|home| PathBuf::from(home).join("lib64").join(name));
        let path = home.filter(|path| path.exists()).unwrap_or_else(|| name.into());
        // SAFETY: this runs the initialisers of the vendor's own library. Later ones need its symbols.
        match unsafe { unix::Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) } {
            Ok(file) => {
                self.files.push(file.into());
                self.attempts.push(format!("{}: loaded", path.display()));
            }
            Err(error) => self.attempts.push(error.source().unwrap_or(&error).to_string()),
        }
    }
}

/// A line for each file that is tried, with what came of it.
pub fn findings() -> impl Iterator<Item = &'static str> {
    let parts = [Library::Runtime, Library::Base, Library::Operators, Library::Hccl];
    parts.into_iter().flat_map(|part| &part.search().attempts).map(String::as_str)
}
