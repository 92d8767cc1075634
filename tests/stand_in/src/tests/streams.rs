use super::*;
use crate::runtime::event::*;

fn stream(rig: &Rig) -> usize {
    rig.own(aclrtDestroyStream, made(|stream| aclrtCreateStream(stream)))
}

fn event(rig: &Rig, flags: u32) -> usize {
    rig.own(aclrtDestroyEvent, made(|event| aclrtCreateEventWithFlag(event, flags)))
}

#[test]
fn work_runs_only_at_a_synchronise() {
    let rig = Rig::new();
    let (address, done, mut status) = (rig.memory(1), event(&rig, TIME_LINE), -1);
    ok(aclrtMemsetAsync(address, 1, 1, 1, rig.stream));
    ok(aclrtRecordEvent(done, rig.stream));
    ok(aclrtMemsetAsync(address, 1, 2, 1, rig.stream));
    ok(aclrtQueryEventStatus(done, Some(&mut status)));
    assert_eq!((download::<u8, 1>(address), status), ([0xff], 0));
    ok(aclrtSynchronizeEvent(done));
    ok(aclrtQueryEventStatus(done, Some(&mut status)));
    assert_eq!((download::<u8, 1>(address), status), ([1], 1));
    ok(aclrtSynchronizeDevice());
    assert_eq!(download::<u8, 1>(address), [2]);
}

#[test]
fn another_stream_runs_only_as_far_as_a_wait_needs() {
    let rig = Rig::new();
    let (source, copy, side, ready) = (rig.memory(1), rig.memory(1), stream(&rig), event(&rig, SYNC));
    let copy_on_the_side = || {
        ok(queue_copy(copy, source, DEVICE_TO_DEVICE, side));
        ok(aclrtSynchronizeStream(side));
        download::<u8, 1>(copy)
    };
    ok(aclrtMemsetAsync(source, 1, 1, 1, rig.stream));
    ok(aclrtRecordEvent(ready, rig.stream));
    ok(aclrtMemsetAsync(source, 1, 2, 1, rig.stream));
    assert_eq!(copy_on_the_side(), [0xff]);
    ok(aclrtStreamWaitEvent(side, ready));
    assert_eq!(copy_on_the_side(), [1]);
}

#[test]
fn misuse_of_streams_and_events_is_caught() {
    let rig = Rig::new();
    let (side, ready, timer) = (stream(&rig), event(&rig, SYNC), event(&rig, TIME_LINE));
    misuse(aclrtStreamWaitEvent(side, ready), "not been recorded");
    misuse(aclrtStreamWaitEvent(side, timer), "ACL_EVENT_SYNC");
    ok(aclrtRecordEvent(ready, rig.stream));
    misuse(aclrtDestroyEvent(ready), "is queued");
    misuse(aclrtDestroyStream(rig.stream), "is queued");
    ok(aclrtStreamWaitEvent(side, ready));
    ok(aclrtSynchronizeStream(rig.stream));
    misuse(aclrtDestroyEvent(ready), "is queued");
    misuse(aclrtRecordEvent(ready, rig.stream), "aclrtResetEvent");
    misuse(aclrtSynchronizeStream(ready), "not live");
    misuse(aclrtResetDevice(0), "streams 2, events 2");
}

#[test]
fn contexts_are_per_thread() {
    let rig = Rig::new();
    let (stream, context) = (rig.stream, made(|context| aclrtGetCurrentContext(context)));
    let other_thread = move || {
        assert_eq!(aclrtGetCurrentContext(Some(&mut 0)), NO_CONTEXT);
        misuse(aclrtSynchronizeStream(stream), "no current context");
        ok(aclrtSetCurrentContext(context));
        ok(aclrtSynchronizeStream(stream));
        assert_eq!(aclrtSetDevice(2), BAD_DEVICE);
    };
    std::thread::spawn(other_thread).join().unwrap();
    assert!(crate::call::aclGetRecentErrMsg().is_null());
    ok(aclrtCtxSetSysParamOpt(0, 1));
    on_second_device(|| {
        assert!(!deterministic());
        assert_eq!(aclrtSynchronizeStream(stream), OTHER_CONTEXT);
        misuse(OTHER_CONTEXT, "of device 0");
    });
    assert!(deterministic());
}

#[test]
fn threads_may_wait_for_each_others_streams() {
    let rig = Rig::new();
    let (streams, context) = ([rig.stream, stream(&rig)], made(|context| aclrtGetCurrentContext(context)));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (ours, theirs) = (streams[thread % 2], streams[1 - thread % 2]);
            scope.spawn(move || {
                ok(aclrtSetCurrentContext(context));
                for _ in 0..2000 {
                    let ready = made(|event| aclrtCreateEventWithFlag(event, SYNC));
                    ok(aclrtRecordEvent(ready, theirs));
                    ok(aclrtStreamWaitEvent(ours, ready));
                    ok(aclrtSynchronizeStream(ours));
                    ok(aclrtDestroyEvent(ready));
                }
            });
        }
    });
}
