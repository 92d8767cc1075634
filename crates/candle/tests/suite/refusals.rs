//! Bad input is an error that names the op and the argument.

use backfuse_candle as fused;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Tensor};

use crate::harness::{assert_refused, ids, on_each_device, values, var};

#[test]
fn dtypes_and_shapes() -> Result<()> {
    on_each_device(|device| {
        let (x, row) = (values(&[3, 8], 1, device)?, values(&[8], 2, device)?);
        assert_refused(fused::rms_norm(&x.to_dtype(DType::F64)?, &row, 1e-6), "rms_norm: `x` is f64");
        assert_refused(fused::rms_norm(&ids(&[3, 8], 5, device)?, &row, 1e-6), "rms_norm: `x` is i32");
        assert_refused(fused::rms_norm(&x, &x, 1e-6), "rms_norm: `weight`");
        assert_refused(fused::cross_entropy(&x, &row.ge(0.0)?), "cross_entropy: `target` is u8");
        assert_refused(fused::silu_mul(&x, &x.to_dtype(DType::BF16)?), "swiglu: `up`");
        let scalar = x.sum_all()?;
        assert_refused(fused::rope(&scalar, &scalar, &scalar), "rope: `q`");
        assert_refused(fused::sdpa(&scalar, &x, &x, None, false, 1.0, 1.0), "sdpa: `q`");
        assert_refused(fused::embedding(&scalar, &scalar), "embedding: `ids`");
        let heads = values(&[1, 2, 4, 16], 3, device)?;
        assert_refused(fused::rope(&heads, &x, &x), "rope: `cos`");
        Ok(())
    })
}

#[test]
fn inputs_on_two_devices() -> Result<()> {
    on_each_device(|device| {
        if !device.is_cpu() {
            let (x, row) = (values(&[3, 8], 1, device)?, values(&[8], 2, &Device::Cpu)?);
            assert_refused(fused::rms_norm(&x, &row, 1e-6), "rms_norm: `weight` is on Cpu");
        }
        Ok(())
    })
}

#[test]
fn tracked_inputs_that_get_no_gradient() -> Result<()> {
    on_each_device(|device| {
        let (x, table) = (var(&[1, 2, 4, 8], 1, device)?, var(&[4, 4], 2, device)?);
        assert_refused(fused::rope(&x, &table, &table), "rope: `cos` is tracked");
        assert_refused(fused::sdpa(&x, &x, &x, Some(&table), false, 1.0, 1.0), "sdpa: `mask` is tracked");
        assert_refused(fused::cross_entropy(&x, &x), "cross_entropy: `target` is tracked");
        // Indices may come from tracked tensors.
        fused::cross_entropy(&x, &x.argmax(3)?)?.backward().map(drop)
    })
}

#[test]
fn a_main_gradient_that_is_an_input_or_for_a_computed_table() -> Result<()> {
    on_each_device(|device| {
        let (table, ids) = (var(&[5, 8], 1, device)?, ids(&[5], 5, device)?);
        let options = Default::default();
        assert_refused(fused::embed_grad_add(&table, &ids, &table, options), "a storage of its own");
        assert_refused(fused::embedding_into(&table, &ids, &table, options), "a storage of its own");
        assert_refused(
            fused::embedding_into(&table.exp()?, &ids, &table.zeros_like()?, options),
            "a `Var` itself",
        );
        Ok(())
    })
}

#[test]
fn a_bad_index_is_an_error_at_once_or_when_the_card_is_waited_for() -> Result<()> {
    on_each_device(|device| {
        let x = var(&[2, 100], 1, device)?;
        for bad in [100, u32::MAX] {
            let target = Tensor::new(&[1, bad], device)?;
            let loss = fused::cross_entropy(&x, &target);
            if device.is_cpu() {
                assert_refused(loss, "cross_entropy: row 1 has index");
            } else {
                assert!(loss?.to_scalar::<f32>()?.is_nan());
                assert_refused(fused::synchronize(device), "cross_entropy: row 1 has index");
            }
            let rows = fused::embedding(&x, &target);
            assert_refused(rows.and(fused::synchronize(device)), "embedding: row 1 has index");
        }
        assert!(fused::cross_entropy(&x, &ids(&[2], 100, device)?)?.to_scalar::<f32>()?.is_finite());
        Ok(())
    })
}

#[test]
fn a_bad_target_stops_a_loop_that_never_asks() -> Result<()> {
    on_each_device(|device| {
        let x = var(&[2, 100], 1, device)?;
        let step = |target: u32| -> Result<f32> {
            let loss = fused::cross_entropy(&x, &Tensor::new(&[1, target], device)?)?;
            loss.backward().and_then(|_| loss.to_scalar())
        };
        assert_refused(
            [100, 1, 1].into_iter().try_for_each(|target| step(target).map(drop)),
            "row 1 has index 100",
        );
        Ok(())
    })
}

#[test]
fn saved_memory_that_an_in_place_op_has_replaced() -> Result<()> {
    struct Replace;
    impl InplaceOp1 for Replace {
        fn name(&self) -> &'static str {
            "replace"
        }
        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            *storage = storage.clone();
            Ok(())
        }
    }
    let x = var(&[3, 8], 1, &Device::Cpu)?;
    let out = fused::swiglu(&x)?;
    x.inplace_op1(&Replace)?;
    assert_refused(out.backward(), "swiglu: `packed` is changed since forward");
    Ok(())
}
