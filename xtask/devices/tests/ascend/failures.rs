//! Each call into CANN fails in turn. That must give an error with CANN's message, and leak nothing. A step whose
//! result nothing reads would give no error, so this also finds launches that are wasted.

use std::collections::BTreeSet;

use backfuse::{
    Context, DType, Device, Error, Result, Tensor, Var,
    ascend::shutdown,
    shard::{Collectives, Hccl},
};
use backfuse_tests::FEATURES;

use crate::stand_in::*;

const NPU: Device = Device::Ascend(0);

/// Returns the calls that were failed.
fn fail_each_call(label: &str, work: impl Fn() -> Result<()>) -> Result<BTreeSet<String>> {
    let (ctx, mut failed) = (Context::current(NPU)?, BTreeSet::new());
    // An empty pool makes `work` allocate, and a failure to free shows at the wait after it.
    let settle = || ctx.synchronize().and(NPU.release_idle_memory()).and(ctx.synchronize());
    work().and_then(|()| settle())?;
    let before = live();
    for n in 1.. {
        fail_call(n);
        let outcome = work().and(settle());
        fail_call(0);
        let Some(call) = failed_call() else { return outcome.map(|()| failed) };
        let message = outcome.expect_err(&format!("{label} passed over a failure of {call}")).to_string();
        assert!(
            message.contains(&format!("injected failure of {call}")),
            "{label}, call {n}, {call}: {message}"
        );
        settle()?;
        assert_eq!((live(), take_violations()), (before.clone(), String::new()), "{label}, call {n}, {call}");
        assert_eq!(NPU.memory()?.live, 0);
        failed.insert(call);
    }
    unreachable!("the calls run out")
}

#[test]
fn in_every_op_and_option() {
    alone(&[], || {
        let mut failed = BTreeSet::new();
        for feature in FEATURES {
            failed
                .extend(fail_each_call(&format!("{}, {}", feature.op, feature.option), || feature.run(NPU))?);
        }
        let phases =
            backfuse_aclnn::operators::declarations().into_iter().flatten().map(|phase| phase.name());
        let unreached = Vec::from_iter(phases.filter(|&name| !failed.contains(name)));
        assert!(unreached.is_empty(), "no feature calls {unreached:?}");
        Ok(())
    });
}

#[test]
fn between_streams() {
    alone(&[], || {
        let failed = fail_each_call("streams", || {
            let made =
                Context::with_new_stream(NPU)?.scope(|| Var::from_slice(&[2.0f32], &[], NPU)?.scale(3.0))?;
            made.exp()?.log()?.item().map(|value| assert!((value - 6.0).abs() < 1e-5))
        })?;
        assert!(failed.contains("aclrtStreamWaitEvent") && failed.contains("aclrtDestroyStream"));
        Ok(())
    });
}

#[test]
fn in_collectives() {
    alone(&[], || {
        let failed = fail_each_call("collectives", || {
            let (ctx, group) = (Context::current(NPU)?, Hccl::join(NPU, &Hccl::new_id(NPU)?, 0, 1)?);
            let own = Tensor::from_slice(&[1.0f32, 2.0], &[2], NPU)?;
            let sums = group.all_reduce(&ctx, &group.all_gather(&ctx, &own)?)?;
            sums.to_f32_vec().map(|sums| assert_eq!(sums, [1.0, 2.0]))
        })?;
        assert_eq!(failed.iter().filter(|call| call.starts_with("Hccl")).count(), 5);
        Ok(())
    });
}

#[test]
fn from_start_to_shutdown() {
    const LAST: &str = "no call was left to fail";
    if !is_child() {
        let run =
            |n: u64| succeeded(again(home()).env("STAND_IN_FAIL_CALL", n.to_string()).output().unwrap());
        assert!((1..1000).find(|&n| run(n).contains(LAST)).is_some_and(|calls| calls > 20));
        return;
    }
    let work = || NPU.set_deterministic(true).and_then(|()| Var::full(&[], 2.0, DType::F32, NPU)?.item());
    let first = work();
    // Whatever failed, the device can be used afterwards.
    let outcome = first.clone().or_else(|_| work()).map(|value| assert_eq!(value, 2.0));
    assert_eq!(outcome, Ok(()));
    let outcome = first.and(shutdown());
    match failed_call().as_deref() {
        None => println!("{LAST}"),
        // There is a second way to ask.
        Some("aclsysGetVersionStr") => assert_eq!(outcome, Ok(())),
        Some(call) => {
            assert!(outcome.unwrap_err().to_string().contains(&format!("injected failure of {call}")))
        }
    }
    assert!(!live().contains(|digit: char| ('1'..='9').contains(&digit)), "{}", live());
    assert_eq!(take_violations(), "");
}

#[test]
fn running_out_of_memory_frees_the_pool_first_and_leaves_the_device_usable() {
    alone(&[("STAND_IN_MEMORY", "10000000")], || {
        let ones = |millions: usize| Var::full(&[millions, 250_000], 1.0, DType::F32, NPU);
        drop(ones(6)?);
        let held = ones(7)?;
        assert_eq!(
            ones(4).map(drop),
            Err(Error::OutOfMemory { device: "ascend:0".into(), bytes: 4_000_000 })
        );
        // The result fits, and then the workspace for a copy of the input does not.
        assert!(matches!(held.narrow(1, 0, 70_000)?.exp(), Err(Error::OutOfMemory { .. })));
        assert_eq!(held.narrow(1, 0, 2)?.sum()?.item()?, 14.0);
        Ok(())
    });
}
