//! Element types.

use std::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::Error;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16: the range of f32, with 8 significant bits.
    Bf16,
    /// IEEE half precision.
    F16,
    /// 16-bit token ids.
    I16,
    /// 32-bit indices.
    I32,
    /// 64-bit indices.
    I64,
    /// Truth values, for masks: a byte each, which is 0 or 1.
    Bool,
}

impl DType {
    /// The dtypes that every op computes in.
    pub const FLOATS: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

    /// Bytes per element.
    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            DType::Bool => 1,
            DType::Bf16 | DType::F16 | DType::I16 => 2,
            DType::F32 | DType::I32 => 4,
            DType::I64 => 8,
        }
    }

    /// Whether this is one of [`DType::FLOATS`].
    #[inline(always)]
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F32 | DType::Bf16 | DType::F16)
    }

    /// Whether this is i16, i32 or i64.
    pub const fn is_integer(self) -> bool {
        matches!(self, DType::I16 | DType::I32 | DType::I64)
    }

    /// The nearest value of this dtype, ties to even.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        match self {
            DType::F32 => value,
            DType::Bf16 => bf16::from_f32(value).to_f32(),
            DType::F16 => f16::from_f32(value).to_f32(),
            DType::I16 | DType::I32 | DType::I64 => value.round_ties_even(),
            DType::Bool => (value != 0.0).into(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DType::F32 => "f32",
            DType::Bf16 => "bf16",
            DType::F16 => "f16",
            DType::I16 => "i16",
            DType::I32 => "i32",
            DType::I64 => "i64",
            DType::Bool => "bool",
        })
    }
}

/// Parses the name of a float dtype.
impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = DType::FLOATS.into_iter().find(|dtype| dtype.to_string() == name);
        found.ok_or_else(|| Error::argument("parse", "dtype", name, "f32, bf16 or f16"))
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The matching run-time dtype.
    const DTYPE: DType;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}

impl Element for bf16 {
    const DTYPE: DType = DType::Bf16;
}

impl Element for f16 {
    const DTYPE: DType = DType::F16;
}

impl Element for i16 {
    const DTYPE: DType = DType::I16;
}

impl Element for i32 {
    const DTYPE: DType = DType::I32;
}

impl Element for i64 {
    const DTYPE: DType = DType::I64;
}

/// A truth value's byte.
impl Element for u8 {
    const DTYPE: DType = DType::Bool;
}
