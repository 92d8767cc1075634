//! Arithmetic on f32 lanes.

use std::ops::{Add, AddAssign, Div, Mul, Sub};

use macerator::{Scalar, Simd, Vector};

use super::{Vectors, register_bytes};

/// Two registers of f32: as many lanes as one register of a 16-bit type holds.
#[repr(transparent)]
pub struct Wide<S: Simd>(pub(crate) [Vector<S, f32>; 2]);

impl<S: Simd> Clone for Wide<S> {
    #[cfg_attr(not(unoptimised), inline(always))]
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd> Copy for Wide<S> {}

impl<S: Simd> Vectors<S> {
    /// The lanes of a [`Wide`]: a power of two, at most 32.
    pub const LANES: usize = register_bytes::<S>() / 2;

    /// `value` in every lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn splat(self, value: f32) -> Wide<S> {
        Wide([value.splat(); 2])
    }

    /// 0, 1, 2 and so on.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn lane_numbers(self) -> Wide<S> {
        let numbers: [f32; 32] = std::array::from_fn(|lane| lane as f32);
        Wide([Vector::load(&numbers), Vector::load(&numbers[Self::LANES / 2..])])
    }
}

macro_rules! lanewise {
    ($trait:ident, $method:ident) => {
        impl<S: Simd> $trait for Wide<S> {
            type Output = Self;

            #[cfg_attr(not(unoptimised), inline(always))]
            fn $method(self, other: Self) -> Self {
                Wide([self.0[0].$method(other.0[0]), self.0[1].$method(other.0[1])])
            }
        }

        impl<S: Simd> $trait<f32> for Wide<S> {
            type Output = Self;

            #[cfg_attr(not(unoptimised), inline(always))]
            fn $method(self, other: f32) -> Self {
                self.$method(Wide([other.splat(); 2]))
            }
        }
    };
}

lanewise!(Add, add);
lanewise!(Sub, sub);
lanewise!(Mul, mul);
lanewise!(Div, div);

impl<S: Simd> AddAssign for Wide<S> {
    #[cfg_attr(not(unoptimised), inline(always))]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<S: Simd> Wide<S> {
    /// `self * factor + addend`.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Wide([self.0[0].mul_add(factor.0[0], addend.0[0]), self.0[1].mul_add(factor.0[1], addend.0[1])])
    }

    /// The larger of each pair of lanes. Whether a NaN wins depends on the processor.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn max(self, other: Self) -> Self {
        Wide([self.0[0].max(other.0[0]), self.0[1].max(other.0[1])])
    }

    /// `then` in the lanes where `self < limit`, and `otherwise` in the rest.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn if_below(self, limit: f32, then: Self, otherwise: Self) -> Self {
        self.if_less(Wide([limit.splat(); 2]), then, otherwise)
    }

    /// `then` in the lanes where `self < other`, and `otherwise` in the rest.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Wide([
            self.0[0].lt(other.0[0]).select(then.0[0], otherwise.0[0]),
            self.0[1].lt(other.0[1]).select(then.0[1], otherwise.0[1]),
        ])
    }

    /// `then` in the lanes where `self == other`, and `otherwise` in the rest.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Wide([
            self.0[0].eq(other.0[0]).select(then.0[0], otherwise.0[0]),
            self.0[1].eq(other.0[1]).select(then.0[1], otherwise.0[1]),
        ])
    }

    /// The square root of each lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn sqrt(self) -> Self {
        Wide([self.0[0].sqrt(), self.0[1].sqrt()])
    }

    /// The magnitude of each lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn abs(self) -> Self {
        Wide([self.0[0].abs(), self.0[1].abs()])
    }

    /// The sum of the lanes.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn sum(self) -> f32 {
        (self.0[0] + self.0[1]).reduce_add()
    }

    /// The largest lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn largest(self) -> f32 {
        self.0[0].max(self.0[1]).reduce_max()
    }
}
