//! Turning rows of any float dtype into words.

use backfuse_core::DType;
use macerator::Simd;

use super::Packing;
use crate::{
    FloatsMut, Matrix,
    simd::{self, Block, Kernel, Stores, Vectors, Wide},
};

impl Packing {
    /// Packs a matrix whose rows run along the depth into the rows form.
    pub fn pack_rows(self, source: Matrix<'_>, words: &mut [f32], pitch: usize) {
        simd::run(Stores::Cached, PackRows { packing: self, source, words, pitch });
    }

    /// Packs a matrix with one row per step of the depth into the steps form. `pitch` must cover the next
    /// [`OUTER_MULTIPLE`](super::OUTER_MULTIPLE) of its columns; the padding becomes zero.
    pub fn pack_steps(self, source: Matrix<'_>, words: &mut [f32], pitch: usize) {
        simd::run(Stores::Cached, PackSteps { packing: self, source, words, pitch });
    }

    /// Puts `value`, a `block` of the depth, into one row of the rows form.
    #[inline(always)]
    pub fn put_row<S: Simd>(self, block: Block<S>, row: &mut [f32], value: Wide<S>) {
        let dtype = if self.pairs { DType::Bf16 } else { DType::F32 };
        block.store(&mut FloatsMut::new(bytemuck::cast_slice_mut(row), dtype), value);
    }

    /// Puts the values for an even `step` of the depth and the next into the steps form, at column `col`.
    #[inline(always)]
    pub fn put_steps<S: Simd>(
        self,
        vectors: Vectors<S>,
        (words, pitch): (&mut [f32], usize),
        (step, col): (usize, usize),
        [even, odd]: [Wide<S>; 2],
    ) {
        #[cfg(target_arch = "x86_64")]
        if const { simd::register_bytes::<S>() == 64 } && self.pairs {
            let low = vectors.narrow(Wide([even.0[0], odd.0[0]]), DType::Bf16);
            let high = vectors.narrow(Wide([even.0[1], odd.0[1]]), DType::Bf16);
            let pairs = Wide([simd::x86::interleave_halves(low), simd::x86::interleave_halves(high)]);
            return vectors.block(step / 2 * pitch + col).keep(words, pairs);
        }
        vectors.block(step * pitch + col).keep(words, even);
        vectors.block((step + 1) * pitch + col).keep(words, odd);
    }
}

struct PackRows<'a> {
    packing: Packing,
    source: Matrix<'a>,
    words: &'a mut [f32],
    pitch: usize,
}

impl Kernel for PackRows<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let PackRows { packing, source, words, pitch } = self;
        let (count, next_rows) = (packing.words(source.cols), 4 * source.pitch * source.data.dtype().size());
        for index in 0..source.rows {
            let (row, packed) = (source.row(index), &mut words[index * pitch..][..count]);
            // An odd depth leaves half of the last word, which must not hold a NaN.
            packed[count - 1] = 0.0;
            vectors.blocks(
                source.cols,
                #[inline(always)]
                |block| {
                    block.prefetch(row, next_rows);
                    packing.put_row(block, packed, block.load(row));
                },
            );
        }
    }
}

struct PackSteps<'a> {
    packing: Packing,
    source: Matrix<'a>,
    words: &'a mut [f32],
    pitch: usize,
}

impl Kernel for PackSteps<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let PackSteps { packing, source, words, pitch } = self;
        let next_rows = 8 * source.pitch * source.data.dtype().size();
        let covered = source.cols.next_multiple_of(Vectors::<S>::LANES);
        for step in (0..source.rows).step_by(2) {
            let (even, odd) = (source.row(step), (step + 1 < source.rows).then(|| source.row(step + 1)));
            vectors.blocks(
                source.cols,
                #[inline(always)]
                |block| {
                    block.prefetch(even, next_rows);
                    let mut values = [block.load(even), vectors.splat(0.0)];
                    if let Some(odd) = odd {
                        block.prefetch(odd, next_rows);
                        values[1] = block.load(odd);
                    }
                    packing.put_steps(vectors, (words, pitch), (step, block.start), values);
                },
            );
            for col in
                (covered..source.cols.next_multiple_of(super::OUTER_MULTIPLE)).step_by(Vectors::<S>::LANES)
            {
                packing.put_steps(vectors, (words, pitch), (step, col), [vectors.splat(0.0); 2]);
            }
        }
    }
}

/// Turns `rows` × `cols` words of the rows form into the steps form. Each side comes with its pitch, and
/// must have room for the next multiple of 16 in both directions. Padding rows become zero columns.
pub fn transpose(source: (&[f32], usize), target: (&mut [f32], usize), rows: usize, cols: usize) {
    simd::run(Stores::Cached, Transpose { source, target, rows, cols });
}

struct Transpose<'a> {
    source: (&'a [f32], usize),
    target: (&'a mut [f32], usize),
    rows: usize,
    cols: usize,
}

impl Kernel for Transpose<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Vectors<S>) {
        let Transpose { source: (source, source_pitch), target: (target, target_pitch), rows, cols } = self;
        for row in (0..rows).step_by(16) {
            for col in (0..cols).step_by(16) {
                let from = &source[row * source_pitch + col..];
                let to = &mut target[col * target_pitch + row..];
                transpose_square::<S>((from, source_pitch), (to, target_pitch), rows - row);
            }
        }
    }
}

/// 16 × 16 words, of which the first `rows` rows are real.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(clippy::extra_unused_type_parameters, reason = "for AVX-512"))]
fn transpose_square<S: Simd>(
    (from, from_pitch): (&[f32], usize),
    (to, to_pitch): (&mut [f32], usize),
    rows: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if const { simd::register_bytes::<S>() == 64 } {
        use macerator::Vector;

        let mut square: [Vector<S, f32>; 16] = bytemuck::Zeroable::zeroed();
        for row in 0..16 {
            if row < rows {
                square[row] = Vector::load(&from[row * from_pitch..]);
            }
        }
        // Four perfect shuffles of the rows make a transpose.
        for _ in 0..4 {
            let before = square;
            for row in 0..8 {
                [square[2 * row], square[2 * row + 1]] = simd::x86::zip(before[row], before[row + 8]);
            }
        }
        for col in 0..16 {
            square[col].store(&mut to[col * to_pitch..]);
        }
        return;
    }
    for col in 0..16 {
        for (row, word) in to[col * to_pitch..][..16].iter_mut().enumerate() {
            *word = if row < rows { from[row * from_pitch + col] } else { 0.0 };
        }
    }
}
