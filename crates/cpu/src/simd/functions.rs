//! Exponentials, logarithms and the hyperbolic tangent, each within a few units in the last place.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use macerator::{Scalar, Simd, Vector};

use super::Wide;

impl<S: Simd> Wide<S> {
    /// 2 to the power of each lane, within two units in the last place. Keeps NaN, and takes -∞ to 0.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn exp2(self) -> Self {
        Wide([exp2(self.0[0]), exp2(self.0[1])])
    }

    /// e to the power of each lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn exp(self) -> Self {
        (self * LOG2_E).exp2()
    }

    /// `1 / (1 + exp(-x))` of each lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn sigmoid(self) -> Self {
        all(1.0) / ((self * -LOG2_E).exp2() + 1.0)
    }

    /// The natural logarithm of each lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn ln(self) -> Self {
        // A subnormal number has no exponent to read until it is scaled up.
        let normal = self.if_below(f32::MIN_POSITIVE, self * 8_388_608.0, self);
        let [(low, low_power), (high, high_power)] = [split(normal.0[0]), split(normal.0[1])];
        let power = Wide([low_power, high_power]);
        let power = self.if_below(f32::MIN_POSITIVE, power - 23.0, power);
        let value = power.mul_add(all(LN_2), (Wide([low, high]) - 1.0).ln_1p_near_zero());
        let value = self.if_below(0.0, all(f32::NAN), self.if_below(f32::INFINITY, value, self));
        self.if_equal(all(0.0), all(f32::NEG_INFINITY), value)
    }

    /// The logarithm of one plus each lane, for lanes from -½ to 1. It is 2 atanh(x / (x + 2)), by its series.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn ln_1p_near_zero(self) -> Self {
        let ratio = self / (self + 2.0);
        ratio
            * (ratio * ratio).polynomial([
                2. / 15.,
                2. / 13.,
                2. / 11.,
                2. / 9.,
                2. / 7.,
                2. / 5.,
                2. / 3.,
                2.,
            ])
    }

    /// The hyperbolic tangent of each lane.
    #[cfg_attr(not(unoptimised), inline(always))]
    pub fn tanh(self) -> Self {
        const SERIES: [f32; 7] =
            [-1.455_834_4e-3, 3.592_128e-3, -8.863_236e-3, 62. / 2835., -17. / 315., 2. / 15., -1. / 3.];
        let (square, far) = (self * self, all(1.0) - all(2.0) / ((self * (2.0 * LOG2_E)).exp2() + 1.0));
        // Near 0 that subtraction would lose the digits.
        square.if_below(0.25, (self * square).mul_add(square.polynomial(SERIES), self), far)
    }

    /// With the highest power's coefficient first.
    #[cfg_attr(not(unoptimised), inline(always))]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = all(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, all(coefficient));
        }
        value
    }
}

#[cfg_attr(not(unoptimised), inline(always))]
fn all<S: Simd>(value: f32) -> Wide<S> {
    Wide([value.splat(); 2])
}

/// A positive normal number as a factor from √½ to √2, and a power of two.
#[cfg_attr(not(unoptimised), inline(always))]
fn split<S: Simd>(x: Vector<S, f32>) -> (Vector<S, f32>, Vector<S, f32>) {
    let (bits, magic) = (x.reinterpret::<i32>(), 12_582_912.0f32.splat::<S>());
    let power = (bits - (FRAC_1_SQRT_2.to_bits() as i32).splat::<S>()) >> 23;
    ((bits - (power << 23)).reinterpret(), (power + magic.reinterpret::<i32>()).reinterpret::<f32>() - magic)
}

#[cfg_attr(not(unoptimised), inline(always))]
fn exp2<S: Simd>(power: Vector<S, f32>) -> Vector<S, f32> {
    #[cfg(target_arch = "x86_64")]
    if const { super::register_bytes::<S>() == 64 } {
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
#[cfg_attr(not(unoptimised), inline(always))]
#[expect(clippy::approx_constant, reason = "the fitted slope is near ln 2, not equal to it")]
fn exp2_near_zero<S: Simd>(x: Vector<S, f32>) -> Vector<S, f32> {
    let mut value = 1.326_472_7e-3_f32.splat::<S>();
    for coefficient in [9.671_513e-3_f32, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0] {
        value = value.mul_add(x, coefficient.splat());
    }
    value
}
