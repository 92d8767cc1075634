//! A batch on the device.

use anyhow::Result;
use backfuse::{RopeTables, Sequences, Tensor, Var, embedding};

use super::Model;
use crate::data::Batch;

/// The head's rows come in multiples of this, so that few sizes of buffers and products ever occur.
const KEPT_MULTIPLE: usize = 256;

/// What the decoder reads of a batch.
pub struct Inputs {
    /// `[batch, tokens]`, with a batch of 1 for packed sequences.
    pub ids: Tensor,
    /// In the same shape.
    pub targets: Tensor,
    pub(super) places: Places,
    /// Spares the head the tokens that have no target.
    pub(super) most_kept: Option<usize>,
}

/// Where a pass's tokens stand.
#[derive(Clone)]
pub struct Places {
    pub tables: RopeTables,
    pub sequences: Option<Sequences>,
}

/// Brings one model's batches to its device. It keeps RoPE's tables from one to the next, since the host builds them.
#[derive(Default)]
pub struct Loader {
    tables: Option<RopeTables>,
}

impl Loader {
    pub fn load(&mut self, model: &Model, batch: &Batch) -> Result<Inputs> {
        let longest = batch.lengths.iter().flatten().copied().fold(batch.shape[1], usize::max);
        let kept = self.tables.take().filter(|tables| tables.cos.shape()[0] == longest);
        Inputs::new(batch, self.tables.insert(kept.map_or_else(|| model.tables(0..longest), Ok)?))
    }
}

impl Inputs {
    /// `tables` cover the longest sequence. Of a batch that is not packed, only the shape matters beside the ids and
    /// targets.
    fn new(batch: &Batch, tables: &RopeTables) -> Result<Inputs> {
        let upload = |values: &[i32], shape: &[usize]| Tensor::from_slice(values, shape, tables.cos.device());
        let (mut shape, mut most_kept) = (batch.shape, None);
        let mut places = Places { tables: tables.clone(), sequences: None };
        if let Some(lengths) = &batch.lengths {
            let (mut positions, mut offsets) = (Vec::new(), vec![0]);
            for &length in lengths {
                positions.extend(0..length as i32);
                offsets.push(positions.len());
            }
            (shape, most_kept) =
                ([1, batch.inputs.len()], Some(batch.tokens().next_multiple_of(KEPT_MULTIPLE)));
            positions.resize(shape[1], 0);
            let positions = upload(&positions, &shape[1..])?;
            let rows = |table: &Tensor| {
                embedding(&Var::from(table.clone()), &positions).map(|rows| rows.value().clone())
            };
            places.tables = RopeTables { cos: rows(&tables.cos)?, sin: rows(&tables.sin)? };
            places.sequences = Some(Sequences::new(&offsets, positions.device())?);
        }
        Ok(Inputs {
            ids: upload(&batch.inputs, &shape)?,
            targets: upload(&batch.targets, &shape)?,
            places,
            most_kept,
        })
    }
}
