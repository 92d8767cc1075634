use super::*;
use crate::cast::aclnnCast;
use crate::op::DType::*;
use crate::op::descriptor::*;
use crate::op::executor::*;
use crate::op::{Out, Tensor};

/// The workspace size and the executor of a cast to F32.
pub fn plan_cast(input: usize, out: usize) -> (u64, usize) {
    let (mut size, mut executor) = (0, 0);
    // SAFETY: no argument is a string.
    ok(unsafe { aclnnCast::plan(input, F32 as i32, out, Some(&mut size), Some(&mut executor)) });
    (size, executor)
}

#[test]
fn bad_views_are_caught() {
    let rig = Rig::new();
    let base = rig.memory(64);
    let refused = |tensor: usize, words| misuse((tensor == 0).into(), words);
    refused(view(F32, &[2], &[1], 0, 2, base + 16), "not aligned");
    refused(view(F32, &[2], &[1], 1, 2, base), "leaves its storage");
    refused(view(F32, &[2], &[-1], 1, 2, base), "negative");
    refused(view(F32, &[2], &[1], 0, 17, base), "overrun");
    refused(view(F32, &[1; 9], &[1; 9], 0, 1, base), "rank");
    refused(view(F32, &[i64::MAX; 2], &[0; 2], 0, 1, base), "overflows");
    refused(view(F32, &[2], &[1], 0, 2, 4096), "not device memory");
    ok(aclDestroyTensor(view(F32, &[0], &[1], 0, 0, 0)));
}

#[test]
fn a_list_destroys_its_members() {
    let rig = Rig::new();
    let member = view(F32, &[1], &[1], 0, 1, rig.memory(4));
    // SAFETY: there is one member.
    let list = unsafe { aclCreateTensorList(&member, 1) };
    misuse(aclDestroyTensor(list), "not an aclTensor");
    ok(aclDestroyTensorList(list));
    misuse(aclDestroyTensor(member), "not live");
}

#[test]
fn an_executor_runs_once_unless_repeatable() {
    let rig = Rig::new();
    let (input, out) = (rig.tensor(I32, &[1], &[3]), rig.empty(F32, &[1]));
    let launch = |executor| aclnnCast::launch(0, 0, executor, rig.stream);
    let (_, executor) = plan_cast(input, out);
    ok(launch(executor));
    assert!(rig.read::<f32>(out)[0].is_nan());
    misuse(launch(executor), "executor is not live");
    misuse(aclDestroyAclOpExecutor(executor), "executor is not live");
    misuse(aclDestroyAclOpExecutor(plan_cast(input, out).1), "only a repeatable");

    let (_, executor) = plan_cast(input, out);
    ok(aclSetAclOpExecutorRepeatable(executor));
    ok(launch(executor));
    ok(launch(executor));
    ok(aclDestroyAclOpExecutor(executor));
    ok(aclrtSynchronizeStream(rig.stream));
    assert_eq!(rig.read::<f32>(out), [3.0]);
}

#[test]
fn descriptors_and_memory_must_outlive_their_use() {
    let rig = Rig::new();
    let (base, out) = (made(|pointer| aclrtMalloc(pointer, 4, 0)), rig.empty(F32, &[1]));
    let launch = |executor| aclnnCast::launch(0, 0, executor, rig.stream);
    let input = view(F32, &[1], &[1], 0, 1, base);
    let [queued, freed, destroyed] = [(); 3].map(|()| plan_cast(input, out).1);
    ok(launch(queued));
    misuse(aclrtFree(base), "while queued");
    ok(aclrtSynchronizeStream(rig.stream));
    ok(aclrtFree(base));
    misuse(launch(freed), "has been freed");
    ok(aclDestroyTensor(input));
    misuse(launch(destroyed), "between the two phases");
    // SAFETY: no argument is a string.
    let plan = || unsafe { aclnnCast::plan(out, F32 as i32, out, Some(&mut 0), Some(&mut 0)) };
    on_second_device(|| misuse(plan(), "memory of device 0"));
}

#[test]
fn the_workspace_is_checked_and_scribbled_on() {
    let rig = Rig::new();
    let (input, out) = (rig.strided(F32, &[2], &[2]), rig.empty(F32, &[2]));
    let launch = |workspace, size| aclnnCast::launch(workspace, size, plan_cast(input, out).1, rig.stream);
    let workspace = rig.memory(512);
    misuse(launch(workspace, 511), "less than 512");
    misuse(launch(0, 512), "NULL");
    misuse(launch(workspace + 32, 512), "overrun");
    upload(workspace, &[0u8]);
    ok(launch(workspace, 512));
    misuse(aclrtFree(workspace), "while queued");
    ok(aclrtSynchronizeStream(rig.stream));
    assert_eq!(download::<u8, 1>(workspace), [0xff]);
}

#[test]
fn null_arguments_and_overlapping_outputs_are_refused() {
    let rig = Rig::new();
    let status = |input, out| run!(rig, aclnnCast(input, F32 as i32, out)).map_err(|error| error.status);
    let base = rig.memory(12);
    let [low, high] = [0, 1].map(|offset| rig.own(aclDestroyTensor, view(F32, &[2], &[1], offset, 3, base)));
    assert_eq!(status(0, low), Err(NULL_ARGUMENT));
    assert_eq!(status(low, rig.strided(F32, &[2], &[0])), Err(BAD_ARGUMENT));
    assert_eq!(status(low, high), Err(BAD_ARGUMENT));
    assert_eq!(status(low, low), Ok(()));
}

#[test]
fn a_fault_sticks_to_its_device() {
    let rig = Rig::new();
    let fault = run!(rig, aclnnCast(rig.empty(Bool, &[1]), F32 as i32, rig.empty(F32, &[1]))).unwrap_err();
    assert!(fault.status == DEVICE_FAULT && fault.message.contains("BOOL byte"), "{fault:?}");
    assert_eq!(aclrtSynchronizeDevice(), DEVICE_FAULT);
    on_second_device(|| ok(aclrtSynchronizeDevice()));
}

#[test]
fn views_are_read_and_written_in_row_major_order() -> Result {
    let rig = Rig::new();
    let cube: Out = argument(rig.tensor(F16, &[2, 2, 3], &(0..12).collect::<Vec<i32>>()));
    let read = |view: &Tensor| view.read::<i32>().unwrap();
    assert_eq!(read(&cube.permute(&[2, 0, 1])), [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]);
    assert_eq!(read(&cube.permute(&[1, 0, 2])), [0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]);
    let column = cube.narrow(2, 1, 1)?.narrow(0, 1, 1)?;
    assert_eq!(read(&column.broadcast_to(&[2, 1, 2, 2])?), [7, 7, 10, 10, 7, 7, 10, 10]);
    column.write(&[-1, -2])?;
    assert_eq!(read(&cube), [0, 1, 2, 3, 4, 5, 6, -1, 8, 9, -2, 11]);
    assert!(cube.narrow(0, 2, 1).is_err());
    Ok(())
}
