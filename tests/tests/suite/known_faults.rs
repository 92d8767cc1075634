//! Kinds of fault that users of other libraries have reported, each with a result worked out by formula.

use backfuse::{
    BackwardOptions, Causal, Context, DType, Error, NormOptions, Reduction, Result, RopeTables, SdpaOptions,
    Var, XentOptions, apply_without_backward, cross_entropy, embedding, no_grad,
    ops::{elementwise, embed_grad_add::embed_grad_add},
    rms_norm, rope, sdpa, swiglu, swiglu_packed,
};

use crate::common::*;

const NORM_Y: [f32; 2] = [0.848528, 1.131371];
const NORM_DX: [f32; 2] = [0.045255, -0.033941];
const ONCE: BackwardOptions = BackwardOptions { retain_graph: false };

fn norm(x: &Var, weight: &Var) -> Result<Var> {
    rms_norm(x, weight, NormOptions { eps: 0.0, ..Default::default() })
}

#[test]
fn an_input_that_another_op_saved_is_not_reused() {
    on_every_device(|on| {
        let z = on.leaf(&[0.0; 3], &[1, 3]);
        let x = z.exp()?;
        on.loss(&x, &[0])?.backward()?;
        assert_close(&grad(&z), &[-2.0 / 3.0, 1.0 / 3.0, 1.0 / 3.0]);
        assert_all(x.value(), 1.0);

        let z = on.leaf(&[0.0], &[1]);
        let e = z.exp()?;
        let y = swiglu(&e, &e)?;
        y.backward()?;
        assert_close(y.value(), &[0.731059]);
        assert_close(&grad(&z), &[1.658729]);

        for (dtype, reduction) in
            [(DType::F32, Reduction::Mean), (DType::F32, Reduction::None), (DType::F16, Reduction::Mean)]
        {
            let z = on.leaf_as(dtype, &[0.0; 3], &[1, 3]);
            let loss = cross_entropy(
                &z.exp()?,
                &on.ids(&[0]),
                XentOptions { overwrite_logits: true, in_place: true, reduction, ..Default::default() },
            )?;
            assert!(matches!(loss.backward(), Err(Error::Modified { op: "exp", .. })) && z.grad().is_none());
        }
        Ok(())
    });
}

#[test]
fn logits_survive_a_loss() {
    on_every_device(|on| {
        let logits = on.leaf(&[1.0, 2.0, 3.0], &[1, 3]);
        let both = on.loss(&logits, &[2])?.add(&on.loss(&logits, &[0])?)?;
        both.backward()?;
        assert_close(both.value(), &[2.815212]);
        assert_close(&grad(&logits), &[-0.819939, 0.489457, 0.330482]);
        for loss in [on.loss(&logits, &[2])?, no_grad(|| on.loss(&logits, &[2]))?, on.loss(&logits, &[2])?] {
            assert_close(loss.value(), &[0.407606]);
        }
        assert_same_bits(logits.value(), &on.tensor(&[1.0f32, 2.0, 3.0], &[1, 3]));
        Ok(())
    });
}

#[test]
fn a_residual_branch_keeps_its_upstream_gradient() {
    on_every_device(|on| {
        for residual_first in [true, false] {
            let (x, weight, residual) =
                (on.leaf(&[3.0, 4.0], &[1, 2]), on.leaf(&[1.0; 2], &[2]), on.leaf(&[0.0; 2], &[1, 2]));
            let (normed, upstream) = (norm(&x, &weight)?, on.tensor(&[1.0f32; 2], &[1, 2]));
            if residual_first { residual.add(&normed) } else { normed.add(&residual) }?
                .backward_with(&upstream, ONCE)?;
            assert_all(&grad(&residual), 1.0);
            assert_close(&grad(&x), &NORM_DX);
            assert_all(&upstream, 1.0);
            assert!(!grad(&residual).shares_storage(&upstream));
        }
        Ok(())
    });
}

#[test]
fn a_stored_gradient_serves_a_second_backward() {
    on_every_device(|on| {
        let (hidden, weight) = (on.leaf(&[1.0; 2], &[1, 2]), on.leaf(&[1.0, 0.0, 0.0, 1.0], &[2, 2]));
        let loss = on.loss(&hidden.linear(&weight)?, &[0])?;
        loss.backward_with(&on.tensor(&[2.0f32], &[]), BackwardOptions { retain_graph: true })?;
        let first = grad(&hidden);
        loss.backward_with(&on.tensor(&[3.0f32], &[]), ONCE)?;
        assert_close(&first, &[-1.0, 1.0]);
        assert_close(&grad(&hidden), &[-2.5, 2.5]);
        assert_close(&grad(&weight), &[-2.5, -2.5, 2.5, 2.5]);
        Ok(())
    });
}

#[test]
fn a_fused_op_records_its_backward_for_any_strides_or_refuses() {
    on_every_device(|on| {
        for (values, step, dx) in
            [(&[3.0, 4.0][..], 1, &NORM_DX[..]), (&[3.0, 9.0, 4.0], 2, &[NORM_DX[0], 0.0, NORM_DX[1]])]
        {
            let (x, weight) = (on.leaf(values, &[1, values.len()]), on.leaf(&[1.0; 2], &[2]));
            let y = norm(&x.slice(1, 0, 2, step)?, &weight)?;
            y.backward_with(&on.tensor(&[1.0f32; 2], &[1, 2]), ONCE)?;
            assert_close(y.value(), &NORM_Y);
            assert_close(&grad(&x), dx);
            assert_close(&grad(&weight), &NORM_Y);
        }
        let x = on.leaf(&[1.0], &[1]);
        let opaque = |x: &Var| apply_without_backward("opaque", [x], |ctx, [x]| elementwise::exp(ctx, x));
        assert_eq!(opaque(&x).unwrap_err(), Error::NoBackward { op: "opaque" });
        assert!(opaque(&x.detach()).is_ok() && no_grad(|| opaque(&x)).is_ok());
        Ok(())
    });
}

#[test]
fn a_tied_weight_gets_both_gradients() {
    on_every_device(|on| {
        for has_main_grad in [false, true] {
            let table = on.leaf(&[1.0, 0.0, 0.0, 1.0], &[2, 2]);
            if has_main_grad {
                table.set_main_grad(on.tensor(&[0.0f32; 4], &[2, 2]))?;
            }
            for batches in [1.0, 2.0] {
                let loss = on.loss(&embedding(&table, &on.ids(&[0]))?.linear(&table)?, &[0])?;
                loss.backward()?;
                assert_close(loss.value(), &[0.313262]);
                assert_close(
                    &grad(&table),
                    &[-0.537883, 0.268941, 0.268941, 0.0].map(|value| value * batches),
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_million_ops_fit_on_a_small_stack() {
    let chain = |on: On| {
        let (x, one) = (on.leaf(&[0.0], &[]), on.full(&[], 1.0, DType::F32));
        let build = || (0..1_000_000).try_fold(x.clone(), |y, _| y.add(&one));
        drop(build()?);
        let y = build()?;
        y.backward()?;
        assert_all(y.value(), 1e6);
        assert_all(&grad(&x), 1.0);
        Ok(())
    };
    std::thread::Builder::new()
        .stack_size(2 << 20)
        .spawn(move || on_every_device(chain))
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn micro_batches_are_averaged_by_token() {
    on_every_device(|on| {
        let values = [0.0, 0.0, 8.0, 0.0, 8.0, 0.0, 8.0, 0.0];
        let (whole, split) = (on.leaf(&values, &[4, 2]), on.leaf(&values, &[4, 2]));
        on.loss(&whole, &[0; 4])?.backward()?;
        let mut total = 0.0;
        for (start, rows, divisor) in [(0, 1, 4.0.into()), (1, 3, on.tensor(&[4.0f32], &[]).into())] {
            let loss = cross_entropy(
                &split.narrow(0, start, rows)?,
                &on.ids(&[0; 3][..rows]),
                XentOptions { divisor: Some(divisor), ..Default::default() },
            )?;
            loss.backward()?;
            total += loss.item()?;
        }
        assert!((total - 0.173538).abs() < 1e-6, "{total}");
        assert_same_bits(&grad(&split), &grad(&whole));
        Ok(())
    });
}

#[test]
fn a_mean_over_no_token_is_zero() {
    on_every_device(|on| {
        for dtype in DType::FLOATS {
            let logits = on.leaf_as(dtype, &[1.0, 2.0, f32::NAN, 4.0, 5.0, 6.0], &[2, 3]);
            let loss = on.loss(&logits, &[-100; 2])?;
            loss.backward()?;
            assert_all(loss.value(), 0.0);
            assert_all(&grad(&logits), 0.0);
        }
        Ok(())
    });
}

#[test]
fn a_confident_row_keeps_its_loss_and_gradient() {
    on_every_device(|on| {
        for (dtype, lead, miss) in [(DType::Bf16, 8.0, 3.354e-4), (DType::F32, 30.0, 9.358e-14)] {
            let logits = on.leaf_as(dtype, &[lead, 0.0], &[1, 2]);
            let loss = on.loss(&logits, &[0])?;
            loss.backward()?;
            assert_within(loss.value(), &[miss], |value| 0.01 * value);
            assert_within(&grad(&logits), &[-miss, miss], |value| 0.01 * value.abs());
        }
        Ok(())
    });
}

#[test]
fn extreme_logits_stay_right() {
    on_every_device(|on| {
        let mut masked = vec![f32::NEG_INFINITY; 5000];
        masked[4000..4002].fill(1e30);
        let logits = on.leaf(&masked, &[1, 5000]);
        let loss = on.loss(&logits, &[4001])?;
        loss.backward()?;
        assert_close(loss.value(), &[2f32.ln()]);
        assert_close(&grad(&logits).narrow(1, 3999, 4)?, &[0.0, 0.5, -0.5, 0.0]);
        assert_eq!(on.loss(&logits, &[0])?.item()?, f32::INFINITY);
        masked[17] = f32::NAN;
        assert!(on.loss(&on.leaf(&masked, &[1, 5000]), &[4001])?.item()?.is_nan());
        Ok(())
    });
}

#[test]
fn f16_gradients_survive_loss_scaling() {
    on_every_device(|on| {
        for (in_place, overwrite_logits) in [(false, false), (true, true)] {
            let logits = on.full(&[2, 32_768], 0.0, DType::F16).trainable()?;
            let options = XentOptions {
                divisor: Some(4096.0.into()),
                loss_dtype: Some(DType::F32),
                in_place,
                overwrite_logits,
                ..Default::default()
            };
            cross_entropy(&logits, &on.ids(&[0; 2]), options)?
                .backward_with(&on.tensor(&[1024.0f32], &[]), ONCE)?;
            assert_all(&grad(&logits).narrow(1, 1, 32_767)?, 0.5f32.powi(17));
        }
        Ok(())
    });
}

#[test]
fn more_than_65535_blocks_are_launched() {
    on_every_device(|on| {
        let [q, k] = [0, 1].map(|seed| on.randn(&[65_536, 1, 4, 64], seed, DType::F16));
        let v = on.full(q.shape(), 1.0, DType::F16).trainable()?;
        let out = sdpa(&q, &k, &v, SdpaOptions::default())?;
        assert_within(out.value(), &vec![1.0; q.value().numel()], |_| 1e-3);
        out.sum()?.backward()?;
        let last = elementwise::sum_to(
            &Context::current(on.0)?,
            &grad(&v).narrow(0, 65_535, 1)?,
            &[64],
            DType::F32,
        )?;
        assert_within(&last, &[4.0; 64], |_| 0.01);
        assert_all(
            norm(&on.full(&[65_536, 1024], 1.0, DType::F16), &on.full(&[1024], 1.0, DType::F16))?
                .narrow(0, 65_535, 1)?
                .value(),
            1.0,
        );
        assert_all(
            on.full(&[65_537, 2, 3], 1.0, DType::F32)
                .matmul(&on.full(&[65_537, 3, 2], 1.0, DType::F32))?
                .value(),
            3.0,
        );
        Ok(())
    });
}

#[test]
fn an_upstream_gradient_may_have_any_strides() {
    on_every_device(|on| {
        let stepped = on.tensor(&[1.0f32, 9.0, 1.0, 9.0], &[1, 4]).slice(1, 0, 2, 2)?;
        for upstream in [stepped, on.tensor(&[1.0f32], &[]).broadcast_to(&[1, 2])?] {
            let x = on.leaf(&[3.0, 4.0], &[1, 2]);
            norm(&x, &on.full(&[2], 1.0, DType::F32))?.backward_with(&upstream, ONCE)?;
            assert_close(&grad(&x), &NORM_DX);
        }
        let transposed = on.randn(&[2, 32, 4, 128], 9, DType::Bf16).transpose(1, 2)?;
        let grads = |upstream: &Var| -> Result<_> {
            let [q, k, v] =
                [0, 1, 2].map(|seed| on.randn(upstream.shape(), seed, DType::Bf16).trainable().unwrap());
            sdpa(&q, &k, &v, SdpaOptions::default())?.backward_with(upstream.value(), ONCE)?;
            Ok([q, k, v].each_ref().map(grad))
        };
        grads(&transposed)?
            .iter()
            .zip(&grads(&transposed.contiguous()?)?)
            .for_each(|(got, dense)| assert_same_bits(got, dense));
        Ok(())
    });
}

#[test]
fn kernels_and_library_calls_share_one_stream() {
    on_every_device(|on| {
        let rounds = if on.is_slow() { 2 } else { 100 };
        let (source, head, targets) = (
            on.randn(&[2048, 4096], 0, DType::Bf16),
            on.randn(&[64, 4096], 1, DType::Bf16),
            on.ids(&[7; 2048]),
        );
        let run = |ctx: &Context, wait: &dyn Fn() -> Result<()>| {
            let weight = on.full(&[4096], 0.02, DType::Bf16).trainable()?;
            let step = |round: usize| {
                let waited = |value: Result<Var>| wait().and(value);
                let filled =
                    waited((0..8).try_fold(source.scale(round as f32 + 1.0)?, |x, _| x.add(&source)))?;
                let logits = waited(waited(norm(&filled, &weight))?.linear(&head))?;
                waited(cross_entropy(&logits, &targets, XentOptions::default()))?.backward()
            };
            ctx.scope(|| (0..rounds).try_for_each(step)).map(|()| grad(&weight))
        };
        let (default, own) = (Context::current(on.0)?, Context::with_new_stream(on.0)?);
        // Read on the default stream, which must first wait for the other.
        let unsynchronised = run(&own, &|| Ok(()))?.to_device(on.0)?;
        assert_same_bits(&unsynchronised, &run(&default, &|| default.synchronize())?);
        assert!(unsynchronised.to_f32_vec()?.iter().all(|value| value.is_finite()));
        Ok(())
    });
}

#[test]
fn odd_and_very_wide_rows_are_normalised() {
    on_every_device(|on| {
        for (width, dtype) in
            [1, 123, 65_536, 262_144].into_iter().flat_map(|width| DType::FLOATS.map(|dtype| (width, dtype)))
        {
            let normed = norm(&on.full(&[4, width], 1.0, dtype), &on.full(&[width], 1.0, dtype))?;
            // An NPU's operator takes the mean with a rounded 1 / width, which f32's last bit shows.
            let allowed = if matches!(on.0, backfuse::Device::Ascend(_)) { f32::EPSILON } else { 0.0 };
            assert_within(normed.value(), &vec![1.0; 4 * width], |_| allowed);
        }
        Ok(())
    });
}

#[test]
fn neighbouring_positions_get_different_angles() {
    on_every_device(|on| {
        let q = on.leaf_as(DType::Bf16, &[1.0, 0.0, 1.0, 0.0], &[1, 1, 2, 2]);
        let (rotated, _) = rope(&q, &q, &RopeTables::new(256..258, 2, 10_000.0, on.0)?)?;
        assert_within(rotated.value(), &[-0.0398, -0.9992, 0.8193, -0.5734], |value| value.abs() / 256.0);
        Ok(())
    });
}

#[test]
fn causal_alignment_is_explicit() {
    on_every_device(|on| {
        for dtype in DType::FLOATS {
            let (zeros, v) = (
                |tokens| on.full(&[1, 1, tokens, 1], 0.0, dtype),
                on.leaf_as(dtype, &[0.0, 1.0, 2.0, 3.0, 4.0], &[1, 1, 5, 1]),
            );
            for (causal, expected) in [(Causal::TopLeft, [0.0, 0.5]), (Causal::BottomRight, [1.5, 2.0])] {
                assert_close(
                    sdpa(&zeros(2), &zeros(5), &v, SdpaOptions { causal, ..Default::default() })?.value(),
                    &expected,
                );
            }
        }
        Ok(())
    });
}

#[test]
fn repeated_ids_are_summed_in_f32() {
    on_every_device(|on| {
        let (main_grad, ids, ones) =
            (on.full(&[9, 4], 1.0, DType::F32), on.ids(&[7; 1000]), on.full(&[1000, 4], 1.0, DType::Bf16));
        embed_grad_add(&Context::current(on.0)?, main_grad.value(), &ids, ones.value(), Default::default())?;
        assert_close(main_grad.value(), &[[1.0; 28].as_slice(), &[1001.0; 4], &[1.0; 4]].concat());

        let table = on.full(&[9, 4], 0.0, DType::Bf16).trainable()?;
        embedding(&table, &ids)?.backward_with(ones.value(), ONCE)?;
        assert_all(&grad(&table).narrow(0, 7, 1)?, 1000.0);
        Ok(())
    });
}

#[test]
fn swiglu_rounds_twice_apart_and_once_packed() {
    on_every_device(|on| {
        // silu(1) is 0.731059, or 0.730469 in bf16. Times 1.125, the two round to neighbours.
        let packed = on.leaf_as(DType::Bf16, &[1.0, 1.125], &[2]);
        assert_all(swiglu(&packed.narrow(0, 0, 1)?, &packed.narrow(0, 1, 1)?)?.value(), 210.0 / 256.0);
        assert_all(swiglu_packed(&packed)?.value(), 211.0 / 256.0);
        Ok(())
    });
}
