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

/// A Rust type that a tensor can hold. `u8` is a truth value's byte.
///
/// Copies from a device take their length from the type, so no other can be one:
///
/// ```compile_fail,E0277
/// # use backfuse_core::{DType, Element};
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Wide([f32; 4]);
///
/// impl Element for Wide {
///     const DTYPE: DType = DType::F32;
/// }
/// ```
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The matching run-time dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32: F32, bf16: Bf16, f16: F16, i16: I16, i32: I32, i64: I64, u8: Bool);
