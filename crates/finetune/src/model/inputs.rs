//! A batch on the device.

use anyhow::Result;
use backfuse::{RopeTables, Sequences, Tensor, Var, embedding};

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

impl Inputs {
    /// `tables` are those of the positions from 0 to [`Batch::longest`]. Of a batch that is not packed, only the
    /// shape matters beside the ids and targets.
    pub fn new(batch: &Batch, tables: &RopeTables) -> Result<Inputs> {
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

impl Batch {
    /// The most tokens that a sequence of this batch may have.
    pub fn longest(&self) -> usize {
        self.lengths.iter().flatten().copied().fold(self.shape[1], usize::max)
    }
}
