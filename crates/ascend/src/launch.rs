//! Describing an aclnn operator's arguments, and taking it through its two phases.

use std::{ffi::c_void, ptr::null_mut};

use backfuse_core::{Layout, MAX_RANK, Result};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{
    Stream,
    checked::{Outcome, call, defer},
    raw::{Function, types::*},
};

/// Every operator's second phase: the workspace, its size, the executor and the stream.
pub type SecondPhase = unsafe extern "C" fn(*mut c_void, u64, *mut aclOpExecutor, aclrtStream) -> aclError;

/// A storage must start at a multiple of this many bytes.
const STORAGE_ALIGNMENT: u64 = 32;

/// Held during a first phase, since some operators plan their tiles in variables that all devices share.
static PLANNING: Mutex<()> = Mutex::new(());

/// A tensor on an NPU.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// Where the layout counts from. It is a multiple of the element's size.
    pub address: u64,
    /// The element type, and its size.
    pub dtype: (aclDataType, usize),
    /// Where the elements lie.
    pub layout: &'a Layout,
}

/// A number that is passed as an `aclScalar`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the types say it")]
pub enum Number {
    Float(f32),
    Integer(i64),
}

enum Descriptor {
    Tensor(*const aclTensor),
    Scalar(*const aclScalar),
    Integers(*const aclIntArray),
    Flags(*const aclBoolArray),
    /// It owns its members.
    List(*const aclTensorList),
}

/// The descriptors of one launch, which live as long as this does.
#[derive(Default)]
pub struct Descriptors(SmallVec<Descriptor, 8>);

#[expect(missing_docs, reason = "each describes its argument")]
impl Descriptors {
    /// A tensor without axes gets one, since several operators want that.
    pub fn tensor(
        &mut self,
        View { address, dtype: (dtype, size), layout }: View<'_>,
    ) -> Result<*const aclTensor> {
        let (mut shape, mut strides, rank) = ([1; MAX_RANK], [1; MAX_RANK], layout.shape().len().max(1));
        for (axis, (len, stride)) in layout.axes().enumerate() {
            (shape[axis], strides[axis]) = (len as i64, stride as i64);
        }
        // Only another library's memory can start off the alignment, within an allocation that is on it.
        let lead = address % STORAGE_ALIGNMENT;
        let offset = if layout.span() == 0 { 0 } else { (layout.offset() + lead as usize / size) as i64 };
        let (storage, len) = ((address - lead) as *mut c_void, offset + layout.span() as i64);
        let (shape, strides) = (shape.as_ptr(), strides.as_ptr());
        // SAFETY: it copies as many lengths and strides as it is told.
        unsafe {
            call!(aclCreateTensor(
                shape,
                rank as u64,
                dtype,
                strides,
                offset,
                ACL_FORMAT_ND,
                &len,
                1,
                storage
            ))
        }
        .inspect(|&tensor| self.0.push(Descriptor::Tensor(tensor)))
    }

    pub fn list_of_one(&mut self, member: View<'_>) -> Result<*const aclTensorList> {
        let member = self.tensor(member)?;
        // SAFETY: it reads one live descriptor, and takes it over.
        unsafe { call!(aclCreateTensorList(&member, 1)) }.inspect(|&list| {
            // `Descriptor` has no `Drop`, so this only forgets the member.
            self.0.pop();
            self.0.push(Descriptor::List(list));
        })
    }

    pub fn scalar(&mut self, mut number: Number) -> Result<*const aclScalar> {
        let (value, dtype) = match &mut number {
            Number::Float(value) => (std::ptr::from_mut(value).cast(), ACL_FLOAT),
            Number::Integer(value) => (std::ptr::from_mut(value).cast(), ACL_INT64),
        };
        // SAFETY: it copies one value of this dtype.
        unsafe { call!(aclCreateScalar(value, dtype)) }
            .inspect(|&scalar| self.0.push(Descriptor::Scalar(scalar)))
    }

    pub fn integers(&mut self, values: &[i64]) -> Result<*const aclIntArray> {
        // SAFETY: it copies the slice.
        unsafe { call!(aclCreateIntArray(values.as_ptr(), values.len() as u64)) }
            .inspect(|&array| self.0.push(Descriptor::Integers(array)))
    }

    pub fn flags(&mut self, values: &[bool]) -> Result<*const aclBoolArray> {
        // SAFETY: it copies the slice.
        unsafe { call!(aclCreateBoolArray(values.as_ptr(), values.len() as u64)) }
            .inspect(|&array| self.0.push(Descriptor::Flags(array)))
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        for descriptor in self.0.drain(..) {
            // SAFETY: each is ours, and the launch is over.
            defer(unsafe {
                match descriptor {
                    Descriptor::Tensor(tensor) => call!(aclDestroyTensor(tensor)),
                    Descriptor::Scalar(scalar) => call!(aclDestroyScalar(scalar)),
                    Descriptor::Integers(array) => call!(aclDestroyIntArray(array)),
                    Descriptor::Flags(array) => call!(aclDestroyBoolArray(array)),
                    Descriptor::List(list) => call!(aclDestroyTensorList(list)),
                }
            });
        }
    }
}

/// Where a first phase writes the workspace's size and the executor.
pub type Plan = (*mut u64, *mut *mut aclOpExecutor);

impl Stream {
    /// Queues an operator. `first` describes its arguments and calls its first phase, whose name this is.
    /// `allocate` gives a workspace: its owner, and its address.
    ///
    /// # Safety
    /// `first` must call the first phase that belongs to `second`. The workspace and the tensors must be on
    /// this NPU, and not be reused ahead of this stream's order. Indices in them must be in range.
    pub unsafe fn launch<Workspace>(
        &self,
        (name, first): (&'static str, impl FnOnce(&mut Descriptors, Plan) -> Result<aclError>),
        second: &Function<SecondPhase>,
        allocate: impl FnOnce(usize) -> Result<(Workspace, u64)>,
    ) -> Result<()> {
        let (run, _turn, _in_use) = (second.get()?, self.launching.lock(), self.npu().context.bind()?);
        let (mut descriptors, mut size, mut executor) = (Descriptors::default(), 0, null_mut());
        let planning = PLANNING.lock();
        first(&mut descriptors, (&mut size, &mut executor))?.check(name)?;
        drop(planning);
        // The vendor documents destroying an executor only once it has been made repeatable.
        // SAFETY: the executor is ours until its second phase.
        let abandon = |_: &_| unsafe {
            defer(
                call!(aclSetAclOpExecutorRepeatable(executor))
                    .and_then(|()| call!(aclDestroyAclOpExecutor(executor))),
            )
        };
        let workspace = (size > 0).then(|| allocate(size as usize)).transpose().inspect_err(abandon)?;
        let address = workspace.as_ref().map_or(0, |(_, address)| *address);
        // SAFETY: the caller's promise. The descriptors are still alive, and the executor is not used again.
        unsafe { run(address as *mut c_void, size, executor, self.raw()) }.check(second.name)
    }
}
