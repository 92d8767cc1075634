//! Attention's known faults, and its refusals.

use backfuse::{DType, Dropout, Masking, Result, SdpaOptions, Sequences, Tensor, Var, sdpa, sdpa_with};

use crate::{
    bad_arguments::assert_names,
    common::{On, assert_close, on_every_device},
};

/// The output, and the gradients of its sum.
fn results([q, k, v]: [&Var; 3], masking: Masking<'_>, options: SdpaOptions) -> Result<[Tensor; 4]> {
    let [q, k, v] = [q, k, v].map(|input| input.detach().trainable());
    let (q, k, v) = (q?, k?, v?);
    let out = sdpa_with(&q, &k, &v, masking, options)?;
    out.sum()?.backward()?;
    let [q, k, v] = [q, k, v].map(|input| input.grad().expect("each input has a gradient"));
    Ok([out.value().clone(), q, k, v])
}

fn masked(mask: &Tensor) -> Masking<'_> {
    Masking { mask: Some(mask), ..Default::default() }
}

fn random(on: On, shape: &[usize], dtype: DType) -> [Var; 3] {
    [0, 1, 2].map(|seed| Var::randn(shape, 1.0, seed, dtype, on.0).unwrap())
}

#[test]
fn a_hidden_row_gives_zeros_and_a_row_of_huge_finite_biases_does_not() {
    on_every_device(|on| {
        let (hidden, shape) = (f32::NEG_INFINITY, [2, 2]);
        let masks = [
            (Tensor::from_bools(&[true, true, false, false], &shape, on.0)?, 0.0),
            (Tensor::from_slice(&[0.0, 0.0, hidden, hidden], &shape, on.0)?, 0.0),
            (Tensor::from_slice(&[0.0, 0.0, f32::MIN, f32::MIN], &shape, on.0)?, 1.0),
            (Tensor::from_slice(&[0.0, 0.0, -1e9f32, -1e9], &shape, on.0)?, 1.0),
        ];
        for dtype in DType::FLOATS {
            let (zeros, v) =
                (on.full(&[1, 1, 2, 1], 0.0, dtype), on.leaf_as(dtype, &[1.0, 3.0], &[1, 1, 2, 1]));
            for (mask, second_row) in &masks {
                let [out, q, k, v] = results([&zeros, &zeros, &v], masked(mask), SdpaOptions::default())?;
                assert_close(&out, &[2.0, 2.0 * second_row]);
                assert_close(&v, &[0.5 + 0.5 * second_row; 2]);
                assert_close(&q, &[0.0; 2]);
                assert_close(&k, &[0.0; 2]);
            }
        }
        Ok(())
    });
}

#[test]
fn hidden_leading_tiles_change_nothing() {
    on_every_device(|on| {
        let [q, k, v] = random(on, &[1, 2, 441, 16], DType::F32);
        let mask = Tensor::from_bools(&Vec::from_iter((0..441).map(|key| key >= 128)), &[441], on.0)?;
        let all = results([&q, &k, &v], masked(&mask), SdpaOptions::default())?;
        let rest = results(
            [&q, &k.narrow(2, 128, 313)?, &v.narrow(2, 128, 313)?],
            Masking::default(),
            SdpaOptions::default(),
        )?;
        for (all, rest) in all.iter().zip(rest) {
            let skipped = 441 - rest.shape()[2];
            let pairs =
                all.narrow(2, skipped, 441 - skipped)?.to_f32_vec()?.into_iter().zip(rest.to_f32_vec()?);
            pairs.for_each(|(got, expected)| assert!((got - expected).abs() < 2e-5, "{got} for {expected}"));
            assert!(all.narrow(2, 0, skipped)?.to_f32_vec()?.iter().all(|&grad| grad == 0.0));
        }
        Ok(())
    });
}

#[test]
fn tokens_past_the_last_sequence_get_zeros_whatever_they_hold() {
    on_every_device(|on| {
        let sequences = Sequences::new(&[0, 0, 3, 6], on.0)?;
        for dtype in DType::FLOATS {
            let x = on.leaf_as(dtype, &[1.0, 1.0, 1.0, 2.0, 2.0, 2.0, f32::NAN, f32::NAN], &[1, 1, 8, 1]);
            let masking = Masking { sequences: Some(&sequences), ..Default::default() };
            let [out, grads @ ..] = results([&x; 3], masking, SdpaOptions::default())?;
            assert_close(&out, &[1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 0.0, 0.0]);
            for grad in grads.map(|grad| grad.to_f32_vec().unwrap()) {
                assert!(grad.iter().all(|grad| grad.is_finite()) && grad[6..] == [0.0; 2], "{grad:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn huge_scores_give_the_mean_of_equal_keys() {
    on_every_device(|on| {
        let (huge, v) =
            (on.full(&[1, 1, 64, 24], 30_000.0, DType::Bf16), on.full(&[1, 1, 64, 24], 2.0, DType::Bf16));
        assert_close(sdpa(&huge, &huge, &v, SdpaOptions::default())?.value(), &[2.0; 64 * 24]);
        Ok(())
    });
}

#[test]
fn a_head_that_is_split_among_threads_keeps_its_bits() {
    let inputs = random(On(backfuse::Device::Cpu), &[1, 1, 1000, 24], DType::Bf16);
    for window in [None, Some(backfuse::Window { before: 333, after: 100 })] {
        let options = SdpaOptions { window, ..Default::default() };
        let bits = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| {
                results(inputs.each_ref(), Masking::default(), options)
                    .unwrap()
                    .map(|it| it.to_bytes().unwrap())
            })
        };
        assert!(bits(1) == bits(2) && bits(1) == bits(7));
    }
}

#[test]
fn an_offset_on_the_device_moves_dropouts_seed() {
    on_every_device(|on| {
        let (inputs, offset) =
            (random(on, &[1, 2, 40, 16], DType::F32), Tensor::from_slice(&[-3i64], &[], on.0)?);
        let bits = |seed, seed_offset| {
            let options =
                SdpaOptions { dropout: Some(Dropout { probability: 0.5, seed }), ..Default::default() };
            let results = results(inputs.each_ref(), Masking { seed_offset, ..Masking::default() }, options)?;
            results.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>()
        };
        assert!(bits(10, Some(&offset))? == bits(7, None)? && bits(10, None)? != bits(7, None)?);
        assert_names(bits(10, Some(inputs[0].value())), ("sdpa", "seed_offset"));
        Ok(())
    });
}

#[test]
fn bad_masks_sequences_and_options_are_named() {
    on_every_device(|on| {
        let ([x, ..], plain) = (random(on, &[1, 2, 4, 8], DType::F32), SdpaOptions::default());
        let attend = |masking, options| sdpa_with(&x, &x, &x, masking, options);
        let (ids, narrow) = (on.ids(&[1; 4]), Tensor::from_bools(&[true; 3], &[3], on.0)?);
        assert_names(attend(masked(&ids), plain), ("sdpa", "mask"));
        assert_names(attend(masked(&narrow), plain), ("sdpa", "mask"));
        let long = Sequences::new(&[0, 5], on.0)?;
        assert_names(attend(Masking { sequences: Some(&long), ..Masking::default() }, plain), ("sdpa", "q"));
        for offsets in [&[][..], &[1, 2], &[0, 3, 2], &[0, 1 << 30]] {
            assert_names(Sequences::new(offsets, on.0), ("sequences", "query_offsets"));
        }
        assert_names(Sequences::with_keys(&[0, 1], &[0], on.0), ("sequences", "key_offsets"));
        for bad in [-0.5, f32::NAN, f32::INFINITY] {
            let dropout = Some(Dropout { probability: bad, seed: 0 });
            assert_names(attend(Masking::default(), SdpaOptions { dropout, ..plain }), ("sdpa", "dropout"));
            assert_names(
                attend(Masking::default(), SdpaOptions { softcap: Some(bad), ..plain }),
                ("sdpa", "softcap"),
            );
        }
        Ok(())
    });
}
