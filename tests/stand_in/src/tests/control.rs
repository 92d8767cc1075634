use super::operators::plan_cast;
use super::*;
use crate::cast::aclnnCast;
use crate::op::DType::F32;
use crate::runtime::version::*;

const ONE_STREAM: &str =
    "device blocks 0, host blocks 0, streams 1, events 0, descriptors 0, executors 0, communicators 0";

#[test]
fn the_chosen_call_fails_once() {
    let _rig = Rig::new();
    let calls = standInCalls();
    standInFailCall(2);
    ok(aclrtSynchronizeDevice());
    assert_eq!(text(standInFailedCall()), "");
    let error = outcome(aclrtMalloc(Some(&mut 0), 1, 0)).unwrap_err();
    assert_eq!((error.status, &*error.message), (DRIVER, "injected failure of aclrtMalloc"));
    ok(aclrtSynchronizeDevice());
    assert_eq!((text(standInFailedCall()), standInCalls()), ("aclrtMalloc".into(), calls + 3));
    assert_eq!(text(standInLive()), ONE_STREAM);
}

#[test]
fn a_failed_release_or_launch_still_consumes() {
    let rig = Rig::new();
    let address = made(|pointer| aclrtMalloc(pointer, 1, 0));
    standInFailCall(1);
    assert_eq!(aclrtFree(address), DRIVER);
    assert_eq!(text(standInLive()), ONE_STREAM);

    let tensor = rig.empty(F32, &[1]);
    standInFailCall(2);
    assert_eq!(aclnnCast::launch(0, 0, plan_cast(tensor, tensor).1, rig.stream), DRIVER);
    assert!(text(standInLive()).contains("executors 0"));
}

#[test]
fn a_violation_fails_every_synchronise_until_taken() {
    let rig = Rig::new();
    aclrtFree(0);
    for _ in 0..2 {
        assert!(outcome(aclrtSynchronizeStream(rig.stream)).unwrap_err().message.contains("aclrtFree"));
    }
    assert!(text(standInTakeViolations()).starts_with("aclrtFree"));
    ok(aclrtSynchronizeStream(rig.stream));
}

#[test]
fn finalising_lists_leaks_and_violations() {
    let rig = Rig::new();
    assert_eq!(aclInit(std::ptr::null()), REPEATED_INIT);
    rig.memory(1);
    aclrtFree(0);
    let message = outcome(aclFinalize()).unwrap_err().message;
    let expected = "leaked device blocks 1, streams 1, devices not reset 1; earlier misuse: aclrtFree";
    assert!(message.contains(expected), "{message}");
    standInTakeViolations();
    misuse(aclrtSetDevice(0), "aclInit");
    ok(aclInit(std::ptr::null()));
}

#[test]
fn both_version_queries_answer() {
    let _rig = Rig::new();
    let mut answer = PackageVersion { version: [1; 128], parts: [[1; 64]; 4], reserved: [1; 128] };
    ok(aclsysGetCANNVersion(0, Some(&mut answer)));
    assert_eq!(answer.parts.map(|part| text(part.as_ptr().cast())), ["8", "5", "0", ""]);
    let mut version = [1; 128];
    // SAFETY: the name ends in NUL.
    ok(unsafe { aclsysGetVersionStr(c"runtime".as_ptr(), Some(&mut version)) });
    assert_eq!((text(version.as_ptr().cast()), version), ("8.5.0".into(), answer.version));
}
