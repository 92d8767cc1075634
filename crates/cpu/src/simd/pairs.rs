//! Rows in which the two members of each pair are neighbours.

use macerator::{Simd, Vector};

use super::{Block, Vectors, Wide, register_bytes};
use crate::{Floats, FloatsMut};

impl<S: Simd> Block<S> {
    /// The first and the second members of this block of pairs.
    #[inline(always)]
    pub fn load_pairs(self, row: Floats<'_>) -> [Wide<S>; 2] {
        let [early, late] = self.members();
        let ([a, b], [c, d]) = (unzip(early.load(row)), unzip(late.load(row)));
        [Wide([a, c]), Wide([b, d])]
    }

    /// As [`Block::emit`], for the first and the second members of this block of pairs.
    #[inline(always)]
    pub fn emit_pairs(self, row: &mut FloatsMut<'_>, [first, second]: [Wide<S>; 2]) {
        let [early, late] = self.members();
        early.emit(row, zip(first.0[0], second.0[0]));
        late.emit(row, zip(first.0[1], second.0[1]));
    }

    /// The two blocks of elements that make up this block of pairs. The second may be empty.
    #[inline(always)]
    pub fn members(self) -> [Block<S>; 2] {
        let (start, early) = (2 * self.start, (2 * self.len).min(Vectors::<S>::LANES));
        [
            Block { start, len: early, ..self },
            Block { start: start + early, len: 2 * self.len - early, ..self },
        ]
    }
}

/// The even lanes, and the odd.
#[inline(always)]
fn unzip<S: Simd>(mixed: Wide<S>) -> [Vector<S, f32>; 2] {
    #[cfg(target_arch = "x86_64")]
    if const { register_bytes::<S>() == 64 } {
        return super::x86::unzip(mixed.0[0], mixed.0[1]);
    }
    let half = register_bytes::<S>() / 4;
    shuffle(mixed, |lane| lane % half * 2 + lane / half).0
}

#[inline(always)]
fn zip<S: Simd>(even: Vector<S, f32>, odd: Vector<S, f32>) -> Wide<S> {
    #[cfg(target_arch = "x86_64")]
    if const { register_bytes::<S>() == 64 } {
        return Wide(super::x86::zip(even, odd));
    }
    shuffle(Wide([even, odd]), |lane| lane / 2 + lane % 2 * register_bytes::<S>() / 4)
}

/// With constant sources, the compiler turns this into the processor's own shuffles.
#[inline(always)]
fn shuffle<S: Simd>(value: Wide<S>, source: impl Fn(usize) -> usize) -> Wide<S> {
    let (half, mut before, mut after) = (register_bytes::<S>() / 4, [0.0; 32], [0.0; 32]);
    value.0[0].store(&mut before);
    value.0[1].store(&mut before[half..]);
    for lane in 0..2 * half {
        after[lane] = before[source(lane)];
    }
    Wide([Vector::load(&after), Vector::load(&after[half..])])
}
