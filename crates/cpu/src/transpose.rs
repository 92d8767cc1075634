//! Copying columns into rows, bit for bit.

use crate::simd::prefetch;

/// The most rows that [`columns_into_rows`] takes: enough to use whole cache lines of each column.
pub const BAND: usize = 64;

/// The bytes of each row that are gathered at a time. A band of them stays in the first-level cache, where rows a
/// power of two apart would evict each other.
const PIECE_BYTES: usize = 256;

const REGISTER_BYTES: usize = 16;

/// `out[row * pitch + col] = input[col * step + row]`, for elements of `SIZE` bytes.
///
/// # Panics
/// With more rows than a [`BAND`], or if a slice is too short.
pub fn columns_into_rows<const SIZE: usize>(
    (out, pitch): (&mut [[u8; SIZE]], usize),
    (input, step): (&[[u8; SIZE]], usize),
    [rows, cols]: [usize; 2],
) {
    let (width, side) = (PIECE_BYTES / SIZE, REGISTER_BYTES / SIZE);
    let mut pieces = [[0; PIECE_BYTES]; BAND];
    let pieces = &mut pieces[..rows];
    for first in (0..cols).step_by(width) {
        let len = width.min(cols - first);
        for col in (0..len).step_by(side) {
            let columns = &input[(first + col) * step..];
            (2 * side..3 * side)
                .for_each(|later| prefetch_run(columns.as_ptr().wrapping_add(later * step), rows));
            // By the end of the piece, every row of `out` has been asked for.
            let share = rows.div_ceil(width / side);
            for row in (col / side * share..rows).take(share) {
                prefetch_run(out.as_ptr().wrapping_add(row * pitch + first), len);
            }
            for (index, square) in pieces.chunks_mut(side).enumerate() {
                let columns = &columns[index * side..];
                #[cfg(target_arch = "x86_64")]
                if square.len() == side && col + side <= len {
                    let mut registers = [[0; REGISTER_BYTES]; 8];
                    for (at, register) in registers[..side].iter_mut().enumerate() {
                        register.copy_from_slice(columns[at * step..][..side].as_flattened());
                    }
                    let registers = crate::simd::x86::transpose_registers::<SIZE>(registers);
                    for at in 0..side {
                        square[at][col * SIZE..][..REGISTER_BYTES].copy_from_slice(&registers[at]);
                    }
                    continue;
                }
                for (row, piece) in square.iter_mut().enumerate() {
                    let piece = &mut piece.as_chunks_mut().0[col..len.min(col + side)];
                    piece
                        .iter_mut()
                        .enumerate()
                        .for_each(|(at, element)| *element = columns[at * step + row]);
                }
            }
        }
        for (row, piece) in pieces.iter().enumerate() {
            out[row * pitch + first..][..len].copy_from_slice(&piece.as_chunks().0[..len]);
        }
    }
}

#[inline(always)]
fn prefetch_run<T>(start: *const T, len: usize) {
    let (start, offset) = (start.cast::<u8>(), start.addr() % 64);
    for at in (0..offset + len * size_of::<T>()).step_by(64) {
        prefetch(start.wrapping_add(at).wrapping_sub(offset));
    }
}
