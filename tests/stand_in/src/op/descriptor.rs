//! The descriptors that carry arguments to an operator.

use std::ffi::c_void;

use half::{bf16, f16};

use super::shape::{MAX_RANK, extent};
use super::{DType, Scalar, Tensor};
use crate::call::{construct, release};
use crate::error::{Error, INVALID_PARAMETER, Result, Status, rule};
use crate::handle::{Handle, Table};
use crate::runtime::memory::device_region;

const FORMAT_ND: i32 = 2;
const DOUBLE: i32 = 11;
const BASE_ALIGNMENT: usize = 32;

pub static DESCRIPTORS: Table<Descriptor> = Table::new("descriptor");

#[derive(Clone)]
pub enum Descriptor {
    Tensor(Tensor),
    Scalar(Scalar),
    IntArray(Vec<i64>),
    BoolArray(Vec<bool>),
    TensorList(Vec<Handle>),
}

/// The contents of a descriptor, which must be live and of the given kind.
macro_rules! contents {
    ($kind:ident, $handle:expr) => {
        $crate::op::descriptor::DESCRIPTORS.get($handle).and_then(|descriptor| match descriptor {
            $crate::op::descriptor::Descriptor::$kind(contents) => Ok(contents),
            _ => Err($crate::op::descriptor::wrong_kind(stringify!($kind))),
        })
    };
}

pub(super) use contents;

pub fn wrong_kind(wanted: &str) -> Error {
    Error::misuse(INVALID_PARAMETER, format!("the descriptor is not an acl{wanted}"))
}

fn create(name: &'static str, make: impl FnOnce() -> Result<Descriptor>) -> Handle {
    construct(name, || Ok(DESCRIPTORS.insert(make()?)))
}

/// # Safety
/// Unless it is NULL, `values` points to `len` values that outlive the slice.
unsafe fn array<'a, T>(values: *const T, len: u64) -> Result<&'a [T]> {
    rule!(len == 0 || !values.is_null(), "an array of {len} values is NULL");
    // SAFETY: the caller vouches for a pointer that is not NULL.
    Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(values, len as usize) } })
}

fn describe_tensor(
    dtype: DType,
    [shape, strides, storage]: [&[i64]; 3],
    offset: i64,
    base: usize,
) -> Result<Tensor> {
    let layout = || format!("shape {shape:?}, strides {strides:?}, offset {offset}, storage {storage:?}");
    rule!(shape.len().max(storage.len()) <= MAX_RANK, "the rank is above {MAX_RANK}: {}", layout());
    let is_negative = [shape, strides, storage, &[offset]].into_iter().flatten().any(|&x| x < 0);
    rule!(!is_negative, "a number is negative: {}", layout());
    rule!(base.is_multiple_of(BASE_ALIGNMENT), "the base {base:#x} is not aligned to {BASE_ALIGNMENT} bytes");

    let bytes =
        |dims: &[i64]| dims.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size as usize));
    let dims: Box<[usize]> = shape.iter().chain(strides).map(|&x| x as usize).collect();
    let extent = extent(&dims[..shape.len()], &dims[shape.len()..]);
    let (Some(extent), Some(_), Some(stored)) = (extent, bytes(shape), bytes(storage)) else {
        return Err(Error::misuse(INVALID_PARAMETER, format!("a size overflows: {}", layout())));
    };
    if extent == 0 {
        return Ok(Tensor::new(dtype, dims, None, 0));
    }
    let fits = extent.saturating_add(offset as usize) <= stored / dtype.size();
    rule!(fits, "the view leaves its storage: {}", layout());
    let region = device_region(base, stored)?;
    Ok(Tensor::new(dtype, dims, Some(region.block), region.range.start + offset as usize * dtype.size()))
}

/// # Safety
/// `shape` and `strides` point to `rank` values, and `storage` to `storage_rank`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateTensor(
    shape: *const i64,
    rank: u64,
    dtype: i32,
    strides: *const i64,
    offset: i64,
    format: i32,
    storage: *const i64,
    storage_rank: u64,
    base: usize,
) -> Handle {
    create("aclCreateTensor", || {
        rule!(format == FORMAT_ND, "format {format} is not ND");
        // SAFETY: the caller vouches for the lengths.
        let dims = unsafe { [array(shape, rank)?, array(strides, rank)?, array(storage, storage_rank)?] };
        describe_tensor(DType::from_code(dtype)?, dims, offset, base).map(Descriptor::Tensor)
    })
}

/// # Safety
/// `value` points to a value of type `dtype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateScalar(value: *const c_void, dtype: i32) -> Handle {
    create("aclCreateScalar", || {
        rule!(!value.is_null(), "the value is NULL");
        macro_rules! read {
            ($type:ty) => {
                // SAFETY: the caller vouches for the type.
                unsafe { value.cast::<$type>().read_unaligned() }.into()
            };
        }
        if dtype == DOUBLE {
            return Ok(Descriptor::Scalar(Scalar::Float(read!(f64))));
        }
        Ok(Descriptor::Scalar(match DType::from_code(dtype)? {
            DType::F32 => Scalar::Float(read!(f32)),
            DType::F16 => Scalar::Float(read!(f16)),
            DType::BF16 => Scalar::Float(read!(bf16)),
            DType::I8 => Scalar::Int(read!(i8)),
            DType::U8 => Scalar::Int(read!(u8)),
            DType::I16 => Scalar::Int(read!(i16)),
            DType::I32 => Scalar::Int(read!(i32)),
            DType::I64 => Scalar::Int(read!(i64)),
            DType::Bool => Scalar::Bool(read!(bool)),
        }))
    })
}

/// # Safety
/// `values` points to `len` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateIntArray(values: *const i64, len: u64) -> Handle {
    // SAFETY: the caller vouches for the length.
    create("aclCreateIntArray", || Ok(Descriptor::IntArray(unsafe { array(values, len) }?.to_vec())))
}

/// # Safety
/// `values` points to `len` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateBoolArray(values: *const bool, len: u64) -> Handle {
    // SAFETY: the caller vouches for the length.
    create("aclCreateBoolArray", || Ok(Descriptor::BoolArray(unsafe { array(values, len) }?.to_vec())))
}

/// # Safety
/// `members` points to `len` handles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateTensorList(members: *const Handle, len: u64) -> Handle {
    create("aclCreateTensorList", || {
        // SAFETY: the caller vouches for the length.
        let members = unsafe { array(members, len) }?;
        members.iter().try_for_each(|&member| contents!(Tensor, member).map(drop))?;
        Ok(Descriptor::TensorList(members.to_vec()))
    })
}

fn destroy(handle: Handle) -> Result {
    match DESCRIPTORS.remove(handle)? {
        // Every member goes, even if one is already gone.
        Descriptor::TensorList(members) => members.into_iter().map(destroy).fold(Ok(()), Result::and),
        _ => Ok(()),
    }
}

macro_rules! destructors {
    ($($name:ident: $kind:ident),+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(handle: Handle) -> Status {
            release(stringify!($name), || contents!($kind, handle).and_then(|_| destroy(handle)))
        }
    )+};
}

destructors!(
    aclDestroyTensor: Tensor,
    aclDestroyScalar: Scalar,
    aclDestroyIntArray: IntArray,
    aclDestroyBoolArray: BoolArray,
    aclDestroyTensorList: TensorList
);
