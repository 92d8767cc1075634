//! The CPU refuses a bad index at once. An accelerator reports it at the next read, and changes nothing until then.

use backfuse::{ops::embed_grad_add::embed_grad_add, *};

use crate::{alone_on_every_device, common::*};

#[test]
fn a_target_out_of_range_is_an_error_that_names_its_row() {
    alone_on_every_device(|on| {
        let logits = on.full(&[2, 100], 0.0, DType::F32).trainable()?;
        for value in [100, 1000, -1, 1 << 32, i64::MIN] {
            let outcome = on.loss(&logits, &[0, value]).and_then(|loss| loss.item());
            assert_eq!(outcome, Err(Error::Index { op: "cross_entropy", row: 1, value, limit: 100 }));
            assert_close(on.loss(&logits, &[0, 99])?.value(), &[100f32.ln()]);
        }
        Ok(())
    });
}

#[test]
fn an_id_out_of_range_adds_nothing() {
    alone_on_every_device(|on| {
        let (ctx, rows) = (Context::current(on.0)?, on.full(&[3, 8], 1.0, DType::F32));
        let table = on.full(&[4, 8], 1.0, DType::F32);
        for value in [4, -1, 1 << 32] {
            let (ids, error) =
                (on.ids(&[0, 1, value]), |op| Err(Error::Index { op, row: 2, value, limit: 4 }));
            assert_eq!(embedding(&table, &ids).and_then(|_| ctx.synchronize()), error("embedding"));
            let added = embed_grad_add(&ctx, table.value(), &ids, rows.value(), Default::default());
            assert_eq!(added.and_then(|()| ctx.synchronize()), error("embed_grad_add"));
            assert_all(table.value(), 1.0);
        }
        Ok(())
    });
}

#[test]
fn a_step_with_a_bad_target_changes_no_gradient_and_no_weight() {
    alone_on_every_device(|on| {
        for has_main_grad in [false, true] {
            let logits = on.leaf(&[0.0; 4], &[2, 2]);
            if has_main_grad {
                logits.set_main_grad(on.tensor(&[0.0f32; 4], &[2, 2]))?;
            }
            let mut optimiser = AdamW::new(std::slice::from_ref(&logits), AdamWOptions::default())?;
            on.loss(&logits, &[0, 0])?.backward()?;
            let step =
                on.loss(&logits, &[0, 2]).and_then(|loss| loss.backward()).and_then(|()| optimiser.step());
            assert!(matches!(
                step.and_then(|()| Context::current(on.0)?.synchronize()),
                Err(Error::Index { .. })
            ));
            assert_all(logits.value(), 0.0);
            assert_close(&grad(&logits), &[-0.25, 0.25, -0.25, 0.25]);
            // Only a first step moves by exactly the learning rate, so the skipped one was not counted.
            optimiser.step()?;
            assert_close(logits.value(), &[1e-3, -1e-3, 1e-3, -1e-3]);
        }
        Ok(())
    });
}

#[test]
fn the_fused_loss_leaves_a_main_gradient_alone_after_a_bad_target_or_a_broken_promise() {
    alone_on_every_device(|on| {
        let faults =
            [([0, 100, 0], None, "row 1 has index 100"), ([0, -100, 0], Some(1), "`most_kept`: row 2")];
        for (targets, most_kept, message) in faults {
            for (most_tokens, recompute) in [(None, false), (Some(1), false), (Some(1), true)] {
                let (hidden, weight) =
                    (on.full(&[3, 8], 1.0, DType::Bf16), on.full(&[100, 8], 0.0, DType::Bf16).trainable()?);
                weight.set_main_grad(on.full(weight.shape(), 1.0, DType::F32).value().clone())?;
                let head = Head {
                    chunking: Chunking { most_tokens, most_kept, recompute, ..Chunking::default() },
                    ..Head::from(&weight)
                };
                let step = linear_cross_entropy(&hidden, head, &on.ids(&targets), XentOptions::default())
                    .and_then(|loss| loss.backward());
                let error =
                    step.and_then(|()| Context::current(on.0)?.synchronize()).unwrap_err().to_string();
                assert!(error.contains(message), "{error}");
                assert_all(&grad(&weight), 1.0);
            }
        }
        Ok(())
    });
}

#[test]
fn a_linear_layer_leaves_its_main_gradients_alone_after_a_bad_target() {
    alone_on_every_device(|on| {
        let leaf = |shape: &[usize]| {
            let leaf = on.full(shape, 0.5, DType::Bf16).trainable()?;
            leaf.set_main_grad(on.full(shape, 1.0, DType::F32).value().clone()).map(|()| leaf)
        };
        let adapter = Some(LowRank { a: leaf(&[8, 16])?, b: leaf(&[24, 8])?, scale: 1.0, parts: vec![24] });
        let layer = Linear { weight: leaf(&[24, 16])?, bias: Some(leaf(&[24])?), adapter };
        let logits = on.randn(&[2, 16], 0, DType::Bf16).linear_with(&layer, None)?;
        let step = on.loss(&logits, &[0, 24]).and_then(|loss| loss.add(&logits.sum()?)?.backward());
        assert!(matches!(
            step.and_then(|()| Context::current(on.0)?.synchronize()),
            Err(Error::Index { .. })
        ));
        layer.parameters().into_iter().flatten().for_each(|leaf| assert_all(&grad(leaf), 1.0));
        Ok(())
    });
}

#[test]
fn groups_that_do_not_fit_are_refused_and_add_nothing() {
    alone_on_every_device(|on| {
        let faults = [
            (true, [2, 1, 4], "a size of -1 for group 1"),
            (true, [2, 2, 5], "a size of 3 for group 2, expected from 0 to the 2 rows left"),
            (false, [1, -1, 1], "a size of -1 for group 1"),
            (false, [1, i64::MAX, i64::MAX], "for group 1"),
            (true, [1, i64::MIN, 4], "for group 1"),
        ];
        for ((are_offsets, sizes, message), dtype) in
            faults.into_iter().flat_map(|fault| [(fault, DType::F32), (fault, DType::Bf16)])
        {
            let (weight, sizes) = (on.full(&[3, 8, 8], 1.0, dtype).trainable()?, on.ids(&sizes));
            weight.set_main_grad(on.full(weight.shape(), 1.0, DType::F32).value().clone())?;
            let groups = if are_offsets { Groups::Offsets(&sizes) } else { Groups::Counts(&sizes) };
            let step = grouped_matmul(&on.full(&[4, 8], 1.0, dtype), &weight, groups)
                .and_then(|out| out.sum()?.backward());
            let error = step.and_then(|()| Context::current(on.0)?.synchronize()).unwrap_err().to_string();
            assert!(error.contains("grouped_matmul: `groups`") && error.contains(message), "{error}");
            assert_all(&grad(&weight), 1.0);
        }
        Ok(())
    });
}

#[test]
fn an_expert_out_of_range_is_never_followed() {
    alone_on_every_device(|on| {
        for value in [4, -1, 1 << 32] {
            let x = on.full(&[2, 8], 1.0, DType::F32);
            let outcome = Dispatch::new(&on.tensor::<i64>(&[0, 1, value, 3], &[2, 2]), 4)
                .and_then(|dispatch| permute_tokens(&x, &dispatch)?.value().to_f32_vec());
            assert_eq!(outcome, Err(Error::Index { op: "dispatch", row: 2, value, limit: 4 }));
        }
        Ok(())
    });
}

#[test]
fn a_number_with_no_nearest_integer_is_refused() {
    alone_on_every_device(|on| {
        let faults = [
            (f32::NAN, DType::I64),
            (f32::NEG_INFINITY, DType::I64),
            (2f32.powi(63), DType::I64),
            (2f32.powi(31), DType::I32),
            (32_767.5, DType::I16),
            (-32_768.75, DType::I16),
        ];
        for (value, dtype) in faults {
            let mut values = [0.0; 100];
            values[70] = value;
            let error =
                on.leaf(&values, &[100]).round_to_integers(dtype).and_then(|out| out.to_bytes()).unwrap_err();
            let expected = format!(
                "round_to_integers: `input` is {value} at element 70, expected numbers that round into {dtype}"
            );
            assert_eq!(error.to_string(), expected);
        }
        Ok(())
    });
}
