//! A tiny training step through every op.

use backfuse::*;

use crate::common::*;

const WIDTH: usize = 16;

/// The most that a batch may have.
pub const CLASSES: usize = 64;

pub struct Batch {
    ids: Tensor,
    targets: Tensor,
    tables: RopeTables,
    /// The rows of the table that it uses.
    classes: usize,
}

impl Batch {
    /// Its first target is ignored.
    pub fn new(on: On, tokens: usize, classes: usize) -> Result<Batch> {
        let ids = Vec::from_iter((0..=tokens).map(|at| (at * at % classes) as i64));
        let targets = on.ids(&[&[-100], &ids[2..]].concat());
        Ok(Batch {
            ids: on.ids(&ids[..tokens]),
            targets,
            tables: RopeTables::new(0..tokens, WIDTH, 1e4, on.0)?,
            classes,
        })
    }
}

pub struct Model {
    pub table: Var,
    weight: Var,
    optimiser: AdamW,
}

impl Model {
    pub fn new(on: On, seed: u64) -> Result<Model> {
        let table = on.randn(&[CLASSES, WIDTH], 2 * seed, DType::Bf16).trainable()?;
        let weight = on.randn(&[WIDTH], 2 * seed + 1, DType::Bf16).trainable()?;
        let options = AdamWOptions { lr: on.tensor(&[0.05f32], &[]).into(), ..Default::default() };
        Ok(Model { optimiser: AdamW::new(&[table.clone(), weight.clone()], options)?, table, weight })
    }

    pub fn step(&mut self, Batch { ids, targets, tables, classes }: &Batch) -> Result<()> {
        let (Model { table, weight, optimiser }, tokens) = (self, ids.numel());
        let x = rms_norm(&embedding(table, ids)?, &*weight, NormOptions::default())?;
        let x = x.reshape(&[1, 1, tokens, WIDTH])?;
        let (q, k) = rope(&x, &x, tables)?;
        let mixed = swiglu(&sdpa(&q, &k, &x, SdpaOptions::default())?, &x)?.reshape(&[tokens, WIDTH])?;

        let (gates, chosen) = route(&mixed.narrow(1, 0, 4)?, RouteOptions::top(2))?;
        let (dispatch, experts) =
            (Dispatch::new(&chosen, 4)?, weight.broadcast_to(&[4, WIDTH, WIDTH])?.scale(0.01)?);
        let rows = grouped_matmul(
            &permute_tokens(&mixed, &dispatch)?,
            &experts,
            Groups::Offsets(&dispatch.offsets),
        )?;
        let routed = unpermute_tokens(&rows, &gates, &dispatch)?;
        let (mixed, _) = add_rms_norm(&routed, &mixed, &*weight, NormOptions::default())?;

        let table = table.narrow(0, 0, *classes)?;
        let chunking = Chunking {
            most_tokens: Some(tokens.div_ceil(2)),
            most_kept: Some(tokens - 1),
            ..Chunking::default()
        };
        let smoothed = XentOptions { label_smoothing: 0.1, ..XentOptions::default() };
        let fused = linear_cross_entropy(&mixed, Head { chunking, ..Head::from(&table) }, targets, smoothed)?;
        cross_entropy(&mixed.linear(&table)?, ids, XentOptions::default())?
            .cast(DType::F32)?
            .add(&fused)?
            .backward()?;
        optimiser.step()?;
        optimiser.zero_grad()
    }
}

/// A step on one batch, and the table that it trains.
pub fn trainer(on: On) -> Result<(impl FnMut() -> Result<()>, Var)> {
    let (mut model, batch) = (Model::new(on, 0)?, Batch::new(on, 8, 40)?);
    let table = model.table.clone();
    Ok((move || model.step(&batch), table))
}
