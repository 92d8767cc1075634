//! Rules for shapes.

use crate::error::{Result, require};

pub const MAX_RANK: usize = 8;

/// The shape that both broadcast to, as in PyTorch.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        require!(*size == other || *size == 1 || other == 1, "shapes {a:?} and {b:?} do not broadcast");
        *size = if *size == 1 { other } else { *size };
    }
    Ok(shape)
}

/// Resolves a `dim` that may count from the end. As in PyTorch, rank 0 counts as rank 1.
pub fn axis_index(dim: i64, rank: usize) -> Result<usize> {
    let axes = rank.max(1) as i64;
    require!((-axes..axes).contains(&dim), "dim {dim} is out of range for rank {rank}");
    Ok(dim.rem_euclid(axes) as usize)
}

/// The number of elements from a view's first to its last, or `None` if that overflows.
pub fn extent(shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape
        .iter()
        .zip(strides)
        .try_fold(1, |end, (size, &stride)| (size - 1).checked_mul(stride)?.checked_add(end))
}
