//! `checkpoint.safetensors`: all that the next step depends on.

use std::{path::Path, str::FromStr};

use anyhow::{Context as _, Result, ensure};
use backfuse::{Context, DType, ops::elementwise::copy, safetensors};

use super::record::{Record, VERSION, check_version};
use crate::train::Trainer;

const FILE: &str = "checkpoint.safetensors";

/// Replaces the checkpoint in `folder` by the state after `step`, or else leaves it as it is.
pub(super) fn save(folder: &Path, trainer: &Trainer, step: usize, record: &Record) -> Result<()> {
    let metadata = [
        ("version", VERSION.to_string()),
        ("step", step.to_string()),
        ("rows", (step * record.rows_per_step).to_string()),
        ("loss_scale", trainer.loss_scale().to_string()),
        ("run", serde_json::to_string(record)?),
    ];
    let (state, metadata) =
        (trainer.state()?, metadata.each_ref().map(|(key, value)| (*key, value.as_str())));
    Ok(safetensors::save(folder.join(FILE), state.iter().map(|(name, tensor)| (name, tensor)), &metadata)?)
}

/// Brings `trainer` to the checkpoint in `folder`, and returns its step: 0 if there is none.
pub fn restore(folder: &Path, trainer: &mut Trainer, record: &Record) -> Result<usize> {
    let path = folder.join(FILE);
    if !path.try_exists()? {
        return Ok(0);
    }
    let file = safetensors::File::open(&path)?;
    load(&file, trainer, record).with_context(|| format!("reading {}", path.display()))
}

fn load(file: &safetensors::File, trainer: &mut Trainer, record: &Record) -> Result<usize> {
    check_version(field(file, "version")?)?;
    record.check_continues(&Record::parse(&field::<String>(file, "run")?)?)?;
    let (step, rows, loss_scale): (usize, usize, f32) =
        (field(file, "step")?, field(file, "rows")?, field(file, "loss_scale")?);
    ensure!(step.checked_mul(record.rows_per_step) == Some(rows), "{step} steps do not take {rows} rows");
    ensure!(loss_scale.is_finite() && loss_scale >= 1.0, "its loss scale is {loss_scale}");

    let (ctx, state) = (Context::current(trainer.device())?, trainer.state()?);
    let stored = file.names().len();
    ensure!(stored == state.len(), "it has {stored} tensors, and the run needs {}", state.len());
    for (name, place) in state {
        let stored = file.read(&name, place.device())?;
        ensure!(
            stored.has_shape(place.shape()) && stored.dtype() == DType::F32,
            "`{name}` is {stored:?}, expected {place:?}"
        );
        copy(&ctx, &place, &stored)?;
    }
    trainer.resume(step, loss_scale).map(|()| step)
}

fn field<T: FromStr>(file: &safetensors::File, key: &str) -> Result<T> {
    file.metadata(key)
        .and_then(|text| text.parse().ok())
        .with_context(|| format!("its `{key}` is missing or damaged"))
}
