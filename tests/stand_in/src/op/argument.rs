//! Turning the C arguments of an operator into checked, owned values.

use std::ffi::CStr;

use super::descriptor::contents;
use super::{DType, Out, Scalar, Tensor};
use crate::error::{Error, NULL_ARGUMENT, Result, require};
use crate::handle::Handle;

/// Everything that an operator's arguments refer to.
#[derive(Default)]
pub struct Uses {
    pub descriptors: Vec<Handle>,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
}

impl Uses {
    fn note(&mut self, name: &str, handle: Handle) -> Result<Handle> {
        self.descriptors.push(non_null(name, handle)?);
        Ok(handle)
    }
}

fn non_null(name: &str, pointer: usize) -> Result<usize> {
    if pointer == 0 { Err(Error::new(NULL_ARGUMENT, format!("{name} is NULL"))) } else { Ok(pointer) }
}

pub trait Argument: Sized {
    /// What C passes.
    type Raw;

    /// # Safety
    /// A string is NULL or ends in NUL. Nothing else is followed as a pointer.
    unsafe fn take(raw: Self::Raw, name: &'static str, uses: &mut Uses) -> Result<Self>;
}

macro_rules! arguments {
    ($($type:ty = $c_type:ty, |$raw:pat_param, $name:pat_param, $uses:pat_param| $take:expr;)+) => {$(
        impl Argument for $type {
            type Raw = $c_type;

            unsafe fn take($raw: $c_type, $name: &'static str, $uses: &mut Uses) -> Result<Self> {
                $take
            }
        }
    )+};
    ($($plain:ty),+) => {
        arguments!($($plain = $plain, |raw, _, _| Ok(raw);)+);
    };
}

arguments!(bool, i8, i32, i64, u64, f32, f64);
arguments! {
    DType = i32, |code, _, _| DType::from_code(code);
    Tensor = Handle, |handle, name, uses| input(handle, name, uses);
    Out = Handle, |handle, name, uses| output(handle, name, uses);
    Scalar = Handle, |handle, name, uses| contents!(Scalar, uses.note(name, handle)?);
    Vec<i64> = Handle, |handle, name, uses| contents!(IntArray, uses.note(name, handle)?);
    Vec<bool> = Handle, |handle, name, uses| contents!(BoolArray, uses.note(name, handle)?);
    Vec<Tensor> = Handle, |handle, name, uses| list(handle, name, uses, input);
    Vec<Out> = Handle, |handle, name, uses| list(handle, name, uses, output);
}

impl Argument for String {
    type Raw = usize;

    unsafe fn take(pointer: usize, name: &'static str, _: &mut Uses) -> Result<Self> {
        // SAFETY: the caller vouches for the NUL.
        Ok(unsafe { CStr::from_ptr(non_null(name, pointer)? as _) }.to_string_lossy().into_owned())
    }
}

impl<T: Argument<Raw = usize>> Argument for Option<T> {
    type Raw = usize;

    unsafe fn take(pointer: usize, name: &'static str, uses: &mut Uses) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        (pointer != 0).then(|| unsafe { T::take(pointer, name, uses) }).transpose()
    }
}

fn input(handle: Handle, name: &'static str, uses: &mut Uses) -> Result<Tensor> {
    let tensor = contents!(Tensor, uses.note(name, handle)?)?.named(name);
    uses.inputs.push(tensor.clone());
    Ok(tensor)
}

fn output(handle: Handle, name: &'static str, uses: &mut Uses) -> Result<Out> {
    let tensor = contents!(Tensor, uses.note(name, handle)?)?.named(name);
    let distinct = tensor.is_contiguous() || !tensor.has_overlapping_elements();
    require!(
        distinct,
        "elements of {name} overlap: shape {:?}, strides {:?}",
        tensor.shape(),
        tensor.strides()
    );
    uses.outputs.push(tensor.clone());
    Ok(Out(tensor))
}

fn list<T>(
    handle: Handle,
    name: &'static str,
    uses: &mut Uses,
    take: fn(Handle, &'static str, &mut Uses) -> Result<T>,
) -> Result<Vec<T>> {
    let members = contents!(TensorList, uses.note(name, handle)?)?;
    members.into_iter().map(|member| take(member, name, uses)).collect()
}
