//! Tensors that files hold in pieces. One description serves reading and writing.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use backfuse::{Context, DType, Device, Tensor, Var, ops::elementwise, safetensors};
use serde_json::Value;

use super::Weights;

/// A tensor in memory. What its pieces do not cover is zero.
pub struct Stored {
    pub name: String,
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
}

/// A tensor in a file, which holds part of one in memory.
pub struct Piece {
    pub name: String,
    /// In the file.
    pub shape: Vec<usize>,
    /// The part, as a range of each axis.
    pub ranges: Vec<Range<usize>>,
    /// Whether the file has the first axis last.
    pub rotated: bool,
}

impl Piece {
    pub fn whole(name: String, shape: &[usize]) -> Piece {
        Piece::block(name, None, shape.iter().map(|&all| 0..all))
    }

    /// A range of each axis, or of each axis of one expert's matrix.
    pub fn block(
        name: String,
        expert: Option<usize>,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Piece {
        let ranges = Vec::from_iter(expert.map(|expert| expert..expert + 1).into_iter().chain(ranges));
        let shape = ranges.iter().skip(expert.is_some().into()).map(Range::len).collect();
        Piece { name, shape, ranges, rotated: false }
    }

    /// Its elements in `whole`, in the file's order.
    fn view(&self, whole: &Tensor) -> Result<Tensor> {
        let narrow =
            |view: Tensor, (axis, range): (usize, &Range<usize>)| view.narrow(axis, range.start, range.len());
        let view = self.ranges.iter().enumerate().try_fold(whole.clone(), narrow)?;
        Ok(if self.rotated { view.permute(&[1, 2, 0])? } else { view })
    }
}

/// The safetensors files of one model or adapter.
pub struct Files {
    files: Vec<safetensors::File>,
    /// Which of them has each tensor.
    places: BTreeMap<String, usize>,
}

impl Files {
    pub fn open(paths: &[PathBuf]) -> Result<Files> {
        let files = paths.iter().map(safetensors::File::open).collect::<Result<Vec<_>, _>>()?;
        let mut places = BTreeMap::new();
        for (place, file) in files.iter().enumerate() {
            for name in file.names() {
                ensure!(!places.contains_key(&name), "two files have the tensor `{name}`");
                places.insert(name, place);
            }
        }
        Ok(Files { files, places })
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.files[*self.places.get(name)?].shape(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    /// Whether any tensor's name starts with `prefix`.
    pub fn has_any(&self, prefix: &str) -> bool {
        self.places.range(prefix.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(prefix))
    }

    /// From now on, the tensors that `is_ignored` names count as absent.
    pub fn ignore(&mut self, is_ignored: impl Fn(&str) -> bool) {
        self.places.retain(|name, _| !is_ignored(name));
    }

    /// Whether two tensors have the same bytes.
    pub fn are_equal(&self, first: &str, second: &str) -> Result<bool> {
        Ok(self.file(first)?.bytes(first)? == self.file(second)?.bytes(second)?)
    }

    fn file(&self, name: &str) -> Result<&safetensors::File> {
        Ok(&self.files[*self.places.get(name).with_context(|| format!("the tensor `{name}` is missing"))?])
    }

    /// One tensor, in its stored dtype.
    fn read(&self, name: &str, device: Device) -> Result<Tensor> {
        let tensor = self.file(name)?.read(name, device)?;
        ensure!(tensor.dtype().is_float(), "`{name}` is {}, expected a float dtype", tensor.dtype());
        Ok(tensor)
    }

    /// Frozen tensors, rounded to `dtype`. Before it reads any, it requires the files to hold just their pieces.
    pub fn load(
        &self,
        tensors: impl Iterator<Item = Stored>,
        dtype: DType,
        device: Device,
    ) -> Result<Weights> {
        let mut unused = BTreeSet::from_iter(self.places.keys());
        let check = |tensor: Stored| {
            for Piece { name, shape, .. } in &tensor.pieces {
                let found = self.file(name)?.shape(name).unwrap_or_default();
                ensure!(
                    found == shape,
                    "`{name}` has shape {found:?}, but the configuration implies {shape:?}"
                );
                unused.remove(name);
            }
            Ok(tensor)
        };
        let tensors = tensors.map(check).collect::<Result<Vec<_>>>()?;
        if let Some(name) = unused.first() {
            bail!("the model has no place for the tensor `{name}`");
        }
        let load = |tensor: Stored| Ok((tensor.name.clone(), self.assemble(&tensor, dtype, device)?));
        let weights = Weights(tensors.into_iter().map(load).collect::<Result<_>>()?);
        // The blocks that the pieces passed through would hardly be used again.
        Device::Cpu.release_idle_memory()?;
        Ok(weights)
    }

    fn assemble(&self, Stored { shape, pieces, .. }: &Stored, dtype: DType, device: Device) -> Result<Var> {
        if let [piece] = &pieces[..]
            && piece.shape == *shape
        {
            return Ok(Var::from(self.read(&piece.name, device)?).cast(dtype)?);
        }
        let (ctx, whole) = (Context::current(device)?, Var::full(shape, 0.0, dtype, device)?);
        for piece in pieces {
            let view = piece.view(whole.value())?;
            elementwise::copy(&ctx, &view, &self.read(&piece.name, device)?.view(view.shape())?)?;
        }
        Ok(whole)
    }
}

/// What a file holds for `tensors`. Only a rotated piece is a copy.
pub fn split(weights: &Weights, tensors: impl Iterator<Item = Stored>) -> Result<Vec<(String, Tensor)>> {
    let mut pieces = Vec::new();
    for tensor in tensors {
        for piece in tensor.pieces {
            let view = Var::from(piece.view(weights.get(&tensor.name)?.value())?);
            pieces.push((piece.name, view.reshape(&piece.shape)?.value().clone()));
        }
    }
    Ok(pieces)
}

pub fn write_tensors(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    // transformers looks for this tag.
    Ok(safetensors::save(path, tensors.iter().map(|(name, tensor)| (name, tensor)), &[("format", "pt")])?)
}

pub fn write_json(path: &Path, json: &Value) -> Result<()> {
    Ok(safetensors::write_whole(path, [Ok(format!("{json:#}\n"))])?)
}
