//! The C types and constants.

#![expect(non_camel_case_types, missing_docs, reason = "the vendor's names, which its documents explain")]

use std::{cell::UnsafeCell, ffi::c_void};

/// A Rust type that stands for a C type.
pub trait CType {
    /// The C type, without `const`.
    fn spelling() -> String;
}

impl<T: CType> CType for *const T {
    fn spelling() -> String {
        T::spelling() + "*"
    }
}

impl<T: CType> CType for *mut T {
    fn spelling() -> String {
        T::spelling() + "*"
    }
}

/// Functions of each number of parameters up to that of the list.
macro_rules! function_pointers {
    ($($first:ident $($rest:ident)*)?) => {
        impl<Result: CType $(, $first: CType $(, $rest: CType)*)?> CType
            for unsafe extern "C" fn($($first $(, $rest)*)?) -> Result
        {
            fn spelling() -> String {
                let parameters: &[String] = &[$($first::spelling() $(, $rest::spelling())*)?];
                format!("{}({})", Result::spelling(), parameters.join(", "))
            }
        }
        $(function_pointers!($($rest)*);)?
    };
}

function_pointers!(A B C D E F G H I J K L M N O P Q R S T U V W X Y Z AA);

macro_rules! spell {
    ($($rust:ty => $c:expr),*) => {
        $(impl CType for $rust {
            fn spelling() -> String {
                $c.into()
            }
        })*
    };
}

spell!(c_void => "void", bool => "bool", Char => "char", i8 => "int8_t", i32 => "int32_t", u32 => "uint32_t");
spell!(i64 => "int64_t", u64 => "uint64_t", usize => "size_t", f64 => "double");

/// C's `char`, which is neither `int8_t` nor `uint8_t`.
#[repr(transparent)]
pub struct Char(u8);

pub type aclError = i32;
pub type aclrtContext = *mut c_void;
pub type aclrtStream = *mut c_void;
pub type aclrtEvent = *mut c_void;
pub type HcclComm = *mut c_void;

macro_rules! opaque {
    ($($name:ident),*) => {
        $(#[repr(C)] pub struct $name(UnsafeCell<[u8; 0]>); spell!($name => stringify!($name));)*
    };
}

opaque!(aclTensor, aclScalar, aclIntArray, aclBoolArray, aclTensorList, aclOpExecutor);

macro_rules! values {
    (
        $(enum $enum:ident { $($member:ident = $number:expr),* })*
        $(const $constant:ident: $type:ty = $value:expr;)*
    ) => {
        $(
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[repr(transparent)]
            pub struct $enum(pub i32);
            spell!($enum => stringify!($enum));
            $(pub const $member: $enum = $enum($number);)*
        )*
        $(pub const $constant: $type = $value;)*

        /// C expressions, each with the value that we take it to have.
        pub const ASSUMPTIONS: &[(&str, i64)] = &[
            $((concat!("sizeof(", stringify!($enum), ")"), 4), $((stringify!($member), $number),)*)*
            $((stringify!($constant), $value),)*
            ("sizeof(HcclRootInfo)", size_of::<HcclRootInfo>() as i64),
            ("sizeof(aclCANNPackageVersion)", size_of::<aclCANNPackageVersion>() as i64),
            ("offsetof(aclCANNPackageVersion, version)", 0),
        ];
    };
}

values! {
    enum aclDataType {
        ACL_FLOAT = 0, ACL_FLOAT16 = 1, ACL_INT32 = 3, ACL_INT16 = 6, ACL_INT64 = 9, ACL_BOOL = 12, ACL_BF16 = 27
    }
    enum aclFormat { ACL_FORMAT_ND = 2 }
    enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST = 2 }
    enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST = 0 }
    enum aclrtEventRecordedStatus { ACL_EVENT_RECORDED_STATUS_NOT_READY = 0, ACL_EVENT_RECORDED_STATUS_COMPLETE = 1 }
    enum aclSysParamOpt { ACL_OPT_DETERMINISTIC = 0 }
    enum aclCANNPackageName { ACL_PKG_NAME_CANN = 0 }
    enum HcclResult { HCCL_SUCCESS = 0 }
    enum HcclDataType { HCCL_DATA_TYPE_INT8 = 0, HCCL_DATA_TYPE_FP32 = 4 }
    enum HcclReduceOp { HCCL_REDUCE_SUM = 0 }
    const ACL_SUCCESS: aclError = 0;
    const ACL_ERROR_REPEAT_INITIALIZE: aclError = 100002;
    const ACL_ERROR_RT_MEMORY_ALLOCATION: aclError = 207001;
    const ACL_EVENT_SYNC: u32 = 1;
    const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 2;
    const ACL_PKG_VERSION_MAX_SIZE: usize = 128;
}

#[derive(Clone, Debug)]
#[repr(C)]
pub struct HcclRootInfo(pub [u8; 4108]);

/// C strings, of which the first is the whole version.
#[repr(C)]
pub struct aclCANNPackageVersion(pub [u8; 512]);

spell!(HcclRootInfo => "HcclRootInfo", aclCANNPackageVersion => "aclCANNPackageVersion");
