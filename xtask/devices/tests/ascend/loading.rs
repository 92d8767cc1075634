//! What is missing disables only what needs it, and says so.

use backfuse::{
    Context, DType, Device, Error, NormOptions, RouteOptions, Var,
    ascend::{findings, shutdown, usage},
    rms_norm, route,
    shard::Hccl,
};

use crate::stand_in::*;

const NPU: Device = Device::Ascend(0);

#[track_caller]
fn assert_unavailable<T>(outcome: backfuse::Result<T>, words: &[&str]) {
    let error = outcome.err().expect("a refusal");
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn an_npu_comes_first() {
    alone(&[], || {
        assert_eq!(Device::auto()?, NPU);
        assert!(Device::all()?.ends_with(&[NPU, Device::Ascend(1)]));
        assert_eq!(NPU.describe()?, "Ascend910B4 stand-in, CANN 8.5.0");
        assert_unavailable(Device::Ascend(2).describe(), &["ascend:2", "2 NPUs"]);
        Ok(())
    });
}

#[test]
fn without_the_runtime_the_error_says_what_was_tried_and_what_to_do() {
    alone_without(&["libascendcl.so"], &[], &[], || {
        assert_unavailable(NPU.describe(), &["libascendcl.so", "libacl_rt.so", "set_env.sh"]);
        Ok(())
    });
}

#[test]
fn without_any_operators_an_npu_is_an_error_and_no_quiet_cpu_run() {
    let operators = ["libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so", "libopapi_legacy.so"];
    alone_without(&operators, &[], &[], || {
        assert_unavailable(Device::auto(), &["libopapi_nn.so", "libopapi.so", "with its operators"]);
        Ok(())
    });
}

#[test]
fn an_old_cann_is_refused_by_its_version() {
    alone(&[("STAND_IN_VERSION", "8.3.RC1")], || {
        assert_unavailable(NPU.describe(), &["8.3.RC1", "8.5 or later"]);
        Ok(())
    });
}

#[test]
fn a_missing_library_or_symbol_disables_only_what_needs_it() {
    let symbols =
        ["aclnnSort", "aclnnRmsNormGradGetWorkspaceSize", "aclrtSetSysParamOpt", "aclsysGetVersionStr"];
    alone_without(&["libhccl.so"], &symbols, &[], || {
        assert!(NPU.describe()?.ends_with("8.5.0"));
        NPU.set_deterministic(true)?;
        let x = Var::from_slice(&[3.0f32, -3.0], &[1, 2], NPU)?;
        assert_unavailable(Hccl::new_id(NPU), &["HCCL", "libhccl.so"]);
        assert_unavailable(route(&x, RouteOptions::top(1)), &["aclnnSort"]);
        let (normed, usage) =
            usage::watch(|| rms_norm(&x, None, NormOptions { eps: 0.0, ..Default::default() }));
        assert_eq!((normed?.value().to_f32_vec()?, usage.fused.len()), (vec![1.0, -1.0], 0));

        let findings = findings().join("\n");
        assert!(
            findings.contains("libopapi_nn.so: loaded") && findings.contains("libhccl.so: cannot open"),
            "{findings}"
        );
        assert!(findings.ends_with("missing operators: aclnnSort, aclnnRmsNormGrad"), "{findings}");
        Ok(())
    });
}

#[test]
fn a_runtime_that_another_library_started_is_left_running() {
    alone(&[], || {
        start_runtime();
        assert_eq!(Var::full(&[], 2.0, DType::F32, NPU)?.item()?, 2.0);
        shutdown()?;
        assert_eq!(end_runtime(), 0);
        Ok(())
    });
}

#[test]
fn after_shutdown_use_is_an_error_and_a_drop_is_harmless() {
    alone(&[], || {
        let (kept, ctx) = (Var::full(&[], 2.0, DType::F32, NPU)?, Context::current(NPU)?);
        assert!(shutdown().is_err(), "the stand-in reports what is still held");
        assert_unavailable(kept.item(), &["shut down"]);
        assert_unavailable(ctx.synchronize(), &["shut down"]);
        Ok(())
    });
}
