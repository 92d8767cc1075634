//! The functions of the runtime, of descriptors and of HCCL.

#![expect(non_upper_case_globals, missing_docs, reason = "the vendor's names, which its documents explain")]

use std::ffi::c_void;

use super::{Declaration, Function, Library, types::*};

macro_rules! functions {
    ($($list:ident in $library:ident { $(fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty;)* })*) => {$(
        $(pub static $name: Function<unsafe extern "C" fn($($parameter: $type),*) -> $result> =
            // SAFETY: `cargo xtask check-headers` compares the prototype with the vendor's.
            unsafe { Function::new(Library::$library, stringify!($name), stringify!($name)) };)*
        pub static $list: &[&dyn Declaration] = &[$(&$name),*];
    )*};
}

functions! {
    RUNTIME in Runtime {
        fn aclInit(config_path: *const Char) -> aclError;
        fn aclFinalize() -> aclError;
        fn aclGetRecentErrMsg() -> *const Char;
        fn aclrtGetSocName() -> *const Char;
        fn aclrtGetDeviceCount(count: *mut u32) -> aclError;
        fn aclrtSetDevice(id: i32) -> aclError;
        fn aclrtResetDevice(id: i32) -> aclError;
        fn aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError;
        fn aclrtSetCurrentContext(context: aclrtContext) -> aclError;
        fn aclrtCtxSetSysParamOpt(option: aclSysParamOpt, value: i64) -> aclError;
        fn aclrtCreateStream(stream: *mut aclrtStream) -> aclError;
        fn aclrtDestroyStream(stream: aclrtStream) -> aclError;
        fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError;
        fn aclrtSynchronizeDevice() -> aclError;
        fn aclrtMalloc(address: *mut *mut c_void, size: usize, policy: aclrtMemMallocPolicy) -> aclError;
        fn aclrtFree(address: *mut c_void) -> aclError;
        fn aclrtMallocHost(address: *mut *mut c_void, size: usize) -> aclError;
        fn aclrtFreeHost(address: *mut c_void) -> aclError;
        fn aclrtMemcpy(to: *mut c_void, room: usize, from: *const c_void, count: usize, kind: aclrtMemcpyKind)
            -> aclError;
        fn aclrtMemcpyAsync(
            to: *mut c_void, room: usize, from: *const c_void, count: usize, kind: aclrtMemcpyKind, stream: aclrtStream
        ) -> aclError;
        fn aclrtMemset(to: *mut c_void, room: usize, byte: i32, count: usize) -> aclError;
        fn aclrtMemsetAsync(to: *mut c_void, room: usize, byte: i32, count: usize, stream: aclrtStream) -> aclError;
        fn aclrtCreateEventWithFlag(event: *mut aclrtEvent, flag: u32) -> aclError;
        fn aclrtDestroyEvent(event: aclrtEvent) -> aclError;
        fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
        fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError;
        fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
        fn aclrtQueryEventStatus(event: aclrtEvent, status: *mut aclrtEventRecordedStatus) -> aclError;
    }
    // Not every release has these.
    OPTIONAL in Runtime {
        fn aclrtSetSysParamOpt(option: aclSysParamOpt, value: i64) -> aclError;
        fn aclsysGetVersionStr(package: *mut Char, version: *mut Char) -> aclError;
        fn aclsysGetCANNVersion(package: aclCANNPackageName, version: *mut aclCANNPackageVersion) -> aclError;
    }
    DESCRIPTORS in Base {
        fn aclCreateTensor(
            shape: *const i64, rank: u64, dtype: aclDataType, strides: *const i64, offset: i64, format: aclFormat,
            storage_shape: *const i64, storage_rank: u64, storage: *mut c_void
        ) -> *mut aclTensor;
        fn aclCreateScalar(value: *mut c_void, dtype: aclDataType) -> *mut aclScalar;
        fn aclCreateIntArray(values: *const i64, count: u64) -> *mut aclIntArray;
        fn aclCreateBoolArray(values: *const bool, count: u64) -> *mut aclBoolArray;
        fn aclCreateTensorList(members: *const *const aclTensor, count: u64) -> *mut aclTensorList;
        fn aclDestroyTensor(tensor: *const aclTensor) -> aclError;
        fn aclDestroyScalar(scalar: *const aclScalar) -> aclError;
        fn aclDestroyIntArray(array: *const aclIntArray) -> aclError;
        fn aclDestroyBoolArray(array: *const aclBoolArray) -> aclError;
        fn aclDestroyTensorList(list: *const aclTensorList) -> aclError;
    }
    EXECUTORS in Base {
        fn aclSetAclOpExecutorRepeatable(executor: *mut aclOpExecutor) -> aclError;
        fn aclDestroyAclOpExecutor(executor: *mut aclOpExecutor) -> aclError;
    }
    HCCL in Hccl {
        fn HcclGetRootInfo(info: *mut HcclRootInfo) -> HcclResult;
        fn HcclCommInitRootInfo(ranks: u32, info: *const HcclRootInfo, rank: u32, comm: *mut HcclComm) -> HcclResult;
        fn HcclCommDestroy(comm: HcclComm) -> HcclResult;
        fn HcclAllReduce(
            own: *mut c_void, all: *mut c_void, count: u64, dtype: HcclDataType, op: HcclReduceOp, comm: HcclComm,
            stream: aclrtStream
        ) -> HcclResult;
        fn HcclAllGather(
            own: *mut c_void, all: *mut c_void, count: u64, dtype: HcclDataType, comm: HcclComm, stream: aclrtStream
        ) -> HcclResult;
        fn HcclGetErrorString(result: HcclResult) -> *const Char;
    }
}
