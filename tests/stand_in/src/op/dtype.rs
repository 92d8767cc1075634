//! Element types, conversions between them and PyTorch's promotion rules.

use half::{bf16, f16};

use crate::error::{Result, refuse};

/// The discriminants are those of `aclDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    F32 = 0,
    F16 = 1,
    I8 = 2,
    I32 = 3,
    U8 = 4,
    I16 = 6,
    I64 = 9,
    Bool = 12,
    BF16 = 27,
}

use DType::*;

impl DType {
    pub const ALL: &[Self] = &[F32, F16, BF16, I8, U8, I16, I32, I64, Bool];
    pub const FLOATS: &[Self] = &[F32, F16, BF16];

    pub fn from_code(code: i32) -> Result<Self> {
        match Self::ALL.iter().find(|&&dtype| dtype as i32 == code) {
            Some(&dtype) => Ok(dtype),
            None => refuse!("aclDataType {code} is not imitated"),
        }
    }

    pub fn size(self) -> usize {
        match self {
            I8 | U8 | Bool => 1,
            F16 | BF16 | I16 => 2,
            F32 | I32 => 4,
            I64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        Self::FLOATS.contains(&self)
    }

    /// Booleans rank below integers, and integers below floats.
    fn category(self) -> u8 {
        u8::from(self != Bool) + u8::from(self.is_float())
    }

    /// The type in which two tensors are combined.
    pub fn promote(self, other: Self) -> Self {
        match (self, other) {
            (F16, BF16) | (BF16, F16) => F32,
            (I8, U8) | (U8, I8) => I16,
            _ => std::cmp::max_by_key(self, other, |dtype| (dtype.category(), dtype.size())),
        }
    }

    /// The type in which a tensor is combined with a scalar, which counts only by its category.
    pub fn promote_scalar(self, scalar: Scalar) -> Self {
        match scalar {
            Scalar::Float(_) if !self.is_float() => F32,
            Scalar::Int(_) if self == Bool => I64,
            _ => self,
        }
    }

    /// Whether a result of this type may be stored in an output of type `out`.
    pub fn can_cast(self, out: Self) -> bool {
        self.category() <= out.category()
    }

    /// The nearest value that a float of this type holds.
    pub fn round(self, value: f32) -> f32 {
        match self {
            F16 => f16::from_f32(value).to_f32(),
            BF16 => bf16::from_f32(value).to_f32(),
            _ => value,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Float(f64),
    Int(i64),
    Bool(bool),
}

impl Scalar {
    pub fn get<T: Element>(self) -> T {
        match self {
            Self::Float(value) => T::from_f32(value as f32),
            Self::Int(value) => value.to(),
            Self::Bool(value) => value.to(),
        }
    }
}

/// A type that a tensor can be read as or written from. Floats are truncated to integers.
pub trait Element: Copy + Send + Sync + 'static {
    fn from_f32(value: f32) -> Self;
    fn from_i64(value: i64) -> Self;
    fn to<T: Element>(self) -> T;
}

macro_rules! elements {
    ($($type:ty: |$value:ident| $from_f32:expr, $from_i64:expr, $to:expr;)+) => {$(
        #[allow(clippy::unnecessary_cast)]
        impl Element for $type {
            fn from_f32($value: f32) -> Self {
                $from_f32
            }

            fn from_i64($value: i64) -> Self {
                $from_i64
            }

            fn to<T: Element>(self) -> T {
                let $value = self;
                $to
            }
        }
    )+};
    ($($integer:ty),+) => {
        elements!($($integer: |x| x as Self, x as Self, T::from_i64(x as i64);)+);
    };
}

elements!(i8, u8, i16, i32, i64);
elements! {
    f32: |x| x, x as f32, T::from_f32(x);
    f64: |x| x as f64, x as f64, T::from_f32(x as f32);
    bf16: |x| bf16::from_f32(x), bf16::from_f32(x as f32), T::from_f32(f32::from_bits(u32::from(x.to_bits()) << 16));
    bool: |x| x != 0.0, x != 0, T::from_i64(x as i64);
}
