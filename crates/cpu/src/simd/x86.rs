//! x86 instructions that `macerator` does not offer.
//!
//! A 64-byte vector exists only inside a kernel that was dispatched for AVX-512, and a 32-byte one only
//! for AVX2. `cast` panics on any other size, which makes the safe functions here safe.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;
use macerator::{Simd, Vector};

use super::register_bytes;

/// `x` less its nearest integer; 0 for an infinity.
#[inline(always)]
pub fn fraction<S: Simd>(x: Vector<S, f32>) -> Vector<S, f32> {
    // SAFETY: AVX-512 is present, as the module's comment explains.
    cast(unsafe { _mm512_reduce_ps::<_MM_FROUND_NO_EXC>(cast(x)) })
}

#[inline(always)]
pub fn times_power_of_two<S: Simd>(x: Vector<S, f32>, power: Vector<S, f32>) -> Vector<S, f32> {
    // SAFETY: AVX-512 is present.
    cast(unsafe { _mm512_scalef_ps(cast(x), cast(power)) })
}

/// Rounds to nearest even, and flushes values below 2⁻¹²⁶ to zero.
///
/// # Safety
/// The processor must have AVX512-BF16.
#[inline(always)]
pub unsafe fn narrow_to_bf16<S: Simd>(low: Vector<S, f32>, high: Vector<S, f32>) -> Vector<S, u8> {
    // Assembly, because the intrinsic cannot be inlined into a kernel compiled for plain AVX-512.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn convert(low: __m512, high: __m512) -> __m512 {
        let both;
        // SAFETY: it touches only registers, and the caller vouches for the instruction.
        unsafe {
            asm!(
                "vcvtne2ps2bf16 {}, {}, {}",
                lateout(zmm_reg) both, in(zmm_reg) high, in(zmm_reg) low,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        both
    }
    // SAFETY: the caller's promise.
    cast(unsafe { convert(cast(low), cast(high)) })
}

/// Adds the products of both bf16 halves of each lane to `sum`.
///
/// # Safety
/// The processor must have AVX512-BF16.
#[inline(always)]
pub unsafe fn dot_bf16_pairs<S: Simd>(
    a: Vector<S, f32>,
    b: Vector<S, f32>,
    sum: Vector<S, f32>,
) -> Vector<S, f32> {
    use std::mem::transmute;
    // SAFETY: the caller's promise; both types are 64 plain bytes.
    cast(unsafe {
        _mm512_dpbf16_ps(
            cast(sum),
            transmute::<__m512, __m512bh>(cast(a)),
            transmute::<__m512, __m512bh>(cast(b)),
        )
    })
}

/// Turns lanes `a0 a1 … b0 b1 …` of 16 bits into `a0 b0 a1 b1 …`.
#[inline(always)]
pub fn interleave_halves<S: Simd>(halves: Vector<S, u8>) -> Vector<S, f32> {
    let order: [u16; 32] = std::array::from_fn(|lane| (lane / 2 + lane % 2 * 16) as u16);
    // SAFETY: AVX-512 is present.
    cast(unsafe { _mm512_permutexvar_epi16(cast(order), cast(halves)) })
}

/// The lanes of `a` and `b` in turn: those of their first halves, then those of their second halves.
#[inline(always)]
pub fn zip<S: Simd>(a: Vector<S, f32>, b: Vector<S, f32>) -> [Vector<S, f32>; 2] {
    let low: [u32; 16] = std::array::from_fn(|lane| (lane / 2 + lane % 2 * 16) as u32);
    [pick(a, b, low), pick(a, b, low.map(|lane| lane + 8))]
}

/// The even lanes of `a` and then `b`, and their odd lanes.
#[inline(always)]
pub fn unzip<S: Simd>(a: Vector<S, f32>, b: Vector<S, f32>) -> [Vector<S, f32>; 2] {
    let even: [u32; 16] = std::array::from_fn(|lane| 2 * lane as u32);
    [pick(a, b, even), pick(a, b, even.map(|lane| lane + 1))]
}

/// Lanes of `a`, numbered from 0, and of `b`, numbered from 16.
#[inline(always)]
fn pick<S: Simd>(a: Vector<S, f32>, b: Vector<S, f32>, lanes: [u32; 16]) -> Vector<S, f32> {
    // SAFETY: AVX-512 is present.
    cast(unsafe { _mm512_permutex2var_ps(cast(a), cast(lanes), cast(b)) })
}

/// Transposes the square of `SIZE`-byte elements in the first `16 / SIZE` registers, by perfect shuffles.
#[inline(always)]
pub fn transpose_registers<const SIZE: usize>(registers: [[u8; 16]; 8]) -> [[u8; 16]; 8] {
    let (half, mut registers): (_, [__m128i; 8]) = (8 / SIZE, cast(registers));
    for _ in 0..(16 / SIZE).ilog2() {
        let before = registers;
        for row in 0..half {
            let (a, b) = (before[row], before[row + half]);
            // SAFETY: every x86-64 processor has SSE2.
            [registers[2 * row], registers[2 * row + 1]] = unsafe {
                match SIZE {
                    2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
                    4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
                    _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
                }
            };
        }
    }
    cast(registers)
}

/// Reads fewer than 64 bytes.
#[inline(always)]
pub fn load_masked<S: Simd>(bytes: &[u8]) -> Vector<S, u8> {
    // SAFETY: AVX-512 is present, and the mask keeps the access inside `bytes`.
    cast(unsafe { _mm512_maskz_loadu_epi8((1 << (bytes.len() % 64)) - 1, bytes.as_ptr().cast()) })
}

/// Writes fewer than 64 bytes.
#[inline(always)]
pub fn store_masked<S: Simd>(bytes: &mut [u8], value: Vector<S, u8>) {
    // SAFETY: AVX-512 is present, and the mask keeps the access inside `bytes`.
    unsafe { _mm512_mask_storeu_epi8(bytes.as_mut_ptr().cast(), (1 << (bytes.len() % 64)) - 1, cast(value)) }
}

/// Writes one register past the cache, if `bytes` is aligned for it.
#[inline(always)]
pub fn try_stream<S: Simd>(bytes: &mut [u8], value: Vector<S, u8>) -> bool {
    let (target, size) = (bytes.as_mut_ptr(), register_bytes::<S>());
    let possible = size >= 32 && bytes.len() >= size && target.addr().is_multiple_of(size);
    if possible {
        // SAFETY: the size proves the instruction set, and the target is aligned and long enough.
        // `run` fences before another thread can see the memory.
        unsafe {
            if size == 64 {
                _mm512_stream_si512(target.cast(), cast(value));
            } else {
                _mm256_stream_si256(target.cast(), cast(value));
            }
        }
    }
    possible
}

#[inline(always)]
pub fn finish_streaming() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}
