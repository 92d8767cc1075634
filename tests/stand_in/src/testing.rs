//! A device to run unit tests on.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use parking_lot::{Mutex, MutexGuard};

use crate::call::aclGetRecentErrMsg;
use crate::control::{standInFailCall, standInTakeViolations};
use crate::error::{Error, Result, Status};
use crate::handle::Handle;
use crate::op::argument::{Argument, Uses};
use crate::op::descriptor::*;
use crate::op::{DType, Element, Out, Scalar, Tensor};
use crate::runtime::device::*;
use crate::runtime::memory::{aclrtFree, aclrtMalloc};
use crate::runtime::stream::*;

/// Runs both phases of an operator on a [`Rig`] and synchronises.
macro_rules! run {
    ($rig:expr, $($operator:ident)::+($($argument:expr),+ $(,)?)) => {{
        use $($operator)::+ as operator;
        let (mut size, mut executor, plan) = (0, 0, operator::plan);
        // SAFETY: tests pass only strings that end in NUL.
        let status = unsafe { plan($($argument,)+ Some(&mut size), Some(&mut executor)) };
        $crate::testing::outcome(status).and_then(|()| $rig.finish(operator::launch, size, executor))
    }};
}

pub(crate) use run;

pub fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the library's strings end in NUL.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// A status together with the thread's error text.
pub fn outcome(status: Status) -> Result {
    if status == 0 { Ok(()) } else { Err(Error::new(status, text(aclGetRecentErrMsg()))) }
}

#[track_caller]
pub fn ok(status: Status) {
    outcome(status).unwrap();
}

/// The handle or address that `make` returns through its pointer.
#[track_caller]
pub fn made(make: impl FnOnce(Option<&mut usize>) -> Status) -> usize {
    let mut handle = 0;
    ok(make(Some(&mut handle)));
    handle
}

type Destructor = extern "C" fn(usize) -> Status;

/// Device 0 with one stream, for one test at a time. It releases what it made, and checks for leaks.
pub struct Rig {
    pub stream: Handle,
    owned: RefCell<Vec<(Destructor, usize)>>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        ok(aclInit(std::ptr::null()));
        ok(aclrtSetDevice(0));
        let stream = made(|stream| aclrtCreateStream(stream));
        Self { stream, owned: RefCell::new(vec![(aclrtDestroyStream, stream)]), _turn }
    }

    /// Has `handle` released at the end of the test.
    #[track_caller]
    pub fn own(&self, destructor: Destructor, handle: usize) -> usize {
        assert_ne!(handle, 0, "{}", text(aclGetRecentErrMsg()));
        self.owned.borrow_mut().push((destructor, handle));
        handle
    }

    pub fn memory(&self, size: usize) -> usize {
        self.own(aclrtFree, made(|pointer| aclrtMalloc(pointer, size.max(1), 0)))
    }

    /// A dense tensor full of garbage.
    pub fn empty(&self, dtype: DType, shape: &[i64]) -> Handle {
        let strides: Vec<i64> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        self.strided(dtype, shape, &strides)
    }

    pub fn strided(&self, dtype: DType, shape: &[i64], strides: &[i64]) -> Handle {
        let stored =
            shape.iter().zip(strides).map(|(size, stride)| (size - 1).max(0) * stride).sum::<i64>() + 1;
        let base = self.memory(stored as usize * dtype.size());
        self.own(aclDestroyTensor, view(dtype, shape, strides, 0, stored, base))
    }

    pub fn tensor<T: Element>(&self, dtype: DType, shape: &[i64], values: &[T]) -> Handle {
        let tensor = self.empty(dtype, shape);
        self.write(tensor, values);
        tensor
    }

    pub fn write<T: Element>(&self, tensor: Handle, values: &[T]) {
        argument::<Out>(tensor).write(values).unwrap();
    }

    pub fn read<T: Element>(&self, tensor: Handle) -> Vec<T> {
        argument::<Tensor>(tensor).read().unwrap()
    }

    pub fn scalar(&self, value: Scalar) -> Handle {
        self.own(aclDestroyScalar, DESCRIPTORS.insert(Descriptor::Scalar(value)))
    }

    pub fn ints(&self, values: &[i64]) -> Handle {
        // SAFETY: the length is the slice's.
        self.own(aclDestroyIntArray, unsafe { aclCreateIntArray(values.as_ptr(), values.len() as u64) })
    }

    /// A list that takes over `members`.
    pub fn list(&self, members: &[Handle]) -> Handle {
        self.owned.borrow_mut().retain(|(_, handle)| !members.contains(handle));
        // SAFETY: the length is the slice's.
        self.own(aclDestroyTensorList, unsafe { aclCreateTensorList(members.as_ptr(), members.len() as u64) })
    }

    /// The second phase and a synchronise.
    pub fn finish(
        &self,
        launch: extern "C" fn(usize, u64, usize, usize) -> Status,
        size: u64,
        executor: Handle,
    ) -> Result {
        outcome(launch(self.memory(size as usize), size, executor, self.stream))?;
        outcome(aclrtSynchronizeStream(self.stream))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        standInFailCall(0);
        aclrtSynchronizeDevice();
        self.owned.take().into_iter().rev().for_each(|(destructor, handle)| _ = destructor(handle));
        aclrtResetDevice(0);
        let finalised = outcome(aclFinalize());
        standInTakeViolations();
        if !std::thread::panicking() {
            finalised.unwrap();
        }
    }
}

/// A descriptor that the test must destroy, or 0.
pub fn view(dtype: DType, shape: &[i64], strides: &[i64], offset: i64, stored: i64, base: usize) -> Handle {
    assert_eq!(shape.len(), strides.len());
    let rank = shape.len() as u64;
    // SAFETY: the lengths are the slices'.
    unsafe {
        aclCreateTensor(shape.as_ptr(), rank, dtype as i32, strides.as_ptr(), offset, 2, &stored, 1, base)
    }
}

/// The snapshot that an operator would get of a descriptor.
pub fn argument<T: Argument<Raw = Handle>>(descriptor: Handle) -> T {
    // SAFETY: a descriptor is never followed as a pointer.
    unsafe { T::take(descriptor, "tensor", &mut Uses::default()) }.unwrap()
}
