//! Two NPUs, many threads, and a host that does not wait.

use std::sync::Arc;

use backfuse::{
    Backend, Context, DType, Device, Error, ForeignMemory, Layout, NormOptions, Result, Tensor, Var,
    XentOptions, linear_cross_entropy, rms_norm,
    shard::{Collectives, Hccl, Sharding},
};
use backfuse_tests::{FEATURES, Threads, on_each};

use crate::stand_in::*;

const NPUS: [Device; 2] = [Device::Ascend(0), Device::Ascend(1)];

#[track_caller]
fn assert_close(got: &Tensor, expected: &[f32]) {
    let got = got.to_f32_vec().unwrap();
    assert!(
        got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{got:?}"
    );
}

fn norm_inputs(device: Device) -> Result<[Var; 2]> {
    Ok([
        Var::from_slice(&[3.0f32, 4.0], &[1, 2], device)?.trainable()?,
        Var::full(&[2], 1.0, DType::F32, device)?,
    ])
}

fn check_norm([x, weight]: &[Var; 2]) -> Result<()> {
    let y = rms_norm(x, weight, NormOptions { eps: 0.0, ..Default::default() })?;
    x.zero_grad().and_then(|()| y.sum()?.backward())?;
    assert_close(y.value(), &[0.848528, 1.131371]);
    assert_close(&x.grad().unwrap(), &[0.045255, -0.033941]);
    Ok(())
}

#[test]
fn an_op_runs_on_its_tensors_device_whichever_is_current() {
    alone(&[], || {
        let [second, first] = [norm_inputs(NPUS[1])?, norm_inputs(NPUS[0])?];
        [&second, &first, &second].into_iter().try_for_each(check_norm)?;
        let mixed = rms_norm(&second[0], &first[1], NormOptions::default());
        assert!(matches!(mixed, Err(Error::Argument { argument: "weight", .. })), "{mixed:?}");
        Ok(())
    });
}

#[test]
fn threads_share_devices_and_drop_each_others_tensors() {
    alone(&[], || {
        let inputs = (0..8).map(|thread| norm_inputs(NPUS[thread % 2])).collect::<Result<Vec<_>>>()?;
        let work = |(thread, inputs): (usize, [Var; 2])| {
            let context = if thread < 4 { Context::current } else { Context::with_new_stream };
            context(inputs[0].device())?.scope(|| (0..50).try_for_each(|_| check_norm(&inputs)))
        };
        on_each(inputs.into_iter().enumerate(), work).into_iter().collect()
    });
}

#[test]
fn no_op_waits_for_the_device() {
    alone(&[], || {
        for feature in FEATURES.iter().filter(|feature| !feature.option.contains("sharding")) {
            // The first run fills the pool.
            feature.run(NPUS[0]).and_then(|()| Context::current(NPUS[0])?.synchronize())?;
            let before = waits();
            feature.run(NPUS[0])?;
            assert_eq!(waits(), before, "{}, {}", feature.op, feature.option);
        }
        Ok(())
    });
}

#[test]
fn uploads_keep_their_order_and_a_bounded_staging_area() {
    alone(&[], || {
        let mut total = Var::full(&[], 0.0, DType::F32, NPUS[0])?;
        for value in 1..=1000 {
            total = total.add(&Var::from_slice(&[value as f32], &[], NPUS[0])?)?;
        }
        assert!(live().contains("host blocks 256,"), "{}", live());
        assert_eq!(total.item()?, 500_500.0);
        // More than one piece.
        let values = Vec::from_iter(0..9_000_001);
        assert!(Tensor::from_slice(&values, &[values.len()], NPUS[0])?.to_vec::<i32>()? == values);
        Ok(())
    });
}

#[test]
fn foreign_memory_may_start_anywhere() {
    alone(&[], || {
        let (ctx, whole) =
            (Context::current(NPUS[0])?, Tensor::from_slice(&[1.0f32, 2.0, 4.0], &[3], NPUS[0])?);
        let Backend::Ascend(stream) = ctx.backend() else { unreachable!() };
        let address = whole.narrow(0, 1, 2)?.address_on_npu(stream)? as usize;
        // SAFETY: it is the last two elements of its owner.
        let memory = unsafe { ForeignMemory::new(NPUS[0], address, 8, whole) };
        assert_eq!(
            Var::from(Tensor::from_foreign(memory, Layout::contiguous(&[2])?, DType::F32)?).sum()?.item()?,
            6.0
        );
        Ok(())
    });
}

#[test]
fn sums_repeat_once_that_is_asked_for() {
    alone(&[], || {
        let x = Var::randn(&[500, 16], 1.0, 0, DType::F32, NPUS[0])?;
        let gradient = || {
            let weight = Var::full(&[16], 1.0, DType::F32, NPUS[0])?.trainable()?;
            rms_norm(&x, &weight, NormOptions::default())?.sum()?.backward()?;
            weight.grad().unwrap().to_bytes()
        };
        assert_ne!(gradient()?, gradient()?, "the stand-in varies the order");
        NPUS[0].set_deterministic(true)?;
        assert_eq!(gradient()?, gradient()?);
        Ok(())
    });
}

#[test]
fn two_hccl_ranks_give_the_unsharded_loss() {
    alone(&[], || {
        let run = |device, (start, classes), sharding| -> Result<_> {
            let hidden = Var::randn(&[33, 16], 1.0, 0, DType::F32, device)?.trainable()?;
            let weight =
                Var::randn(&[101, 16], 0.3, 1, DType::F32, device)?.narrow(0, start, classes)?.trainable()?;
            let targets = Tensor::from_slice(&Vec::from_iter((0..33).map(|token| token * 3)), &[33], device)?;
            let options = XentOptions { sharding, label_smoothing: 0.1, ..XentOptions::default() };
            let loss = linear_cross_entropy(&hidden, &weight, &targets, options)?;
            loss.backward()?;
            [loss.value(), &hidden.grad().unwrap(), &weight.grad().unwrap()]
                .map(|result| result.to_device(Device::Cpu))
                .into_iter()
                .collect::<Result<Vec<_>>>()
        };
        let (whole, parts) = (run(Device::Cpu, (0, 101), None)?, [(0, 60), (60, 41)]);
        let ranks = on_each(Threads::group(2), |threads| {
            let (device, part) = (NPUS[threads.rank()], parts[threads.rank()]);
            run(device, part, Some(Sharding::vocabulary(Arc::new(Hccl::alongside(device, &*threads)?))))
        });
        for (results, (start, classes)) in ranks.into_iter().zip(parts) {
            for (got, expected) in
                results?.iter().zip([&whole[0], &whole[1], &whole[2].narrow(0, start, classes)?])
            {
                assert_close(got, &expected.to_f32_vec()?);
            }
        }
        Ok(())
    });
}

#[test]
fn a_first_rank_that_cannot_name_the_group_leaves_none_waiting() {
    alone(&[], || {
        let groups = Threads::group(2);
        let errors = on_each(groups.iter().zip([Device::Cpu, NPUS[1]]), |(threads, device)| {
            Hccl::alongside(device, &**threads).err().unwrap().to_string()
        });
        assert!(errors[0].contains("an Ascend NPU") && errors[1].contains("rank 0"), "{errors:?}");
        Ok(())
    });
}
