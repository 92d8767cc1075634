//! The loss family on values worked out by formula.

use backfuse::{
    BackwardOptions, Chunking, Context, DType, Error, Head, LogProbOptions, Reduction, Result, Returns, Var,
    XentOptions, cross_entropy, cross_entropy_with, linear_cross_entropy, linear_log_probs,
    ops::{elementwise, xent::backward_from_softmax},
};

use crate::common::*;

const EVERYTHING: Returns =
    Returns { z_loss: true, token_accuracy: true, predicted_tokens: true, softmax: true };
const ONCE: BackwardOptions = BackwardOptions { retain_graph: false };
const IDENTITY: [f32; 4] = [1.0, 0.0, 0.0, 1.0];
const MASKED: f32 = f32::NEG_INFINITY;

/// In one chunk, in several, and recomputed.
fn chunkings(most_tokens: usize) -> [Chunking; 3] {
    [(None, false), (Some(most_tokens), false), (Some(most_tokens), true)]
        .map(|(most_tokens, recompute)| Chunking { most_tokens, recompute, ..Chunking::default() })
}

fn reduced_by(reduction: Reduction) -> XentOptions {
    XentOptions { reduction, ..XentOptions::default() }
}

#[test]
fn every_option_at_once_gives_the_check_values() {
    on_every_device(|on| {
        let weight = Some(on.tensor(&[0.5f32, 1.0, 2.0], &[3]));
        let loaded = XentOptions {
            weight,
            label_smoothing: 0.1,
            lse_square_scale: 0.01,
            softcap: Some(4.0),
            ..Default::default()
        };
        let cases = [
            (
                XentOptions::default(),
                [0.324_458_6, 0.0],
                [[0.045_015_3, 0.122_364_2, -0.167_379_5], [-0.107_201_5, 0.019_556_3, 0.087_645_2]],
            ),
            (
                loaded,
                [0.637_408_6, 0.069_921_3],
                [[0.085_740_5, 0.173_028_3, -0.167_313], [0.001_115_7, -0.002_080_5, 0.021_700_3]],
            ),
        ];
        for (options, [loss, z_loss], [first, last]) in cases {
            let leaf = || on.leaf(&[1.0, 2.0, 3.0, 0.0, 0.0, 0.0, 2.0, -1.0, 0.5], &[3, 3]);
            let (logits, hidden, target) = (leaf(), leaf(), on.ids(&[2, -100, 0]));
            let (plain, extras) = cross_entropy_with(&logits, &target, options.clone(), EVERYTHING)?;
            let identity = on.leaf(&[1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0], &[3, 3]);
            for (got, input) in
                [(plain, logits), (linear_cross_entropy(&hidden, &identity, &target, options)?, hidden)]
            {
                got.backward()?;
                assert_close(got.value(), &[loss]);
                assert_close(&grad(&input), &[first, [0.0; 3], last].concat());
            }
            assert_close(&extras.z_loss.unwrap(), &[z_loss]);
            assert_all(&extras.token_accuracy.unwrap(), 1.0);
            assert_eq!(extras.predicted_tokens.unwrap().to_vec::<i64>()?, [2, -1, 0]);
            assert_close(&extras.softmax.unwrap().narrow(0, 1, 1)?, &[1.0 / 3.0; 3]);
        }
        Ok(())
    });
}

#[test]
fn nothing_to_average_gives_zeros() {
    on_every_device(|on| {
        for (targets, accuracy) in [([-100, -100], 0.0), ([0, -100], 1.0)] {
            let (logits, weight) =
                (on.leaf(&[2.0, 1.0, f32::NAN, 4.0], &[2, 2]), Some(on.tensor(&[0.0f32, 1.0], &[2])));
            let (loss, extras) = cross_entropy_with(
                &logits,
                &on.ids(&targets),
                XentOptions { weight, ..Default::default() },
                EVERYTHING,
            )?;
            loss.backward()?;
            assert_all(loss.value(), 0.0);
            assert_all(&grad(&logits), 0.0);
            assert_all(&extras.token_accuracy.unwrap(), accuracy);
        }
        let (hidden, weight) = (on.leaf(&[1.0; 4], &[2, 2]), on.leaf(&IDENTITY, &[2, 2]));
        let loss = linear_cross_entropy(&hidden, &weight, &on.ids(&[-100; 2]), XentOptions::default())?;
        loss.backward()?;
        [loss.value(), &grad(&hidden), &grad(&weight)].into_iter().for_each(|zeros| assert_all(zeros, 0.0));
        Ok(())
    });
}

#[test]
fn a_tie_goes_to_the_lowest_class_also_after_the_cap() {
    on_every_device(|on| {
        let mut values = vec![0.0; 40_003];
        (values[1500], values[1501], values[39_000], values[40_002]) = (100.0, 200.0, 200.0, 200.0);
        for (softcap, expected) in [(None, 1501), (Some(1.0), 1500)] {
            for (dtype, target) in [(DType::F32, 39_000), (DType::Bf16, 1501)] {
                let (logits, options) = (
                    on.leaf_as(dtype, &values, &[1, values.len()]),
                    XentOptions { softcap, ..Default::default() },
                );
                let (_, extras) = cross_entropy_with(&logits, &on.ids(&[target]), options, EVERYTHING)?;
                assert_eq!(extras.predicted_tokens.unwrap().to_vec::<i64>()?, [expected]);
            }
        }
        Ok(())
    });
}

#[test]
fn masked_classes_and_confident_rows_survive_the_options() {
    on_every_device(|on| {
        let mut row = vec![MASKED; 3001];
        row[2000..2002].copy_from_slice(&[30.0, 0.0]);
        let run = |target, options| -> Result<_> {
            let logits = on.leaf(&row, &[1, row.len()]);
            let (loss, extras) = cross_entropy_with(
                &logits,
                target,
                options,
                Returns { softmax: true, ..Returns::default() },
            )?;
            loss.backward()?;
            assert!(
                grad(&logits)
                    .to_f32_vec()?
                    .iter()
                    .chain(&extras.softmax.unwrap().to_f32_vec()?)
                    .all(|value| value.is_finite())
            );
            Ok((loss.item()?, grad(&logits).narrow(1, 1999, 3)?))
        };
        let (hard, weight) = (on.ids(&[2000]), Some(on.full(&[row.len()], 2.0, DType::Bf16).value().clone()));
        let (loss, gradient) = run(&hard, XentOptions { weight, ..reduced_by(Reduction::Sum) })?;
        assert!((loss / 1.8715e-13 - 1.0).abs() < 1e-3, "{loss}");
        assert_within(&gradient, &[0.0, -1.8715e-13, 1.8715e-13], |value| 1e-3 * value.abs());
        // Smoothing gives the masked classes a share, which no logit can meet; a cap lifts them to -5.
        assert_eq!(run(&hard, XentOptions { label_smoothing: 0.1, ..Default::default() })?.0, f32::INFINITY);
        let capped = run(&hard, XentOptions { softcap: Some(5.0), ..Default::default() })?.0;
        assert!((capped - 0.133_559).abs() < 1e-4, "{capped}");
        let soft = on.tensor(
            &Vec::from_iter(row.iter().map(|&logit| if logit == MASKED { 0.0f32 } else { 0.5 })),
            &[1, row.len()],
        );
        let (loss, gradient) = run(&soft, XentOptions::default())?;
        assert_eq!(loss, 15.0);
        assert_close(&gradient, &[0.0, 0.5, -0.5]);

        let (hidden, bias) = (on.leaf(&[0.0; 2], &[1, 2]), on.leaf(&[0.0, MASKED, 0.0], &[3]));
        let head = Head {
            weight: &on.leaf(&[1.0, 0.0, 0.0, 0.0, 0.0, 0.0], &[3, 2]),
            bias: Some(&bias),
            chunking: Chunking::default(),
        };
        let (log_probs, entropy) = linear_log_probs(
            &hidden,
            head,
            &on.ids(&[0]),
            LogProbOptions { temperature: 0.5, ..Default::default() },
        )?;
        log_probs.add(&entropy)?.backward()?;
        assert_close(entropy.value(), &[2f32.ln()]);
        assert_close(&grad(&bias), &[1.0, 0.0, -1.0]);
        Ok(())
    });
}

#[test]
fn a_backward_from_the_softmax_rounds_once() {
    on_every_device(|on| {
        let (logits, targets, upstream) =
            (on.randn(&[3, 1001], 0, DType::Bf16), [1000, -100, 0], [0.3f32, f32::NAN, -1.7]);
        let options = XentOptions { loss_dtype: Some(DType::F32), ..reduced_by(Reduction::None) };
        let softmax = cross_entropy_with(&logits, &on.ids(&targets), options, EVERYTHING)?.1.softmax.unwrap();
        let got = backward_from_softmax(
            &Context::current(on.0)?,
            &softmax,
            &on.ids(&targets),
            &on.tensor(&upstream, &[3]),
            -100,
            DType::Bf16,
        )?;
        let expected =
            softmax.to_vec::<f32>()?.into_iter().enumerate().map(|(at, p)| match targets[at / 1001] {
                -100 => 0.0,
                target => {
                    DType::Bf16.round((p - f32::from(at % 1001 == target as usize)) * upstream[at / 1001])
                }
            });
        assert_eq!((got.dtype(), got.to_f32_vec()?), (DType::Bf16, expected.collect()));
        Ok(())
    });
}

#[test]
fn the_fused_loss_serves_a_second_backward_and_guards_its_inputs() {
    on_every_device(|on| {
        for chunking in chunkings(1) {
            let (hidden, weight) = (on.leaf(&[1.0; 4], &[2, 2]), on.leaf(&IDENTITY, &[2, 2]));
            let loss = linear_cross_entropy(
                &hidden,
                Head { chunking, ..Head::from(&weight) },
                &on.ids(&[0; 2]),
                XentOptions::default(),
            )?;
            let retain = BackwardOptions { retain_graph: true };
            loss.backward_with(&on.tensor(&[2.0f32], &[]), retain)?;
            let first = grad(&weight);
            loss.backward_with(&on.tensor(&[3.0f32], &[]), retain)?;
            assert_close(loss.value(), &[2f32.ln()]);
            assert_close(&first, &[-1.0, -1.0, 1.0, 1.0]);
            assert_close(&grad(&hidden), &[-1.25, 1.25, -1.25, 1.25]);
            assert_close(&grad(&weight), &[-2.5, -2.5, 2.5, 2.5]);
            elementwise::fill(&Context::current(on.0)?, weight.value(), 0.0)?;
            assert!(matches!(loss.backward(), Err(Error::Modified { op: "linear_cross_entropy", .. })));
        }
        Ok(())
    });
}

#[test]
fn a_kept_chunk_gives_the_bits_of_a_recomputed_one() {
    on_every_device(|on| {
        let (target, upstream) = (on.ids(&Vec::from_iter(0..11)), on.randn(&[11], 2, DType::F32));
        let gradients = |chunking| {
            let [hidden, weight] =
                [11, 40].map(|rows| on.randn(&[rows, 8], rows as u64, DType::F32).trainable().unwrap());
            let head = Head { chunking, ..Head::from(&weight) };
            linear_cross_entropy(&hidden, head, &target, reduced_by(Reduction::None))?
                .backward_with(upstream.value(), ONCE)?;
            Result::<_>::Ok([grad(&hidden), grad(&weight)])
        };
        let [_, kept, recomputed] = chunkings(4).map(gradients);
        kept?.iter().zip(&recomputed?).for_each(|(kept, recomputed)| assert_same_bits(kept, recomputed));
        Ok(())
    });
}

#[test]
fn each_token_has_its_own_upstream_value() {
    on_every_device(|on| {
        for chunking in chunkings(1) {
            let (hidden, weight) = (on.leaf(&[1.0; 4], &[2, 2]), on.leaf(&IDENTITY, &[2, 2]));
            let losses = linear_cross_entropy(
                &hidden,
                Head { chunking, ..Head::from(&weight) },
                &on.ids(&[0; 2]),
                reduced_by(Reduction::None),
            )?;
            losses.backward_with(&on.tensor(&[0.0f32, 2.0], &[2]), ONCE)?;
            assert_close(&grad(&hidden), &[0.0, 0.0, -1.0, 1.0]);
            assert_close(&grad(&weight), &[-1.0, -1.0, 1.0, 1.0]);
        }
        Ok(())
    });
}

#[test]
fn a_tied_head_gets_both_gradients_through_the_fused_loss() {
    on_every_device(|on| {
        for (chunking, main) in chunkings(1)
            .into_iter()
            .flat_map(|chunking| [None, Some(DType::F32), Some(DType::F16)].map(|main| (chunking, main)))
        {
            let (table, ids) = (on.leaf(&IDENTITY, &[2, 2]), on.ids(&[0; 2]));
            main.into_iter()
                .try_for_each(|dtype| table.set_main_grad(on.full(&[2, 2], 0.0, dtype).value().clone()))?;
            linear_cross_entropy(
                &backfuse::embedding(&table, &ids)?,
                Head { chunking, ..Head::from(&table) },
                &ids,
                XentOptions::default(),
            )?
            .backward()?;
            assert_within(&grad(&table), &[-0.537883, 0.268941, 0.268941, 0.0], |_| {
                if main == Some(DType::F16) { 1e-3 } else { 2e-6 }
            });
        }
        Ok(())
    });
}

#[test]
fn the_weights_gradient_is_summed_in_f32() {
    on_every_device(|on| {
        for chunking in chunkings(64) {
            let (hidden, weight) =
                (on.full(&[65_536, 2], 1.0, DType::Bf16), on.leaf_as(DType::Bf16, &IDENTITY, &[2, 2]));
            let bias = on.leaf_as(DType::Bf16, &[0.0; 2], &[2]);
            let head = Head { weight: &weight, bias: Some(&bias), chunking };
            linear_cross_entropy(&hidden, head, &on.ids(&vec![0; 65_536]), reduced_by(Reduction::Sum))?
                .backward()?;
            assert_close(&grad(&weight), &[-32_768.0, -32_768.0, 32_768.0, 32_768.0]);
            assert_close(&grad(&bias), &[-32_768.0, 32_768.0]);
        }
        Ok(())
    });
}

#[test]
fn f16_gradients_of_the_fused_loss_survive_loss_scaling() {
    on_every_device(|on| {
        let (hidden, weight) =
            (on.full(&[4096, 8], 1.0, DType::F16), on.full(&[32_768, 8], 0.0, DType::F16).trainable()?);
        linear_cross_entropy(&hidden, &weight, &on.ids(&[0; 4096]), XentOptions::default())?
            .backward_with(&on.tensor(&[1024.0f32], &[]), ONCE)?;
        assert_all(&grad(&weight).narrow(0, 1, 32_767)?, 0.03125);
        Ok(())
    });
}

#[test]
fn options_that_make_no_sense_are_refused_by_name() {
    on_every_device(|on| {
        let (x, target, plain) = (on.leaf(&IDENTITY, &[2, 2]), on.ids(&[0; 2]), XentOptions::default);
        let fused = |options, chunking| {
            linear_cross_entropy(&x, Head { chunking, ..Head::from(&x) }, &target, options)
        };
        let refusals: [(Result<Var>, &str); 11] = [
            (cross_entropy(&x, &target, XentOptions { label_smoothing: 1.5, ..plain() }), "label_smoothing"),
            (cross_entropy(&x, &target, XentOptions { softcap: Some(0.0), ..plain() }), "softcap"),
            (
                cross_entropy(&x, &target, XentOptions { lse_square_scale: f32::NAN, ..plain() }),
                "lse_square_scale",
            ),
            (
                cross_entropy(&x, &target, XentOptions { weight: Some(x.value().clone()), ..plain() }),
                "weight",
            ),
            (cross_entropy(&x, &target, XentOptions { axis: 2, ..plain() }), "axis"),
            (
                cross_entropy(&x, &target, XentOptions { use_softmax: false, softcap: Some(1.0), ..plain() }),
                "use_softmax",
            ),
            (cross_entropy_with(&x, x.value(), plain(), EVERYTHING).map(|(loss, _)| loss), "token_accuracy"),
            (fused(XentOptions { axis: 0, ..plain() }, Chunking::default()), "axis"),
            (fused(plain(), Chunking { scratch_bytes: Some(100), ..Chunking::default() }), "scratch_bytes"),
            (fused(plain(), Chunking { most_tokens: Some(0), ..Chunking::default() }), "most_tokens"),
            (
                linear_log_probs(&x, &x, &target, LogProbOptions { temperature: 0.0, ..Default::default() })
                    .map(|(first, _)| first),
                "temperature",
            ),
        ];
        for (outcome, named) in refusals {
            assert!(
                matches!(outcome, Err(Error::Argument { argument, .. }) if argument == named),
                "{outcome:?}"
            );
        }
        Ok(())
    });
}
