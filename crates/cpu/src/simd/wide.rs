//! Arithmetic on f32 lanes.

use std::{
    f32::consts::LOG2_E,
    ops::{Add, AddAssign, Div, Mul, Sub},
};

use macerator::{Scalar, Simd, Vector};

use super::{Vectors, register_bytes};

/// Two registers of f32: as many lanes as one register of a 16-bit type holds.
#[repr(transparent)]
pub struct Wide<S: Simd>(pub(crate) [Vector<S, f32>; 2]);

impl<S: Simd> Clone for Wide<S> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Simd> Copy for Wide<S> {}

impl<S: Simd> Vectors<S> {
    /// The lanes of a [`Wide`]: a power of two, at most 32.
    pub const LANES: usize = register_bytes::<S>() / 2;

    /// `value` in every lane.
    #[inline(always)]
    pub fn splat(self, value: f32) -> Wide<S> {
        Wide([value.splat(); 2])
    }

    /// 0, 1, 2 and so on.
    #[inline(always)]
    pub fn lane_numbers(self) -> Wide<S> {
        let numbers: [f32; 32] = std::array::from_fn(|lane| lane as f32);
        Wide([Vector::load(&numbers), Vector::load(&numbers[Self::LANES / 2..])])
    }
}

macro_rules! lanewise {
    ($trait:ident, $method:ident) => {
        impl<S: Simd> $trait for Wide<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Wide([self.0[0].$method(other.0[0]), self.0[1].$method(other.0[1])])
            }
        }

        impl<S: Simd> $trait<f32> for Wide<S> {
            type Output = Self;

            #[inline(always)]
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
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<S: Simd> Wide<S> {
    /// `self * factor + addend`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Wide([self.0[0].mul_add(factor.0[0], addend.0[0]), self.0[1].mul_add(factor.0[1], addend.0[1])])
    }

    /// The larger of each pair of lanes. Whether a NaN wins depends on the processor.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Wide([self.0[0].max(other.0[0]), self.0[1].max(other.0[1])])
    }

    /// `then` in the lanes where `self < limit`, and `otherwise` in the rest.
    #[inline(always)]
    pub fn if_below(self, limit: f32, then: Self, otherwise: Self) -> Self {
        let limit = limit.splat();
        Wide([
            self.0[0].lt(limit).select(then.0[0], otherwise.0[0]),
            self.0[1].lt(limit).select(then.0[1], otherwise.0[1]),
        ])
    }

    /// `then` in the lanes where `self == other`, and `otherwise` in the rest.
    #[inline(always)]
    pub fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Wide([
            self.0[0].eq(other.0[0]).select(then.0[0], otherwise.0[0]),
            self.0[1].eq(other.0[1]).select(then.0[1], otherwise.0[1]),
        ])
    }

    /// The square root of each lane.
    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Wide([self.0[0].sqrt(), self.0[1].sqrt()])
    }

    /// 2 to the power of each lane, within two units in the last place. Keeps NaN, and takes -∞ to 0.
    #[inline(always)]
    pub fn exp2(self) -> Self {
        Wide([exp2(self.0[0]), exp2(self.0[1])])
    }

    /// e to the power of each lane.
    #[inline(always)]
    pub fn exp(self) -> Self {
        (self * LOG2_E).exp2()
    }

    /// The sum of the lanes.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        (self.0[0] + self.0[1]).reduce_add()
    }

    /// The largest lane.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.0[0].max(self.0[1]).reduce_max()
    }
}

#[inline(always)]
fn exp2<S: Simd>(power: Vector<S, f32>) -> Vector<S, f32> {
    #[cfg(target_arch = "x86_64")]
    if const { register_bytes::<S>() == 64 } {
        let fraction = super::x86::fraction(power);
        return super::x86::times_power_of_two(exp2_near_zero(fraction), power - fraction);
    }
    // Selects rather than min and max, so that NaN passes on every processor.
    let power = power.lt((-160.0f32).splat()).select((-160.0f32).splat(), power);
    let power = power.gt(130.0f32.splat()).select(130.0f32.splat(), power);
    // Adding 1.5 × 2²³ leaves the nearest integer in the low bits.
    let magic = 12_582_912.0f32.splat::<S>();
    let shifted = power + magic;
    let whole = shifted.reinterpret::<i32>() - magic.reinterpret::<i32>();
    // Two factors, because the whole power may lie outside the exponent's range.
    let (first, bias) = (whole >> 1, 127i32.splat::<S>());
    let factors = [(first + bias) << 23, (whole - first + bias) << 23];
    exp2_near_zero(power - (shifted - magic)) * factors[0].reinterpret() * factors[1].reinterpret()
}

/// A minimax fit of 2ˣ on [-½, ½] that is exactly 1 at 0.
#[inline(always)]
#[expect(clippy::approx_constant, reason = "the fitted slope is near ln 2, not equal to it")]
fn exp2_near_zero<S: Simd>(x: Vector<S, f32>) -> Vector<S, f32> {
    let mut value = 1.326_472_7e-3_f32.splat::<S>();
    for coefficient in [9.671_513e-3_f32, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0] {
        value = value.mul_add(x, coefficient.splat());
    }
    value
}
