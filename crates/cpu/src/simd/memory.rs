//! Loads and stores that convert to and from f32, and the loop that covers a row with them.

use backfuse_core::DType;
use half::{bf16, f16};
use macerator::{Simd, Vector, vload_partial, vstore_partial};

#[cfg(target_arch = "x86_64")]
use super::x86;
use super::{Vectors, Wide, calls_apart, register_bytes};
use crate::{Floats, FloatsMut};

/// Outputs this large push their own start out of the last-level cache before anyone reads it.
const SMALLEST_STREAMED: usize = 12 << 20;

/// How far ahead, in bytes, a kernel that streams through its input should [`Block::prefetch`]. The
/// processor's own prefetcher stops at page boundaries and leaves a third of the bandwidth unused.
pub const READ_AHEAD: usize = 2048;

/// How results reach memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache.
    Cached,
    /// Past the cache, which saves reading the old content first.
    Streaming,
}

impl Stores {
    /// The quicker way to write an output of `bytes`.
    #[inline]
    pub fn for_output(bytes: usize) -> Stores {
        // Only x86 streams here. Elsewhere, kernels would align and stage their rows for nothing.
        if cfg!(target_arch = "x86_64") && bytes >= SMALLEST_STREAMED {
            Stores::Streaming
        } else {
            Stores::Cached
        }
    }
}

/// The positions of a row that one [`Wide`] covers. At either end of a row it may cover fewer than its lanes.
pub struct Block<S: Simd> {
    /// The first position.
    pub start: usize,
    /// The number of positions.
    pub len: usize,
    pub(super) vectors: Vectors<S>,
}

impl<S: Simd> Clone for Block<S> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd> Copy for Block<S> {}

impl<S: Simd> Vectors<S> {
    /// Calls `body`, which must be `#[inline(always)]`, for each block of `0..len`.
    #[inline(always)]
    pub fn blocks(self, len: usize, body: impl FnMut(Block<S>)) {
        self.blocks_after(0, len, body);
    }

    /// As [`Vectors::blocks`], over `out`, cut so that [`Block::emit`] can stream to it. The cuts depend
    /// on its address, so sums that must repeat bit for bit use `blocks`.
    #[inline(always)]
    pub fn output_blocks(self, out: &mut FloatsMut<'_>, mut body: impl FnMut(Block<S>, &mut FloatsMut<'_>)) {
        self.blocks_after(
            self.unaligned_head(out.read()),
            out.read().count(),
            #[inline(always)]
            |block| body(block, out),
        );
    }

    /// `out = input * factor`, through [`Block::emit`].
    #[inline(always)]
    pub fn convert(self, input: Floats<'_>, factor: f32, out: &mut FloatsMut<'_>) {
        self.output_blocks(
            out,
            #[inline(always)]
            |block, out| block.emit(out, block.load(input) * factor),
        );
    }

    /// As [`Block::emit`], for results that are not floats.
    #[inline(always)]
    pub fn emit_bytes(self, bytes: &[u8], out: &mut [u8]) {
        for (out, bytes) in out.chunks_mut(register_bytes::<S>()).zip(bytes.chunks(register_bytes::<S>())) {
            store_bytes::<S>(out, load_bytes(bytes), self.streaming);
        }
    }

    /// The elements of `out` before the first address that can be streamed to.
    #[inline(always)]
    pub fn unaligned_head(self, out: Floats<'_>) -> usize {
        let bytes = if self.streaming {
            out.bytes().as_ptr().addr().wrapping_neg() % register_bytes::<S>()
        } else {
            0
        };
        if out.dtype() == DType::F32 { bytes / 4 } else { bytes / 2 }
    }

    /// The same, with [`Block::emit`] going through the cache: for a result that is read again at once.
    #[inline(always)]
    pub fn cached(self) -> Self {
        Vectors { streaming: false, ..self }
    }

    /// The whole block at `start`.
    #[inline(always)]
    pub fn block(self, start: usize) -> Block<S> {
        Block { start, len: Self::LANES, vectors: self }
    }

    /// As [`Vectors::blocks`], with a first block of `head` positions, fewer than the lanes.
    #[inline(always)]
    pub fn blocks_after(self, head: usize, len: usize, mut body: impl FnMut(Block<S>)) {
        // Shaped so that `body` is inlined twice: for whole blocks, and for the ragged ends.
        let (mut start, mut ragged) = (0, head.min(len));
        loop {
            if ragged > 0 {
                body(Block { start, len: ragged % Self::LANES, vectors: self });
                start += ragged;
            }
            while len - start >= Self::LANES {
                body(self.block(start));
                start += Self::LANES;
            }
            ragged = len - start;
            if ragged == 0 {
                return;
            }
        }
    }

    /// Each lane rounded to `dtype`.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn round(self, value: Wide<S>, dtype: DType) -> Wide<S> {
        if dtype == DType::F32 { value } else { widen(self.narrow(value, dtype), dtype) }
    }

    /// The lanes as one register of the 16-bit `dtype`.
    #[inline(always)]
    pub(crate) fn narrow(self, Wide([low, high]): Wide<S>, dtype: DType) -> Vector<S, u8> {
        if dtype == DType::F16 {
            return Vector::<S, f16>::narrow(low, high).reinterpret();
        }
        #[cfg(target_arch = "x86_64")]
        if const { register_bytes::<S>() == 64 } && self.native_bf16 {
            // SAFETY: the flag is set only where the processor has the instruction.
            return unsafe { x86::narrow_to_bf16(low, high) };
        }
        Vector::<S, bf16>::narrow(low, high).reinterpret()
    }
}

impl<S: Simd> Block<S> {
    /// As many positions, `distance` further on.
    #[inline(always)]
    pub fn moved(self, distance: usize) -> Self {
        Block { start: self.start + distance, ..self }
    }

    /// This block of `row`, with 0 in the spare lanes.
    #[inline(always)]
    pub fn load<'a>(self, row: impl Into<Floats<'a>>) -> Wide<S> {
        if const { calls_apart::<S>() } { self.read_apart(row.into()) } else { self.read(row.into()) }
    }

    #[inline(never)]
    fn read_apart(self, row: Floats<'_>) -> Wide<S> {
        self.read(row)
    }

    #[inline(always)]
    fn read(self, row: Floats<'_>) -> Wide<S> {
        if row.dtype() == DType::F32 {
            let bytes = &row.bytes()[self.start * 4..][..self.len * 4];
            let (low, high) = bytes.split_at(bytes.len().min(register_bytes::<S>()));
            Wide([load_bytes::<S>(low).reinterpret(), load_bytes::<S>(high).reinterpret()])
        } else {
            widen(load_bytes(&row.bytes()[self.start * 2..][..self.len * 2]), row.dtype())
        }
    }

    /// This block of `row`, with `spare` in the spare lanes.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn load_or(self, row: Floats<'_>, spare: f32) -> Wide<S> {
        let value = self.load(row);
        if self.len == Vectors::<S>::LANES {
            return value;
        }
        self.vectors.lane_numbers().if_below(self.len as f32, value, self.vectors.splat(spare))
    }

    /// Rounds `value` into this block of `row`, through the cache.
    #[inline(always)]
    pub fn store(self, row: &mut FloatsMut<'_>, value: Wide<S>) {
        if const { calls_apart::<S>() } {
            self.write_apart(row, value)
        } else {
            self.write(row, value, false)
        }
    }

    /// Stores into a scratch row of f32.
    #[inline(always)]
    pub fn keep(self, row: &mut [f32], value: Wide<S>) {
        self.store(&mut row.into(), value);
    }

    /// Stores a final result, in the way that [`run`](super::run) was told.
    #[inline(always)]
    pub fn emit(self, row: &mut FloatsMut<'_>, value: Wide<S>) {
        if const { calls_apart::<S>() } {
            self.write_apart(row, value)
        } else {
            self.write(row, value, self.vectors.streaming)
        }
    }

    /// Asks for the memory `ahead` bytes past this block of `row`. It need not belong to the row.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn prefetch(self, row: Floats<'_>, ahead: usize) {
        let size = if row.dtype() == DType::F32 { 4 } else { 2 };
        let address = row.bytes().as_ptr().wrapping_add(self.start * size + ahead);
        prefetch(address);
        if size * Vectors::<S>::LANES > 64 {
            prefetch(address.wrapping_add(64));
        }
    }

    #[inline(never)]
    fn write_apart(self, row: &mut FloatsMut<'_>, value: Wide<S>) {
        self.write(row, value, false);
    }

    #[inline(always)]
    fn write(self, row: &mut FloatsMut<'_>, value: Wide<S>, streaming: bool) {
        let dtype = row.read().dtype();
        if dtype == DType::F32 {
            let bytes = &mut row.bytes_mut()[self.start * 4..][..self.len * 4];
            let (low, high) = bytes.split_at_mut(bytes.len().min(register_bytes::<S>()));
            store_bytes::<S>(low, value.0[0].reinterpret(), streaming);
            store_bytes::<S>(high, value.0[1].reinterpret(), streaming);
        } else {
            let bytes = &mut row.bytes_mut()[self.start * 2..][..self.len * 2];
            store_bytes(bytes, self.vectors.narrow(value, dtype), streaming);
        }
    }
}

#[inline(always)]
fn widen<S: Simd>(bits: Vector<S, u8>, dtype: DType) -> Wide<S> {
    Wide(if dtype == DType::F16 {
        bits.reinterpret::<f16>().widen()
    } else {
        bits.reinterpret::<bf16>().widen()
    })
}

/// Up to one register of bytes, padded with zeros.
#[inline(always)]
pub(crate) fn load_bytes<S: Simd>(bytes: &[u8]) -> Vector<S, u8> {
    if bytes.len() >= register_bytes::<S>() {
        return Vector::load(bytes);
    }
    #[cfg(target_arch = "x86_64")]
    if const { register_bytes::<S>() == 64 } {
        return x86::load_masked(bytes);
    }
    // SAFETY: it reads `bytes.len()` bytes.
    unsafe { vload_partial(bytes.as_ptr(), bytes.len()) }
}

/// As much of one register as fits in `bytes`.
#[inline(always)]
pub(crate) fn store_bytes<S: Simd>(bytes: &mut [u8], value: Vector<S, u8>, streaming: bool) {
    if bytes.len() >= register_bytes::<S>() {
        #[cfg(target_arch = "x86_64")]
        if streaming && x86::try_stream(bytes, value) {
            return;
        }
        let _ = streaming;
        return value.store(bytes);
    }
    #[cfg(target_arch = "x86_64")]
    if const { register_bytes::<S>() == 64 } {
        return x86::store_masked(bytes, value);
    }
    // SAFETY: it writes `bytes.len()` bytes.
    unsafe { vstore_partial(bytes.as_mut_ptr(), value, bytes.len()) }
}

/// Asks for a line, into the second-level cache. Any address will do.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 prefetches"))]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch(address);
}
