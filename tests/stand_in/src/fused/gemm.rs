//! The one matrix product. An element's value depends only on its own row and column.

use std::ops::Range;

use crate::op::{Result, Tensor};

/// A step holds this many rows and columns of the left operand in registers: twelve of AVX2's sixteen.
const STEP_ROWS: usize = 3;
const STEP_DEPTH: usize = 4;
/// A square of the right operand with this side fits the second-level cache.
const BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    pub fn dense(values: &'a [f32], rows: usize, columns: usize) -> Self {
        Self { values, shape: [rows, columns], strides: [columns, 1] }
    }

    pub fn transposed(self) -> Self {
        let swap = |[first, second]: [usize; 2]| [second, first];
        Self { shape: swap(self.shape), strides: swap(self.strides), ..self }
    }

    pub fn rows(self, rows: &Range<usize>) -> Self {
        let values = self.values.get(rows.start * self.strides[0]..).unwrap_or_default();
        Self { values, shape: [rows.len(), self.shape[1]], ..self }
    }

    pub fn columns(self, columns: &Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    /// A dense copy, filled up with zeros to the given shape.
    fn padded(self, height: usize, width: usize) -> Vec<f32> {
        let ([rows, columns], [row_stride, column_stride]) = (self.shape, self.strides);
        let mut copy = vec![0.0; height * width];
        // Narrow strips keep the source of a transposition in the cache.
        for strip in blocks(0..columns, if column_stride == 1 { columns } else { 8 }) {
            for row in 0..rows {
                let source = &self.values[row * row_stride + strip.start * column_stride..];
                let places = &mut copy[row * width..][strip.clone()];
                match column_stride {
                    1 => places.copy_from_slice(&source[..places.len()]),
                    _ => places
                        .iter_mut()
                        .enumerate()
                        .for_each(|(i, place)| *place = source[i * column_stride]),
                }
            }
        }
        copy
    }
}

/// The matrices in a tensor's last two axes. A vector counts as one row.
pub struct Matrices {
    values: Vec<f32>,
    shape: [usize; 2],
    is_transposed: bool,
}

impl Matrices {
    /// A transposed view is read in the order it is stored, which is far faster.
    pub fn read(tensor: &Tensor) -> Result<Self> {
        let &[.., rows, columns] = tensor.shape() else {
            return Ok(Self { values: tensor.read()?, shape: [1, tensor.numel()], is_transposed: false });
        };
        let mut order: Vec<usize> = (0..tensor.rank()).collect();
        let is_transposed = matches!(tensor.strides(), [.., 1, (2..)]);
        if is_transposed {
            order[tensor.rank() - 2..].reverse();
        }
        Ok(Self { values: tensor.permute(&order).read()?, shape: [rows, columns], is_transposed })
    }

    pub fn get(&self, index: usize) -> Matrix<'_> {
        let [rows, columns] = self.shape;
        let strides = if self.is_transposed { [1, rows] } else { [columns, 1] };
        Matrix { values: &self.values[index * rows * columns..], shape: self.shape, strides }
    }
}

pub fn product(a: Matrix, b: Matrix) -> Vec<f32> {
    let mut out = vec![0.0; a.shape[0] * b.shape[1]];
    add_product(&mut out, a, b);
    out
}

/// Adds to the dense matrix that `out` starts with.
pub fn add_product(out: &mut [f32], a: Matrix, b: Matrix) {
    let ([height, depth], width) = (a.shape, b.shape[1]);
    assert_eq!(depth, b.shape[0]);
    for inner in blocks(0..depth, BLOCK) {
        let padded_depth = inner.len().next_multiple_of(STEP_DEPTH);
        let a = a.columns(&inner).padded(height.next_multiple_of(STEP_ROWS), padded_depth);
        for columns in blocks(0..width, BLOCK) {
            let b = b.rows(&inner).columns(&columns).padded(padded_depth, columns.len());
            for (a, rows) in a.chunks(STEP_ROWS * padded_depth).zip(blocks(0..height, STEP_ROWS)) {
                let mut sums = [[0.0; BLOCK]; STEP_ROWS];
                add_band_fastest(&mut sums, a, &b);
                for (row, sums) in rows.zip(&sums) {
                    let totals = &mut out[row * width..][columns.clone()];
                    totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
                }
            }
        }
    }
}

/// Cuts a range into pieces of at most `size`.
pub fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

type Band = [[f32; BLOCK]; STEP_ROWS];

fn add_band_fastest(sums: &mut Band, a: &[f32], b: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn add_band_fused(sums: &mut Band, a: &[f32], b: &[f32]) {
            add_band(sums, a, b, f32::mul_add);
        }
        // SAFETY: the processor has both features.
        return unsafe { add_band_fused(sums, a, b) };
    }
    add_band(sums, a, b, |a, b, sum| a * b + sum);
}

/// The long loop is innermost because optimisation level 2 vectorises loops, but not unrolled code.
#[inline(always)]
fn add_band(sums: &mut Band, a: &[f32], b: &[f32], multiply_add: impl Fn(f32, f32, f32) -> f32) {
    let depth = a.len() / STEP_ROWS;
    let width = (b.len() / depth).min(BLOCK);
    let [first, second, third] = sums;
    for (step, b) in b.chunks_exact(STEP_DEPTH * width).enumerate() {
        let factors = |row: usize| a[row * depth..].as_chunks::<STEP_DEPTH>().0[step];
        let b_row = |row: usize| &b[row * width..][..width];
        let (a, b) = ([factors(0), factors(1), factors(2)], [b_row(0), b_row(1), b_row(2), b_row(3)]);
        for column in 0..width {
            let b = [b[0][column], b[1][column], b[2][column], b[3][column]];
            let add = |sum, a: [f32; STEP_DEPTH]| {
                let sum = multiply_add(a[1], b[1], multiply_add(a[0], b[0], sum));
                multiply_add(a[3], b[3], multiply_add(a[2], b[2], sum))
            };
            first[column] = add(first[column], a[0]);
            second[column] = add(second[column], a[1]);
            third[column] = add(third[column], a[2]);
        }
    }
}
