//! Bad input is an error that names the argument, and never a panic.

use backfuse::{ops::elementwise, *};
use proptest::{collection::vec, prelude::*, sample::select};

use crate::{common::*, every_op::every_op, runner};

/// The op and the argument that a refusal names.
#[track_caller]
pub fn assert_names<T>(outcome: Result<T>, expected: (&str, &str)) {
    match outcome.err() {
        Some(Error::Argument { op, argument, .. }) => assert_eq!((op, argument), expected),
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_error_names_the_op_and_the_argument() {
    on_every_device(|on| {
        let (ones, ids) = (|shape: &[usize]| on.full(shape, 1.0, DType::F32), on.ids(&[0, 1]));
        let (x, half) = (ones(&[2, 3]), on.full(&[2, 3], 1.0, DType::Bf16));
        let loss = |options| cross_entropy(&x, &ids, options);
        assert_names(on.loss(&x, &[0]), ("cross_entropy", "target"));
        let narrow_ids = on.tensor(&[0i16, 1], &[2]);
        assert_names(cross_entropy(&x, &narrow_ids, XentOptions::default()), ("cross_entropy", "target"));
        assert_names(on.loss(&ones(&[1, 0]), &[0]), ("cross_entropy", "logits"));
        assert_names(
            loss(XentOptions { loss_dtype: Some(DType::F16), ..Default::default() }),
            ("cross_entropy", "loss_dtype"),
        );
        assert_names(
            loss(XentOptions { divisor: Some(f32::NAN.into()), ..Default::default() }),
            ("cross_entropy", "divisor"),
        );
        assert_names(rms_norm(&x, &ones(&[2]), NormOptions::default()), ("rms_norm", "weight"));
        assert_names(
            rms_norm(&x, &ones(&[3]), NormOptions { eps: -1.0, ..Default::default() }),
            ("rms_norm", "eps"),
        );
        assert_names(swiglu(&x, &half), ("swiglu", "up"));
        assert_names(swiglu_packed(&x), ("swiglu", "packed"));
        assert_names(embedding(&x, x.value()), ("embedding", "ids"));
        assert_names(x.matmul(&x), ("matmul", "b"));
        assert_names(x.add(&ones(&[2])), ("add", "b"));
        assert_names(x.add(&half), ("add", "b"));
        assert_names(x.clone().trainable()?.backward(), ("backward", "self"));

        let [two_heads, three_heads, wide] =
            [[1, 2, 2, 4], [1, 3, 2, 4], [1, 1, 1, 257]].map(|shape| ones(&shape));
        assert_names(sdpa(&three_heads, &two_heads, &two_heads, SdpaOptions::default()), ("sdpa", "k"));
        assert_names(sdpa(&wide, &wide, &wide, SdpaOptions::default()), ("sdpa", "q"));
        assert_names(rope(&two_heads, &two_heads, &RopeTables::new(0..3, 4, 1e4, on.0)?), ("rope", "cos"));

        let repeated = ones(&[1]).value().broadcast_to(&[4])?;
        assert_names(elementwise::fill(&Context::current(on.0)?, &repeated, 0.0), ("fill", "out"));
        if on.0 != Device::Cpu {
            let elsewhere = On(Device::Cpu).full(&[3], 1.0, DType::F32);
            assert_names(rms_norm(&x, &elsewhere, NormOptions::default()), ("rms_norm", "weight"));
        }
        Ok(())
    });
}

#[test]
fn sizes_beyond_the_machine_are_refused_and_the_device_goes_on() {
    on_every_device(|on| {
        assert!(matches!(Var::full(&[1 << 50], 0.0, DType::F32, on.0), Err(Error::OutOfMemory { .. })));
        assert_names(Var::full(&[1 << 40, 1 << 40], 0.0, DType::F32, on.0), ("tensor", "shape"));
        let vast = on.full(&[1], 1.0, DType::F32).broadcast_to(&[1 << 50])?;
        assert!(matches!(vast.value().to_f32_vec(), Err(Error::OutOfMemory { .. })));
        let many = on.full(&[], 1.0, DType::Bf16).broadcast_to(&[1 << 30, 1, 1, 1])?;
        assert_names(sdpa(&many, &many, &many, SdpaOptions::default()), ("sdpa", "q"));
        assert_all(on.full(&[2], 1.0, DType::F32).sum()?.value(), 2.0);
        Ok(())
    });
}

/// Checks are made before the device is chosen, so the CPU stands for all. What they let through must run.
#[test]
fn no_mix_of_shapes_and_dtypes_panics() {
    let dtypes = [DType::F32, DType::F32, DType::F32, DType::F32, DType::Bf16, DType::I64];
    let tensor = (vec(select(vec![0usize, 1, 2, 2, 2, 2]), 0..=4), select(dtypes.to_vec()));
    let make = |(shape, dtype): &(Vec<usize>, DType)| {
        let zeros = vec![0; shape.iter().product::<usize>() * dtype.size()];
        let value = Var::from(Tensor::from_bytes(&zeros, shape, *dtype, Device::Cpu).unwrap());
        value.clone().trainable().unwrap_or(value)
    };
    let outcome = runner(5000).run(&(tensor.clone(), tensor, 0..5usize), |(first, second, n)| {
        let (a, b) = (&make(&first), &make(&second));
        for output in every_op(a, b, n)?.into_iter().flatten().filter(Var::requires_grad) {
            prop_assert_eq!(output.sum().and_then(|total| total.backward()), Ok(()), "{:?}", output);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
