//! Tensors in safetensors files. It needs the cargo feature `safetensors`.
//!
//! Reading and saving both keep one tensor on the host at a time.
//!
//! ```
//! use backfuse::{Device, Tensor, safetensors};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("weights.safetensors");
//! let device = Device::auto()?;
//! let bias = Tensor::from_slice(&[1.0f32, 2.0], &[2], device)?;
//! safetensors::save(&path, [("bias", &bias)], &[("step", "7")])?;
//!
//! let file = safetensors::File::open(&path)?;
//! assert_eq!(file.metadata("step"), Some("7"));
//! assert_eq!(file.read("bias", device)?.to_f32_vec()?, [1.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use serde_json::{Map, json};

use crate::{Context, DType, Device, Tensor};

const STORED_AS: [(DType, Dtype); 7] = [
    (DType::F32, Dtype::F32),
    (DType::Bf16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::Bool, Dtype::BOOL),
];

/// The header's entry that is not a tensor.
const METADATA: &str = "__metadata__";

/// The format's limit, in bytes.
const LONGEST_HEADER: u64 = 100_000_000;

/// Why a file could not be read or saved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The operating system refused.
    #[error("{action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    /// The file is cut short, or its header does not describe it.
    #[error("{} is not a whole safetensors file: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },

    /// The file has no tensor of this name.
    #[error("{} has no tensor `{name}`", path.display())]
    Missing { path: PathBuf, name: String },

    /// The tensor's dtype is not a [`DType`].
    #[error("`{name}` in {} is {dtype}, which is not implemented", path.display())]
    Dtype { path: PathBuf, name: String, dtype: String },

    /// Two tensors to be saved have one name, or one has the metadata's.
    #[error("the name `{0}` is taken")]
    Name(String),

    /// A tensor could not be moved to or from its device.
    #[error(transparent)]
    Tensor(#[from] crate::Error),
}

/// An open file whose header has been checked. It is read rather than mapped, so that cutting it short while it is
/// open gives an error and no signal.
#[derive(Debug)]
pub struct File {
    path: PathBuf,
    file: fs::File,
    header: Metadata,
    /// Where the first tensor starts.
    start: u64,
}

impl File {
    /// Reads the header only.
    pub fn open(path: impl AsRef<Path>) -> Result<File, Error> {
        let path = path.as_ref();
        let file = fs::File::open(path).map_err(failure("reading", path))?;
        let (len, mut first) = (file.metadata().map_err(failure("reading", path))?.len(), [0; 8]);
        let damaged = |reason| Error::Damaged { path: path.into(), reason };
        read_at(&file, path, &mut first, 0)?;
        let header_len = u64::from_le_bytes(first);
        if header_len > LONGEST_HEADER.min(len) {
            return Err(damaged(format!("it has {len} bytes, and claims a header of {header_len}")));
        }
        let mut text = vec![0; header_len as usize];
        read_at(&file, path, &mut text, 8)?;
        // Parsing also checks that the tensors follow each other, and have the sizes of their shapes.
        let header: Metadata = serde_json::from_slice(&text).map_err(|error| damaged(error.to_string()))?;
        let start = 8 + header_len;
        match start.saturating_add(header.data_len() as u64) {
            end if end == len => Ok(File { path: path.into(), file, header, start }),
            end => Err(damaged(format!("it has {len} bytes, and its header describes {end}"))),
        }
    }

    /// The tensors' names, in the order in which they are stored.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// A tensor's shape, if the file has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.header.info(name).map(|info| info.shape.as_slice())
    }

    /// One entry of the metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// A copy of a tensor on `device`, in its stored dtype.
    pub fn read(&self, name: &str, device: Device) -> Result<Tensor, Error> {
        let info = self.info(name)?;
        let Some((dtype, _)) = STORED_AS.into_iter().find(|&(_, stored)| stored == info.dtype) else {
            return Err(Error::Dtype {
                path: self.path.clone(),
                name: name.into(),
                dtype: info.dtype.to_string(),
            });
        };
        let host = Context::current(Device::Cpu)?.empty(&info.shape, dtype)?;
        self.fill(host.write()?.bytes(), info)?;
        // Truth values have yet to be checked.
        if device == Device::Cpu && dtype != DType::Bool {
            return Ok(host);
        }
        Ok(Tensor::from_bytes(host.read()?.bytes(), &info.shape, dtype, device)?)
    }

    /// A tensor's stored bytes.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>, Error> {
        let (info, mut bytes) = (self.info(name)?, Vec::new());
        let len = info.data_offsets.1 - info.data_offsets.0;
        let too_long = |_| crate::Error::OutOfMemory { device: Device::Cpu.to_string(), bytes: len };
        bytes.try_reserve_exact(len).map_err(too_long)?;
        bytes.resize(len, 0);
        self.fill(&mut bytes, info).map(|()| bytes)
    }

    fn fill(&self, bytes: &mut [u8], info: &TensorInfo) -> Result<(), Error> {
        read_at(&self.file, &self.path, bytes, self.start + info.data_offsets.0 as u64)
    }

    fn info(&self, name: &str) -> Result<&TensorInfo, Error> {
        self.header.info(name).ok_or_else(|| Error::Missing { path: self.path.clone(), name: name.into() })
    }
}

/// Saves tensors of any layout and device, by [`write_whole`]. The same arguments give the same bytes.
pub fn save<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    metadata: &[(&str, &str)],
) -> Result<(), Error> {
    // With the widest elements first, every tensor is aligned.
    let mut tensors: Vec<_> = tensors.into_iter().collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    let metadata = metadata.iter().map(|&(key, value)| (key, json!(value))).collect();
    let (mut header, mut end) = (Map::from_iter([(METADATA.to_owned(), metadata)]), 0);
    for (name, tensor) in &tensors {
        let stored =
            STORED_AS.into_iter().find(|&(dtype, _)| dtype == tensor.dtype()).map(|(_, stored)| stored);
        let offsets = [end, tensor.bytes().saturating_add(end)];
        let info = json!({"dtype": stored, "shape": tensor.shape(), "data_offsets": offsets});
        if header.insert(name.as_ref().into(), info).is_some() {
            return Err(Error::Name(name.as_ref().into()));
        }
        end = offsets[1];
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let start = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
    write_whole(path, [Ok(start)].into_iter().chain(tensors.iter().map(|(_, tensor)| tensor.to_bytes())))
}

/// Writes `chunks` as a file that appears whole and on the disk, or else leaves the old one. It also serves for the
/// settings that go with tensors. A killed process leaves a hidden `.partial` file, which the next write removes.
pub fn write_whole(
    path: impl AsRef<Path>,
    chunks: impl IntoIterator<Item = crate::Result<impl AsRef<[u8]>>>,
) -> Result<(), Error> {
    const SUFFIX: &str = ".partial";
    let (path, failed) = (path.as_ref(), failure("writing", path.as_ref()));
    let folder = path.parent().filter(|folder| !folder.is_empty()).unwrap_or(Path::new("."));
    let prefix = format!(".{}~", path.file_name().unwrap_or_default().display());
    for entry in fs::read_dir(folder).map_err(failed)?.flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(&prefix) && name.ends_with(SUFFIX))
        {
            fs::remove_file(entry.path()).map_err(failed)?;
        }
    }
    // The umask narrows these, as for any new file.
    let usual = fs::Permissions::from_mode(0o666);
    let partial =
        tempfile::Builder::new().prefix(&prefix).suffix(SUFFIX).permissions(usual).tempfile_in(folder);
    let partial = partial.map_err(failed)?;
    for chunk in chunks {
        partial.as_file().write_all(chunk?.as_ref()).map_err(failed)?;
    }
    partial.as_file().sync_all().map_err(failed)?;
    partial.persist(path).map_err(|refused| failed(refused.error))?;
    // The new name is only durable once the folder is.
    fs::File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed)
}

fn read_at(file: &fs::File, path: &Path, bytes: &mut [u8], offset: u64) -> Result<(), Error> {
    file.read_exact_at(bytes, offset).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::Damaged { path: path.into(), reason: "it ends early".into() },
        _ => failure("reading", path)(cause),
    })
}

fn failure(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error + Copy {
    move |cause| Error::Io { action, path: path.into(), cause }
}
