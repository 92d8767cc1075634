//! One product per group of tokens, with the groups read from the device.

use std::ops::Range;

use super::gemm::{Matrices, add_product, product};
use super::{require_dense, require_null};
use crate::op::*;

const MAX_GROUPS: usize = 1024;
/// The cube unit takes the length of a stored row as 16 bits.
const MAX_ROW_LENGTH: usize = u16::MAX as usize;
const SPLIT_ROWS: i64 = 0;
const SPLIT_DEPTH: i64 = 2;

operator!(
    fn aclnnGroupedMatmulV4(
        x: Vec<Tensor>,
        weight: Vec<Tensor>,
        bias: Option<Vec<Tensor>>,
        scale: Option<Vec<Tensor>>,
        offset: Option<Vec<Tensor>>,
        antiquant_scale: Option<Vec<Tensor>>,
        antiquant_offset: Option<Vec<Tensor>>,
        per_token_scale: Option<Vec<Tensor>>,
        group_list: Tensor,
        activation_input: Option<Vec<Tensor>>,
        activation_scale: Option<Vec<Tensor>>,
        activation_offset: Option<Vec<Tensor>>,
        split_item: i64,
        group_type: i64,
        group_list_type: i64,
        act_type: i64,
        out: Vec<Out>,
        activation_out: Option<Vec<Out>>,
        quant_scale_out: Option<Vec<Out>>,
    ) {
        require_null!(bias, scale, offset, antiquant_scale, antiquant_offset, per_token_scale);
        require_null!(activation_input, activation_scale, activation_offset, activation_out, quant_scale_out);
        let (x, weight, out) = (only_member(x)?, only_member(weight)?, only_member(out)?);
        require!(matches!(split_item, 2 | 3), "one output needs splitItem 2 or 3, not {split_item}");
        require!(matches!(group_list_type, 0 | 1), "the stand-in lacks groupListType {group_list_type}");
        require!(act_type == 0, "actType {act_type} needs quantised operands");
        x.require_dtype(DType::FLOATS)?;
        weight.require_dtype(&[x.dtype()])?;
        out.require_dtype(&[x.dtype()])?;
        let groups = Groups::new(group_list, group_list_type == 1)?;
        require!(groups.count <= MAX_GROUPS, "{} groups are more than {MAX_GROUPS}", groups.count);
        match group_type {
            SPLIT_ROWS => split_rows(x, weight, groups, out),
            SPLIT_DEPTH => split_depth(x, weight, groups, out),
            _ => refuse!("the stand-in lacks groupType {group_type}"),
        }
    }

    fn aclnnGroupedMatmulAdd(
        x: Tensor,
        weight: Tensor,
        group_list: Tensor,
        y_ref: Out,
        transpose_x: bool,
        transpose_weight: bool,
        group_type: i64,
    ) {
        let form = (transpose_x, transpose_weight, group_type);
        require!(form == (true, false, SPLIT_DEPTH), "only (true, false, 2) is supported, not {form:?}");
        x.require_dtype(&[DType::F16, DType::BF16])?;
        weight.require_dtype(&[x.dtype()])?;
        y_ref.require_dtype(&[DType::F32])?;
        require_dense(&y_ref)?;
        let ([tokens, rows], [_, columns]) = (x.dims()?, weight.dims()?);
        weight.require_shape(&[tokens, columns])?;
        require_row_length(&x, rows)?;
        require_row_length(&weight, columns)?;
        let groups = Groups::new(group_list, false)?;
        if y_ref.shape() != [groups.count * rows, columns] {
            y_ref.require_shape(&[groups.count, rows, columns])?;
        }
        Ok(kernel(move || {
            let mut totals = y_ref.read::<f32>()?;
            groups.for_each(&x, &weight, tokens, |group, tokens, x, weight| {
                let (x, weight) = (x.get(0).rows(tokens).transposed(), weight.get(0).rows(tokens));
                add_product(&mut totals[group * rows * columns..], x, weight);
                Ok(())
            })?;
            y_ref.write(&totals)
        }))
    }
);

/// Rows past the last group stay unwritten.
fn split_rows(x: Tensor, weight: Tensor, groups: Groups, out: Out) -> Result<Kernel> {
    let ([tokens, depth], [_, _, columns]) = (x.dims()?, weight.dims()?);
    weight.require_shape(&[groups.count, depth, columns])?;
    out.require_shape(&[tokens, columns])?;
    require_not_transposed(&x)?;
    require_row_length(&x, depth)?;
    require_row_length(&weight, if is_transposed(&weight) { depth } else { columns })?;
    Ok(kernel(move || {
        spoil_if_strided(&out)?;
        groups.for_each(&x, &weight, tokens, |group, tokens, x, weight| {
            out.narrow(0, tokens.start, tokens.len())?
                .write(&product(x.get(0).rows(tokens), weight.get(group)))
        })
    }))
}

/// An empty group's result stays unwritten, since nothing documents that the device clears it.
fn split_depth(x: Tensor, weight: Tensor, groups: Groups, out: Out) -> Result<Kernel> {
    let ([rows, tokens], [_, columns]) = (x.dims()?, weight.dims()?);
    weight.require_shape(&[tokens, columns])?;
    out.require_shape(&[groups.count, rows, columns])?;
    require!(is_transposed(&x), "x must be transposed, with strides [1, {rows}], not {:?}", x.strides());
    require_not_transposed(&weight)?;
    require_row_length(&x, rows)?;
    require_row_length(&weight, columns)?;
    Ok(kernel(move || {
        spoil_if_strided(&out)?;
        groups.for_each(&x, &weight, tokens, |group, tokens, x, weight| {
            out.narrow(0, group, 1)?.write(&product(x.get(0).columns(tokens), weight.get(0).rows(tokens)))
        })
    }))
}

struct Groups {
    list: Tensor,
    count: usize,
    /// Otherwise the list holds cumulative ends.
    holds_sizes: bool,
}

impl Groups {
    fn new(list: Tensor, holds_sizes: bool) -> Result<Self> {
        list.require_dtype(&[DType::I64])?;
        let [count] = list.dims()?;
        Ok(Self { list, count, holds_sizes })
    }

    /// Visits the groups that have tokens. With an empty operand the device launches nothing.
    fn for_each(
        &self,
        x: &Tensor,
        weight: &Tensor,
        tokens: usize,
        mut visit: impl FnMut(usize, &Range<usize>, &Matrices, &Matrices) -> Result,
    ) -> Result {
        if x.numel() == 0 || weight.numel() == 0 {
            return Ok(());
        }
        let (x, weight, mut start) = (Matrices::read(x)?, Matrices::read(weight)?, 0);
        for (group, entry) in self.list.read::<i64>()?.into_iter().enumerate() {
            let end = if self.holds_sizes { entry.saturating_add(start) } else { entry };
            require!(
                (start..=tokens as i64).contains(&end),
                "group {group} spans {start}..{end} of {tokens} tokens"
            );
            if end > start {
                visit(group, &(start as usize..end as usize), &x, &weight)?;
            }
            start = end;
        }
        Ok(())
    }
}

fn only_member<T>(mut list: Vec<T>) -> Result<T> {
    require!(list.len() == 1, "the stand-in lacks lists of {} tensors", list.len());
    Ok(list.remove(0))
}

/// The device compares strides literally, even those of axes of length 1.
fn is_transposed(tensor: &Tensor) -> bool {
    match *tensor.shape() {
        [rows, _] => tensor.strides() == [1, rows],
        [_, rows, columns] => tensor.strides() == [rows * columns, 1, rows],
        _ => false,
    }
}

fn require_not_transposed(tensor: &Tensor) -> Result {
    let (name, shape, strides) = (tensor.name, tensor.shape(), tensor.strides());
    require!(
        !is_transposed(tensor) || shape == [1, 1],
        "{name} {shape:?} is transposed: strides {strides:?}"
    );
    Ok(())
}

fn require_row_length(tensor: &Tensor, length: usize) -> Result {
    require!(
        length <= MAX_ROW_LENGTH,
        "rows of {} hold {length} elements, over {MAX_ROW_LENGTH}",
        tensor.name
    );
    Ok(())
}

/// A strided output is copied whole from the workspace, including what no group wrote.
fn spoil_if_strided(out: &Out) -> Result {
    if out.is_contiguous() { Ok(()) } else { out.write(&vec![f32::NAN; out.numel()]) }
}
