//! The register-tiled inner loops.

use macerator::{Scalar, Simd, Vector, vload_unaligned, vstore_unaligned};

use super::Packing;
use crate::simd::{self, Kernel, Stores, Vectors, register_bytes};

/// A packed left operand in either form.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    words: &'a [f32],
    row_stride: usize,
    word_stride: usize,
}

impl<'a> Left<'a> {
    /// The rows form.
    pub fn rows(words: &'a [f32], pitch: usize) -> Self {
        Left { words, row_stride: pitch, word_stride: 1 }
    }

    /// The steps form.
    pub fn steps(words: &'a [f32], pitch: usize) -> Self {
        Left { words, row_stride: 1, word_stride: pitch }
    }
}

/// `out = left · right`, or `out += left · right`. Each element is summed in depth order, so tiling
/// never changes its bits.
pub struct Product<'a> {
    /// `rows` × `depth` words.
    pub left: Left<'a>,
    /// The steps form and its pitch.
    pub right: (&'a [f32], usize),
    /// Rows of f32 and their pitch.
    pub out: (&'a mut [f32], usize),
    /// Rows of the result.
    pub rows: usize,
    /// Columns of the result. `right` and `out` must have room for the next multiple of 16.
    pub cols: usize,
    /// Words to sum over; at least one.
    pub depth: usize,
    /// Whether to add to `out`.
    pub accumulate: bool,
}

impl Packing {
    /// # Panics
    /// If an operand is too short for the sizes.
    pub fn multiply(self, mut product: Product<'_>) {
        product.cols = product.cols.checked_next_multiple_of(16).expect("a column count that fits");
        let Product { left, rows, cols, depth, .. } = product;
        if rows == 0 || cols == 0 {
            return;
        }
        let reach =
            |count: usize, stride: usize, len: usize| (count - 1).saturating_mul(stride).saturating_add(len);
        assert!(
            depth > 0 && reach(rows, left.row_stride, reach(depth, left.word_stride, 1)) <= left.words.len()
        );
        assert!(reach(depth, product.right.1, cols) <= product.right.0.len());
        assert!(reach(rows, product.out.1, cols) <= product.out.0.len());
        simd::run(Stores::Cached, Checked(product, self));
    }
}

/// A product whose sizes `multiply` has checked.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86 packs pairs"))]
struct Checked<'a>(Product<'a>, Packing);

impl Kernel for Checked<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Vectors<S>) {
        #[cfg(target_arch = "x86_64")]
        if const { register_bytes::<S>() == 64 } && self.1.pairs {
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
            unsafe fn with_pairs<S: Simd>(product: Product<'_>) {
                // SAFETY: the caller's promise.
                unsafe { cover::<S, true>(product) }
            }
            // SAFETY: the sizes are checked, and `pairs` promises the instructions.
            return unsafe { with_pairs::<S>(self.0) };
        }
        // SAFETY: the sizes are checked.
        unsafe { cover::<S, false>(self.0) }
    }
}

/// Covers the result with tiles that fill the registers: 24 sums of 32 registers, or 12 of AVX2's 16.
///
/// # Safety
/// The sizes must be checked, and `PAIRS` needs AVX512-BF16. The same holds for the functions below.
#[inline(always)]
unsafe fn cover<S: Simd, const PAIRS: bool>(mut product: Product<'_>) {
    let (lanes, mut col) = (S::lanes32(), 0);
    let many_registers = register_bytes::<S>() == 64 || cfg!(target_arch = "aarch64");
    while col < product.cols {
        // SAFETY: each strip ends within `cols`, which is a multiple of the lanes.
        let vectors = unsafe {
            match (product.cols - col) / lanes {
                4.. if many_registers => strip::<S, PAIRS, 4>(&mut product, col),
                2.. => strip::<S, PAIRS, 2>(&mut product, col),
                _ => strip::<S, PAIRS, 1>(&mut product, col),
            }
        };
        col += vectors * lanes;
    }
}

#[inline(always)]
unsafe fn strip<S: Simd, const PAIRS: bool, const VECTORS: usize>(
    product: &mut Product<'_>,
    col: usize,
) -> usize {
    let mut row = 0;
    while row < product.rows {
        // SAFETY: each tile ends within `rows`.
        row += unsafe {
            match product.rows - row {
                // Eight rows go as four and four, since a tile of two is bound by latency.
                6 | 7 | 9.. => tile::<S, PAIRS, 6, VECTORS>(product, row, col),
                4.. => tile::<S, PAIRS, 4, VECTORS>(product, row, col),
                2.. => tile::<S, PAIRS, 2, VECTORS>(product, row, col),
                _ => tile::<S, PAIRS, 1, VECTORS>(product, row, col),
            }
        };
    }
    VECTORS
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn tile<S: Simd, const PAIRS: bool, const ROWS: usize, const VECTORS: usize>(
    product: &mut Product<'_>,
    row: usize,
    col: usize,
) -> usize {
    let Left { words, row_stride, word_stride } = product.left;
    let (lanes, right_pitch, out_pitch) = (S::lanes32(), product.right.1, product.out.1);
    // SAFETY: every access lies within the sizes that `multiply` checked.
    unsafe {
        let mut left = words.as_ptr().add(row * row_stride);
        let mut right = product.right.0.as_ptr().add(col);
        let out = product.out.0.as_mut_ptr().add(row * out_pitch + col);
        let mut sums = [[0.0f32.splat::<S>(); VECTORS]; ROWS];
        if product.accumulate {
            for i in 0..ROWS {
                for j in 0..VECTORS {
                    sums[i][j] = vload_unaligned(out.add(i * out_pitch + j * lanes));
                }
            }
        }
        for _ in 0..product.depth {
            let mut columns = [0.0f32.splat::<S>(); VECTORS];
            for j in 0..VECTORS {
                columns[j] = vload_unaligned(right.add(j * lanes));
            }
            for i in 0..ROWS {
                let word = left.add(i * row_stride).read().splat::<S>();
                for j in 0..VECTORS {
                    sums[i][j] = multiply_add::<S, PAIRS>(word, columns[j], sums[i][j]);
                }
            }
            (left, right) = (left.wrapping_add(word_stride), right.wrapping_add(right_pitch));
        }
        for i in 0..ROWS {
            for j in 0..VECTORS {
                vstore_unaligned(out.add(i * out_pitch + j * lanes), sums[i][j]);
            }
        }
    }
    ROWS
}

#[inline(always)]
unsafe fn multiply_add<S: Simd, const PAIRS: bool>(
    a: Vector<S, f32>,
    b: Vector<S, f32>,
    sum: Vector<S, f32>,
) -> Vector<S, f32> {
    #[cfg(target_arch = "x86_64")]
    if PAIRS {
        // SAFETY: the caller's promise.
        return unsafe { simd::x86::dot_bf16_pairs(a, b, sum) };
    }
    a.mul_add(b, sum)
}
