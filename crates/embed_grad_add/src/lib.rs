//! Embedding lookup, and its gradient added straight into a main gradient.
//!
//! The gradient sorts tokens by id, sums each id's rows in f32 and in a fixed order, and rounds once. So it
//! repeats bit for bit, touches only the rows that were looked up, and needs no table-sized temporary.
//! An NPU needs no sort, but fixes the order only if it is set to be deterministic.
//!
//! ```
//! use backfuse_embed_grad_add::{Options, backward, forward};
//! use backfuse_tensor::{Context, Device::Cpu, Tensor};
//!
//! let ctx = Context::current(Cpu)?;
//! let table = Tensor::from_slice(&[1.0f32, 2.0, 3.0], &[3, 1], Cpu)?;
//! let ids = Tensor::from_slice(&[2, 0, 2], &[3], Cpu)?;
//! let (rows, saved) = forward(&ctx, &table, &ids, Options::default())?;
//! assert_eq!(rows.to_f32_vec()?, [3.0, 1.0, 3.0]);
//!
//! let upstream = Tensor::from_slice(&[10.0f32, 20.0, 30.0], &[3, 1], Cpu)?;
//! let main_grad = Tensor::from_slice(&[1.0f32, 1.0, 1.0], &[3, 1], Cpu)?;
//! backward(&ctx, &saved, &upstream, &main_grad)?;
//! assert_eq!(main_grad.to_f32_vec()?, [21.0, 1.0, 41.0]);
//! # Ok::<(), backfuse_tensor::Error>(())
//! ```

mod ascend;
mod cpu;
mod cuda;
pub mod reference;

#[doc(hidden)]
pub use cuda::programs as cuda_programs;

use backfuse_aclnn::Queue;
use backfuse_elementwise::{aligned_rows, as_matrix, cast, contiguous, copy, sort_ids};
use backfuse_tensor::{Backend, Check, Context, Result, SavedTensor, Tensor};

const LOOKUP: &str = "embedding";
const GRAD_ADD: &str = "embed_grad_add";

/// The options of an embedding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// The row with this id is looked up like any other, but gets no gradient.
    pub padding_index: Option<usize>,
}

/// What [`backward`] needs.
#[derive(Clone)]
pub struct Saved(SavedTensor, Options);

/// The rows of `table [vocabulary, width]` that `ids [..]` name, as `[.., width]`. Ids are i16, i32 or i64.
pub fn forward(ctx: &Context, table: &Tensor, ids: &Tensor, options: Options) -> Result<(Tensor, Saved)> {
    let check = ctx.begin(LOOKUP, table);
    let shape = rows_shape(&check, "table", table, ids, options)?;
    let (out, flat_ids) = (ctx.empty(&shape, table.dtype())?, contiguous(ctx, ids)?);
    let (table, rows) = (aligned_rows(ctx, table, ctx.pack_len(table))?, as_matrix(ctx, &out, 1)?);
    match ctx.backend() {
        Backend::Cpu => cpu::lookup(&table, &flat_ids, &rows)?,
        Backend::Cuda(stream) => cuda::lookup(stream, &table, &flat_ids, &rows)?,
        Backend::Ascend(stream) => ascend::lookup(Queue::new(ctx, stream), &table, &flat_ids, &rows)?,
    }
    Ok((out, Saved(ids.save(), options)))
}

impl Saved {
    /// Fails if [`backward`] would refuse.
    pub fn check(&self) -> Result<()> {
        self.0.check(LOOKUP)
    }
}

/// Adds the table's gradient into `main_grad`.
pub fn backward(ctx: &Context, saved: &Saved, upstream: &Tensor, main_grad: &Tensor) -> Result<()> {
    embed_grad_add(ctx, main_grad, &saved.0.get(ctx, LOOKUP)?, upstream, saved.1)
}

/// `main_grad[ids[t]] += out_grad[t]` for every token. Both may have any float dtype. If an id is out of
/// range, nothing changes.
pub fn embed_grad_add(
    ctx: &Context,
    main_grad: &Tensor,
    ids: &Tensor,
    out_grad: &Tensor,
    options: Options,
) -> Result<()> {
    let check = ctx.begin(GRAD_ADD, main_grad);
    check.shape("out_grad", out_grad, &rows_shape(&check, "main_grad", main_grad, ids, options)?)?;
    check.float("out_grad", out_grad)?;
    check.writable("main_grad", main_grad)?;
    let pack = ctx.pack_len(main_grad);
    let out_grad =
        if out_grad.shares_storage(main_grad) { &cast(ctx, out_grad, out_grad.dtype())? } else { out_grad };
    let keys = || sort_ids(ctx, GRAD_ADD, ids, main_grad.shape()[0], options.padding_index);
    let (table, rows) = (aligned_rows(ctx, main_grad, pack)?, as_matrix(ctx, out_grad, pack)?);
    match ctx.backend() {
        Backend::Cpu => cpu::grad_add(ctx, &table, &keys()?, &rows)?,
        Backend::Cuda(stream) => cuda::grad_add(ctx, stream, &table, &keys()?, &rows)?,
        Backend::Ascend(stream) => ascend::grad_add(Queue::new(ctx, stream), &table, ids, &rows, options)?,
    }
    // Only a main gradient whose rows are not dense and aligned goes through a copy.
    if table.shares_storage(main_grad) { Ok(()) } else { copy(ctx, main_grad, &table) }
}

/// Checks a table and its ids, and returns the shape of the rows that they name.
fn rows_shape(
    check: &Check,
    name: &'static str,
    table: &Tensor,
    ids: &Tensor,
    options: Options,
) -> Result<Vec<usize>> {
    check.float(name, table)?;
    check.require(ids.dtype().is_integer(), "ids", ids, "i16, i32 or i64")?;
    let [vocabulary, width] = check.axes(name, table, "[vocabulary, width]")?;
    // An id and a position share one sort key.
    check.require(
        vocabulary < 1 << 31 && width < 1 << 30,
        name,
        table,
        "fewer than 2^31 rows and 2^30 columns",
    )?;
    check.require(ids.numel() < 1 << 31, "ids", ids, "fewer than 2^31 ids")?;
    if let Some(id) = options.padding_index {
        check.option(id < vocabulary, "padding_index", id, "one of the table's rows")?;
    }
    Ok([ids.shape(), &[width]].concat())
}
