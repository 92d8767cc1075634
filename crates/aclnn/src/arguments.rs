//! The kinds of parameter that operators have: what a caller gives for each, and what C receives.

use std::ffi::CStr;

use backfuse_ascend::{
    launch::{Descriptors, Number},
    raw::types::*,
};
use backfuse_tensor::{DType, Result};

use crate::{Array, Indices, Vouched, array::Element};

pub trait Kind {
    type Given<'a>;
    type Raw;

    fn describe(given: Self::Given<'_>, launch: &mut Launch<'_>) -> Result<Self::Raw>;
}

/// One operator's arguments so far.
pub struct Launch<'a> {
    pub descriptors: &'a mut Descriptors,
    pub reads_16_bits: bool,
}

impl Launch<'_> {
    fn read(&mut self, array: &Array<'_>) -> Result<*const aclTensor> {
        self.reads_16_bits |= array.is_16_bit();
        self.descriptors.tensor(array.describe(false)?)
    }

    fn write(&mut self, array: &Array<'_>) -> Result<*const aclTensor> {
        self.descriptors.tensor(array.describe(true)?)
    }
}

macro_rules! kinds {
    ($($kind:ident: |$given:ident: $type:ty, $launch:pat_param| -> $raw:ty $body:block)*) => {$(
        pub struct $kind;

        impl Kind for $kind {
            type Given<'a> = $type;
            type Raw = $raw;

            #[inline]
            fn describe($given: Self::Given<'_>, $launch: &mut Launch<'_>) -> Result<$raw> $body
        }
    )*};
}

kinds! {
    In: |array: &'a Array<'a>, launch| -> *const aclTensor { launch.read(array) }
    Out: |array: &'a Array<'a>, launch| -> *const aclTensor { launch.write(array) }
    MaybeIn: |array: Option<&'a Array<'a>>, launch| -> *const aclTensor {
        array.map_or(Ok(std::ptr::null()), |array| launch.read(array))
    }
    MaybeOut: |array: Option<&'a Array<'a>>, launch| -> *const aclTensor {
        array.map_or(Ok(std::ptr::null()), |array| launch.write(array))
    }
    Index: |indices: &'a Indices<'a>, launch| -> *const aclTensor { launch.read(&indices.checked()) }
    VouchedIndex: |indices: Vouched<'a>, launch| -> *const aclTensor { launch.read(&indices.0.checked()) }
    InList: |array: &'a Array<'a>, launch| -> *const aclTensorList {
        launch.descriptors.list_of_one(array.describe(false)?)
    }
    OutList: |array: &'a Array<'a>, launch| -> *const aclTensorList {
        launch.descriptors.list_of_one(array.describe(true)?)
    }
    Scalar: |number: Number, launch| -> *const aclScalar { launch.descriptors.scalar(number) }
    Integers: |values: &'a [i64], launch| -> *const aclIntArray { launch.descriptors.integers(values) }
    Flags: |values: &'a [bool], launch| -> *const aclBoolArray { launch.descriptors.flags(values) }
    Text: |text: &'a CStr, _| -> *const Char { Ok(text.as_ptr().cast()) }
    Type: |dtype: DType, _| -> aclDataType { Ok(Element::Number(dtype).raw().0) }
    Count: |count: usize, _| -> i64 { Ok(count as i64) }
    Int: |value: i64, _| -> i64 { Ok(value) }
    Byte: |value: i8, _| -> i8 { Ok(value) }
    Double: |value: f32, _| -> f64 { Ok(value.into()) }
    Bool: |value: bool, _| -> bool { Ok(value) }
}

/// An optional argument that is never given.
pub struct Null<T>(T);

impl<T> Kind for Null<T> {
    type Given<'a> = ();
    type Raw = *const T;

    fn describe((): (), _: &mut Launch<'_>) -> Result<*const T> {
        Ok(std::ptr::null())
    }
}
