//! What the norms, RoPE, the activations and the small ops promise beyond their formulas.

use backfuse::*;

use crate::{bad_arguments::assert_names, common::*};

const ONCE: BackwardOptions = BackwardOptions { retain_graph: false };

#[test]
fn either_output_of_a_fused_op_may_go_unused() {
    on_every_device(|on| {
        let tables = RopeTables::new(0..3, 8, 1e4, on.0)?;
        for (is_rope, used) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            let grads = |fused: bool| -> Result<Vec<_>> {
                let [a, b] =
                    [0, 1].map(|seed| on.randn(&[1, 2, 3, 8], seed, DType::F32).trainable().unwrap());
                let (weight, options) = (on.randn(&[8], 2, DType::F32).trainable()?, NormOptions::default());
                let norm = |x: &Var| rms_norm(x, &weight, options);
                let outputs: [Var; 2] = match (is_rope, fused) {
                    (false, true) => add_rms_norm(&a, &b, &weight, options)?,
                    (false, false) => (norm(&a.add(&b)?)?, a.add(&b)?),
                    (true, true) => {
                        rms_norm_rope([&a, &b], [&weight; 2], options, &tables, RopeOptions::default())?
                    }
                    (true, false) => rope(&norm(&a)?, &norm(&b)?, &tables)?,
                }
                .into();
                outputs[used].backward_with(on.randn(a.shape(), 3, DType::F32).value(), ONCE)?;
                Ok([a, b, weight].iter().map(Var::grad).collect())
            };
            for (got, expected) in grads(true)?.into_iter().zip(grads(false)?) {
                match (got, expected) {
                    (Some(got), Some(expected)) => assert_within(&got, &expected.to_f32_vec()?, |_| 1e-5),
                    (got, expected) => got.iter().chain(&expected).for_each(|zeros| assert_all(zeros, 0.0)),
                }
            }
        }
        Ok(())
    });
}

#[test]
fn layer_norm_keeps_a_small_variance_beside_a_large_mean() {
    on_every_device(|on| {
        for width in [2, 512, 20_000] {
            let x = on.leaf(&[4096.25, 4095.75].repeat(width / 2), &[1, width]);
            assert_within(layer_norm(&x, None, None, 0.0)?.value(), &[1.0, -1.0].repeat(width / 2), |_| 0.02);
        }
        Ok(())
    });
}

#[test]
fn rope_follows_either_layout_without_a_copy() {
    on_every_device(|on| {
        for tokens in [1, 5] {
            let (by_token, tables) =
                (on.randn(&[2, tokens, 3, 8], 0, DType::Bf16), RopeTables::new(3..3 + tokens, 8, 1e4, on.0)?);
            let (view, options) =
                (by_token.transpose(1, 2)?, RopeOptions { tokens_first: true, ..Default::default() });
            let (expected, from_view) =
                (rope(&view.realize()?, &view, &tables)?.0, rope(&view, &view, &tables)?.0);
            assert!(expected.value().is_contiguous() && from_view.transpose(1, 2)?.value().is_contiguous());
            assert_same_bits(from_view.value(), expected.value());
            assert_same_bits(
                rope_with(&by_token, &by_token, &tables, options)?.0.transpose(1, 2)?.value(),
                expected.value(),
            );
        }
        Ok(())
    });
}

#[test]
fn rope_in_place_is_seen_by_whoever_saved_its_input() {
    on_every_device(|on| {
        let (tables, options) =
            (RopeTables::new(1..3, 2, 1e4, on.0)?, RopeOptions { in_place: true, ..Default::default() });
        let z = on.randn(&[1, 1, 2, 4], 0, DType::F32).trainable()?;
        let (q, k, expected) = (z.exp()?, z.exp()?, rope(&z.exp()?, &z, &tables)?.0);
        // One tensor as both would be turned twice.
        assert_same_bits(rope_with(&q, &q, &tables, options)?.1.value(), expected.value());
        let (turned, _) = rope_with(&q, &k, &tables, options)?;
        assert!(turned.value().shares_storage(q.value()));
        assert_same_bits(turned.value(), expected.value());
        assert!(matches!(turned.sum()?.backward(), Err(Error::Modified { op: "exp", .. })));
        Ok(())
    });
}

#[test]
fn rope_leaves_a_shared_upstream_gradient_alone() {
    on_every_device(|on| {
        let [q, k, other] =
            [0, 1, 2].map(|seed| on.randn(&[1, 1, 2, 4], seed, DType::F32).trainable().unwrap());
        let (turned_q, turned_k) = rope(&q, &k, &RopeTables::new(1..3, 4, 1e4, on.0)?)?;
        // All three terms are handed one tensor.
        other.scale(1.0)?.add(&turned_q.add(&turned_k)?)?.scale(2.0)?.sum()?.backward()?;
        assert_all(&grad(&other), 2.0);
        assert_same_bits(&grad(&q), &grad(&k));
        Ok(())
    });
}

#[test]
fn a_gated_activation_hands_its_result_back_bit_for_bit() {
    on_every_device(|on| {
        let (ctx, [gate, up]) =
            (Context::current(on.0)?, [0, 1].map(|seed| on.randn(&[5, 64], seed, DType::Bf16)));
        let (gate, up) = (gate.value(), up.value());
        let scaled = GluOptions { gate_multiplier: 0.37, down_multiplier: 1.7, ..GluOptions::GEGLU };
        for input in [GluInput::Separate(gate, up), GluInput::Packed(gate), GluInput::Interleaved(gate)] {
            for options in [GluOptions::SWIGLU, GluOptions::GPT_OSS, scaled] {
                let (out, saved) = ops::swiglu::forward(&ctx, input, options, [true; 2])?;
                assert_same_bits(&ops::swiglu::backward_with_output(&ctx, &saved, &out)?.1, &out);
            }
        }
        Ok(())
    });
}

#[test]
fn an_input_on_the_limit_passes_its_gradient() {
    on_every_device(|on| {
        let (gate, up) = (on.leaf(&[10.0, 10.5, 10.0], &[3]), on.leaf(&[-10.0, 1.0, -10.5], &[3]));
        glu(GluInput::Separate(&gate, &up), GluOptions::DEEPSEEK_V4)?.sum()?.backward()?;
        assert_close(&grad(&gate), &[-10.004086, 0.0, -10.004086]);
        assert_close(&grad(&up), &[9.999546, 9.999546, 0.0]);
        Ok(())
    });
}

#[test]
fn a_16_bit_main_gradient_is_rounded_once_and_skips_the_padding() {
    on_every_device(|on| {
        for (main, rows) in [(DType::Bf16, DType::F32), (DType::F16, DType::Bf16), (DType::F32, DType::F16)] {
            let (main_grad, ids) =
                (on.full(&[3, 8], 8.0, main), on.tensor(&[1i16, 2].repeat(3000), &[60, 100]));
            let (ones, options) =
                (on.full(&[60, 100, 8], 1.0, rows), EmbeddingOptions { padding_index: Some(2) });
            ops::embed_grad_add::embed_grad_add(
                &Context::current(on.0)?,
                main_grad.value(),
                &ids,
                ones.value(),
                options,
            )?;
            assert_close(main_grad.value(), &[[8.0; 8], [3008.0; 8], [8.0; 8]].concat());
        }
        Ok(())
    });
}

#[test]
fn l1_loss_passes_no_gradient_at_a_tie_or_a_nan() {
    on_every_device(|on| {
        let (x, target) = (on.leaf(&[2.0, 1.0, f32::NAN, -1.0], &[4]), on.leaf(&[1.0; 4], &[4]));
        let loss = l1_loss(&x, &target, Reduction::Mean)?;
        loss.backward_with(&on.tensor(&[3.0f32], &[]), ONCE)?;
        assert!(loss.item()?.is_nan());
        assert_close(&grad(&x), &[0.75, 0.0, 0.0, -0.75]);
        assert_close(&grad(&target), &[-0.75, 0.0, 0.0, 0.75]);
        Ok(())
    });
}

#[test]
fn ties_round_to_even_up_to_the_ends_of_each_dtype() {
    on_every_device(|on| {
        let round = |values: &[f32], dtype| on.leaf(values, &[values.len()]).round_to_integers(dtype);
        assert_eq!(
            round(&[0.5, 1.5, 2.5, -0.5, -1.5, -2.5], DType::I32)?.to_vec::<i32>()?,
            [0, 2, 2, 0, -2, -2]
        );
        assert_eq!(round(&[32_767.4, -32_768.5, 2.5], DType::I16)?.to_vec::<i16>()?, [i16::MAX, i16::MIN, 2]);
        assert_eq!(
            round(&[-(2f32.powi(63)), 2f32.powi(62)], DType::I64)?.to_vec::<i64>()?,
            [i64::MIN, 1 << 62]
        );
        Ok(())
    });
}

#[test]
fn realize_gives_a_buffer_of_its_own() {
    on_every_device(|on| {
        let x = on.leaf(&[1.0, 2.0], &[2]);
        for view in [x.clone(), x.broadcast_to(&[3, 2])?] {
            let own = view.realize()?;
            assert!(
                own.value().is_contiguous() && !own.value().shares_storage(x.value()) && own.device() == on.0
            );
            assert_same_bits(own.value(), view.value());
            own.sum()?.backward()?;
        }
        assert_all(&grad(&x), 4.0);
        Ok(())
    });
}

#[test]
fn bad_options_are_named() {
    on_every_device(|on| {
        let ones = |shape: &[usize]| on.full(shape, 1.0, DType::F32);
        let (x, weight, q, tables) =
            (ones(&[2, 3]), ones(&[3]), ones(&[1, 1, 2, 8]), RopeTables::new(0..2, 2, 1e4, on.0)?);
        assert_names(
            add_rms_norm(&x, &weight, &weight, NormOptions::default()),
            ("add_rms_norm", "residual"),
        );
        assert_names(layer_norm(&x, &weight, &weight.cast(DType::F16)?, 1e-5), ("layer_norm", "bias"));
        for (rotary, argument) in [(0, "rotary"), (3, "rotary"), (10, "rotary"), (6, "cos")] {
            assert_names(
                rope_with(&q, &q, &tables, RopeOptions { rotary: Some(rotary), ..Default::default() }),
                ("rope", argument),
            );
        }
        assert_names(rope(&ones(&[2, 2, 8]), &ones(&[2, 2, 8]), &tables), ("rope", "q"));
        assert_names(
            RopeFrequencies::new(8, 1e4, RopeScaling::Linear { factor: 0.0 }),
            ("rope_tables", "factor"),
        );
        assert_names(RopeTables::for_patches(&[[1, 3, 4]], 2, 8, 1e4, on.0), ("rope_tables", "merge"));
        let streams =
            RopeTables::at(0..6, &[3, 1, 2], &RopeFrequencies::new(8, 1e4, RopeScaling::None)?, on.0)?;
        assert_names(streams.merge_streams(Sections::Consecutive([1, 1, 1])), ("rope_tables", "sections"));
        assert_names(
            glu(GluInput::Separate(&x, &x), GluOptions { limit: Some(f32::NAN), ..GluOptions::SWIGLU }),
            ("swiglu", "limit"),
        );
        assert_names(
            embedding_with(&x, &on.ids(&[0]), EmbeddingOptions { padding_index: Some(2) }),
            ("embedding", "padding_index"),
        );
        Ok(())
    });
}

#[test]
fn a_bias_is_added_before_the_product_is_rounded() {
    on_every_device(|on| {
        for [rows, inputs, outputs] in [[20, 3, 64], [37, 72, 61], [64, 64, 64], [1, 4096, 8], [3, 72, 1]] {
            // Each sum is 1 + 2⁻⁹, which rounds to 1.
            let mut row = vec![0.0; inputs];
            (row[0], row[inputs - 1]) = (1.0, 1.0 / 512.0);
            let weight = on.leaf_as(DType::Bf16, &row.repeat(outputs), &[outputs, inputs]);
            let layer = Linear { bias: Some(on.full(&[outputs], -1.0, DType::Bf16)), ..Linear::from(weight) };
            assert_all(
                on.full(&[rows, inputs], 1.0, DType::Bf16).linear_with(&layer, None)?.value(),
                1.0 / 512.0,
            );
        }
        Ok(())
    });
}
