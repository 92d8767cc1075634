//! The formula in f64.

use backfuse_tensor::Real;

/// `a [rows, depth] · b [depth, cols]`, before rounding. The gradients are products too:
/// `upstream · bᵀ` and `aᵀ · upstream`.
pub fn product(a: &[Real], b: &[Real], [rows, depth, cols]: [usize; 3]) -> Vec<Real> {
    let element =
        |row: usize, col: usize| Real::dot(&a[row * depth..][..depth], b.iter().skip(col).step_by(cols));
    (0..rows * cols).map(|at| element(at / cols, at % cols)).collect()
}

/// The transpose of `matrix [rows, cols]`.
pub fn transpose(matrix: &[Real], [rows, cols]: [usize; 2]) -> Vec<Real> {
    (0..rows * cols).map(|at| matrix[at % rows * cols + at / rows]).collect()
}
