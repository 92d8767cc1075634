//! Compiling device code with NVRTC, through a cache on disk.

use std::{
    ffi::{CStr, CString},
    fmt,
    hash::{Hash, Hasher},
};

use backfuse_core::{DType, Error, Result};
use cudarc::nvrtc::{result, result::NvrtcError, sys};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

use crate::{cache, libraries};

/// Put before every source.
const SHARED_HEADERS: [(&str, &str); 4] = [
    ("prelude.cuh", include_str!("prelude.cuh")),
    ("pack.cuh", include_str!("pack.cuh")),
    ("barrier.cuh", include_str!("barrier.cuh")),
    ("reduce.cuh", include_str!("reduce.cuh")),
];

/// The matrix units' instructions, for a [`Source`] to list. They multiply the 16-bit type `T`.
pub const MATRIX_UNITS: (&str, &str) = ("matrix.cuh", include_str!("matrix.cuh"));

/// Device code: file names and their text, joined in order after the shared headers.
#[derive(Debug)]
pub struct Source(pub &'static [(&'static str, &'static str)]);

/// A source with values for its compile-time constants. A call whose program depends on the number of tokens must
/// [prepare](crate::Gpu::prepare) all that it may choose.
#[derive(Clone, Debug)]
pub struct Program {
    source: &'static Source,
    constants: SmallVec<(&'static str, Constant), 26>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Constant {
    Number(usize),
    Type(DType),
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.source, other.source) && self.constants == other.constants
    }
}

impl Eq for Program {}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.source.0.last().map_or("", |file| file.0))?;
        self.constants.iter().try_for_each(|(name, value)| match value {
            Constant::Number(number) => write!(f, " {name}={number}"),
            Constant::Type(dtype) => write!(f, " {name}={dtype}"),
        })
    }
}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.source, state);
        self.constants.iter().for_each(|(_, value)| value.hash(state));
    }
}

impl Program {
    /// `source`, with no constants yet.
    pub fn new(source: &'static Source) -> Program {
        Program { source, constants: SmallVec::new() }
    }

    /// Declares `constexpr int name`.
    pub fn number(mut self, name: &'static str, value: impl Into<usize>) -> Program {
        self.constants.push((name, Constant::Number(value.into())));
        self
    }

    /// Declares the type `name`.
    pub fn dtype(mut self, name: &'static str, dtype: DType) -> Program {
        self.constants.push((name, Constant::Type(dtype)));
        self
    }

    /// Machine code for `sm_<arch>`. It needs NVRTC but no card.
    pub fn compile(&self, arch: u32) -> Result<Vec<u8>> {
        libraries::load_nvrtc()?;
        // The `a` target unlocks Hopper's `wgmma`.
        let target = format!("--gpu-architecture=sm_{arch}{}", if arch == 90 { "a" } else { "" });
        let (text, options) =
            (self.text(), [target.as_str(), "--std=c++17", "--device-as-default-execution-space"]);
        let key = xxh3_128(format!("{:?} {options:?} {text}", nvrtc_version()?).as_bytes());
        cache::get_or_compile(key, || run_nvrtc(text, &options))
    }

    fn text(&self) -> String {
        let file = |(name, text): &(&str, &str)| format!("#line 1 \"{name}\"\n{text}");
        let constant = |(name, value): &(&str, Constant)| match value {
            Constant::Number(number) => format!("constexpr int {name} = {number};\n"),
            Constant::Type(dtype) => format!("using {name} = {dtype};\n"),
        };
        let headers = SHARED_HEADERS.iter().map(file);
        headers.chain(self.constants.iter().map(constant)).chain(self.source.0.iter().map(file)).collect()
    }
}

fn failure(message: impl ToString) -> Error {
    Error::Vendor { call: "NVRTC", message: message.to_string() }
}

fn nvrtc_version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(failure)?;
    Ok((major, minor))
}

fn run_nvrtc(text: String, options: &[&str]) -> Result<Vec<u8>> {
    let text = CString::new(text).map_err(failure)?;
    let program = result::create_program(&text, None).map_err(failure)?;
    // SAFETY: `program` and `text` live until the program is destroyed, and buffers have the reported sizes.
    unsafe {
        let compile = || -> Result<Vec<u8>, NvrtcError> {
            result::compile_program(program, options)?;
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        };
        let cubin = compile().map_err(|error| match result::get_program_log(program) {
            Ok(log) if !log.is_empty() => {
                failure(format!("{error}: {}", CStr::from_ptr(log.as_ptr()).to_string_lossy()))
            }
            _ => failure(error),
        });
        result::destroy_program(program).map_err(failure)?;
        cubin
    }
}
