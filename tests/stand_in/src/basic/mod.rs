//! The building blocks: elementwise operators, reductions and indexing.
//!
//! They follow the Atlas A2. Where the vendor promises nothing, they take the least convenient course.

mod binary;
mod fill;
mod index;
mod number;
mod reduce;
mod sort;
#[cfg(test)]
mod tests;
mod unary;

/// The length of `axis` and the number of elements in one step of it. Rank 0 counts as rank 1.
fn axis_layout(shape: &[usize], axis: usize) -> (usize, usize) {
    (shape.get(axis).copied().unwrap_or(1), shape.iter().skip(axis + 1).product())
}
