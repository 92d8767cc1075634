use backfuse_aclnn::{Indices, Queue};
use backfuse_tensor::{DType, Result, Tensor};

use crate::{GRAD_ADD, LOOKUP, Options};

pub fn lookup(queue: Queue<'_>, table: &Tensor, ids: &Tensor, out: &Tensor) -> Result<()> {
    let (ids, is_bad) = queue.check_indices(LOOKUP, &queue.array(ids).flat(), table.shape()[0])?;
    let out = queue.array(out);
    out.assign_rows_of(&queue.array(table), &ids)?;
    out.fill_where(&is_bad.column(), f32::NAN)
}

/// The vendor's embedding gradient overwrites a whole table in the upstream dtype, so rows are added by index.
pub fn grad_add(
    queue: Queue<'_>,
    main_grad: &Tensor,
    ids: &Tensor,
    out_grad: &Tensor,
    options: Options,
) -> Result<()> {
    let (table, [tokens, width]) = (queue.array(main_grad), [0, 1].map(|axis| out_grad.shape()[axis]));
    let (ids, _) = queue.check_indices(GRAD_ADD, &queue.array(ids).flat(), main_grad.shape()[0])?;
    let is_skipped = match options.padding_index {
        Some(padding) => (ids.values().equals(padding) | queue.is_faulted()).column(),
        None => queue.is_faulted().column(),
    };
    let blocks = queue.blocks(&[tokens], width);
    // Adding -0 changes no bit.
    let addends = |block| is_skipped.block(block).choose(-0.0, queue.array(out_grad).block(block).wide());
    if main_grad.dtype() == DType::F32 || main_grad.numel() == 0 {
        return blocks.iter().try_for_each(|block| table.add_rows(&ids.block(block), &addends(block)));
    }

    // Each id's sum is kept in f32, in the row of any one of its tokens.
    let owners = queue.empty(&main_grad.shape()[..1], DType::I32);
    owners.put_rows(&ids, queue.places(tokens).values())?;
    // SAFETY: each id that is looked up was just given a token's number.
    let owners = unsafe { Indices::trusted(owners.rows(&ids), tokens) };
    let sums = queue.empty(&[tokens, width], DType::F32);
    blocks.iter().try_for_each(|block| sums.block(block).assign(table.rows(&ids.block(block))))?;
    blocks.iter().try_for_each(|block| sums.add_rows(&owners.block(block), &addends(block)))?;
    blocks.iter().try_for_each(|block| table.put_rows(&ids.block(block), &sums.rows(&owners.block(block))))
}
