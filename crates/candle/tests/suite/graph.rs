//! How the ops behave in candle's graph.

use backfuse_candle::{self as fused, XentOptions};
use candle_core::{DType, Device, Result, Tensor, Var};

use crate::harness::{assert_close, assert_refused, ids, on_each_device, values, var, weighed};

type Op = fn(&Tensor) -> Result<Tensor>;

const SHAPE: [usize; 4] = [1, 2, 6, 64];

fn row(x: &Tensor) -> Result<Tensor> {
    values(&[64], 7, x.device())
}

fn target(x: &Tensor) -> Result<Tensor> {
    ids(&x.dims()[..3], 64, x.device())
}

/// Those whose backward reads `x`.
const SAVING: [Op; 5] = [
    |x| fused::cross_entropy(x, &target(x)?),
    |x| fused::linear_cross_entropy(x, &values(&[64, 64], 7, x.device())?, &target(x)?),
    |x| fused::rms_norm(x, &row(x)?, 1e-6),
    fused::swiglu,
    |x| fused::sdpa(x, x, x, None, true, 0.02, 1.0),
];

const OTHERS: [Op; 3] = [
    |x| fused::add_rms_norm(x, x, &row(x)?, 1e-6).map(|(normed, _)| normed),
    |x| fused::rope(x, &values(&[6, 32], 7, x.device())?, &values(&[6, 32], 8, x.device())?),
    |x| fused::embedding(&x.flatten_to(2)?, &ids(&[5 * x.dim(2)?], 12, x.device())?),
];

fn grad(loss: &Tensor, x: &Var) -> Result<Tensor> {
    Ok(loss.backward()?.remove(x).expect("a gradient"))
}

/// A card reports a change only once it is waited for.
fn backward(loss: &Tensor, device: &Device) -> Result<()> {
    loss.backward().and(fused::synchronize(device))
}

#[test]
fn a_second_backward_gives_its_own_gradient_and_leaves_the_first() -> Result<()> {
    on_each_device(|device| {
        SAVING.iter().chain(&OTHERS).try_for_each(|op| {
            let x = var(&SHAPE, 1, device)?;
            let (loss, expected) = (weighed(&op(&x)?)?, grad(&weighed(&op(&x)?)?, &x)?);
            let (first, second) = (grad(&(&loss * 2.0)?, &x)?, grad(&(&loss * 3.0)?, &x)?);
            assert_close(&first, &(&expected * 2.0)?);
            assert_close(&second, &(&expected * 3.0)?);
            Ok(())
        })
    })
}

#[test]
fn a_second_backward_after_an_in_place_scale_is_refused() -> Result<()> {
    on_each_device(|device| {
        let x = var(&SHAPE, 1, device)?;
        let loss = fused::cross_entropy_with(
            &x,
            &target(&x)?,
            XentOptions { in_place: true, ..Default::default() },
        )?;
        loss.backward()?;
        assert_refused(loss.backward(), "turn `in_place` off");
        Ok(())
    })
}

#[test]
fn a_second_derivative_is_refused() -> Result<()> {
    on_each_device(|device| {
        SAVING.iter().try_for_each(|op| {
            let x = var(&SHAPE, 1, device)?;
            assert_refused(
                grad(&weighed(&op(&x)?)?, &x)?.sqr()?.sum_all()?.backward(),
                "no second derivative",
            );
            Ok(())
        })
    })
}

#[test]
fn a_broadcast_upstream_gradient_equals_a_dense_one() -> Result<()> {
    on_each_device(|device| {
        SAVING.iter().chain(&OTHERS).try_for_each(|op| {
            let x = var(&SHAPE, 1, device)?;
            let out = op(&x)?;
            assert_close(&grad(&out.sum_all()?, &x)?, &grad(&(&out * out.ones_like()?)?.sum_all()?, &x)?);
            Ok(())
        })
    })
}

#[test]
fn setting_a_saved_var_before_backward_is_refused() -> Result<()> {
    on_each_device(|device| {
        SAVING.iter().try_for_each(|op| {
            let x = var(&SHAPE, 1, device)?;
            for input in [x.as_tensor().clone(), x.narrow(2, 1, 4)?] {
                let loss = weighed(&op(&input)?)?;
                x.set(&(x.as_tensor() + 0.25)?)?;
                assert_refused(backward(&loss, device), "changed since forward");
            }
            Ok(())
        })
    })
}

#[test]
fn overwriting_a_saved_result_is_refused() -> Result<()> {
    on_each_device(|device| {
        let x = var(&SHAPE, 1, device)?;
        let (normed, summed) = fused::add_rms_norm(&x, &x, &row(&x)?, 1e-6)?;
        summed.zero_set()?;
        assert_refused(backward(&normed, device), "changed since forward");
        Ok(())
    })
}

#[test]
fn a_write_that_backward_does_not_read_is_allowed() -> Result<()> {
    on_each_device(|device| {
        let x = var(&SHAPE, 1, device)?;
        for op in OTHERS {
            let (loss, expected) = (weighed(&op(&x)?)?, grad(&weighed(&op(&x)?)?, &x)?);
            x.set(&(x.as_tensor() + 0.25)?)?;
            assert_close(&grad(&loss, &x)?, &expected);
        }
        // A cache grows in the gaps of the view that was saved.
        let cache = values(&[1, 2, 9, 64], 2, device)?;
        let keys = cache.narrow(2, 0, 6)?;
        let out = fused::sdpa(&x, &keys, &keys, None, true, 0.02, 1.0)?;
        cache.slice_set(&values(&[1, 2, 3, 64], 3, device)?, 2, 6)?;
        backward(&out, device)
    })
}

#[test]
fn untracked_inputs_get_no_node_and_no_gradient() -> Result<()> {
    on_each_device(|device| {
        let x = values(&SHAPE, 1, device)?;
        for op in SAVING.iter().chain(&OTHERS) {
            assert!(!op(&x)?.track_op());
        }
        let weight = var(&[64], 2, device)?;
        let grads = fused::add_rms_norm(&x, &x, &weight, 1e-6)?.0.backward()?;
        assert_eq!(Vec::from_iter(grads.get_ids()), [&weight.id()]);
        Ok(())
    })
}

/// On the CPU only: on a card, candle's own backward starts with a launch of no blocks.
#[test]
fn empty_inputs_work() -> Result<()> {
    let x = Var::zeros(&[1, 2, 0, 64], DType::F32, &Device::Cpu)?;
    for op in SAVING.iter().chain(&OTHERS) {
        assert_eq!(grad(&op(&x)?, &x)?.dims(), x.dims());
    }
    Ok(())
}

#[test]
fn a_main_gradient_sums_in_f32_over_calls() -> Result<()> {
    on_each_device(|device| {
        let (table, main_grad) =
            (Var::ones((9, 8), DType::BF16, device)?, Tensor::ones((9, 8), DType::F32, device)?);
        let ids = Tensor::full(7u32, 1000, device)?;
        let rows = fused::embedding_into(&table, &ids, &main_grad, Default::default())?;
        assert!(rows.backward()?.get(&table).is_none());
        fused::embed_grad_add(&main_grad, &ids, &rows, Default::default())?;
        let expected = Tensor::new(&[1f32, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2001.0, 1.0], device)?;
        assert_close(&main_grad, &expected.unsqueeze(1)?.repeat((1, 8))?);
        Ok(())
    })
}

#[test]
fn a_long_chain_without_waiting_equals_one_that_waits() -> Result<()> {
    on_each_device(|device| {
        let (x, weight) = (var(&[512, 1024], 1, device)?, values(&[1024], 2, device)?);
        let chain = |waits: bool| {
            let mut out = x.as_tensor().clone();
            for _ in 0..20 {
                out = (fused::rms_norm(&out, &weight, 1e-6)? + x.as_tensor())?;
                waits.then(|| device.synchronize()).transpose()?;
            }
            grad(&out, &x)?.to_vec2::<f32>()
        };
        assert!(chain(false)? == chain(true)?);
        Ok(())
    })
}
