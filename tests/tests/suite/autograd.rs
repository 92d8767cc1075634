//! The engine's rules, one at a time.

use backfuse::{
    AdamW, AdamWOptions, BackwardOptions, Context, DType, Error, Reduction, Result, RopeTables, Tensor, Var,
    XentOptions, apply, cross_entropy, enable_grad, no_grad,
    ops::elementwise::{exp, fill, scale},
    rope,
};

use crate::common::*;

const RETAIN: BackwardOptions = BackwardOptions { retain_graph: true };

#[test]
fn a_second_backward_needs_retain_graph_and_says_so() {
    on_every_device(|on| {
        let x = on.leaf(&[3.0], &[]);
        let y = x.mul(&x)?;
        y.backward()?;
        assert!(y.backward().unwrap_err().to_string().contains("retain_graph"));
        assert_all(&grad(&x), 6.0);
        Ok(())
    });
}

#[test]
fn in_place_refuses_a_second_backward_under_every_reduction() {
    on_every_device(|on| {
        for reduction in [Reduction::Mean, Reduction::Sum, Reduction::None] {
            for dtype in DType::FLOATS {
                let logits = on.leaf_as(dtype, &[0.0; 2], &[1, 2]);
                let options = XentOptions { reduction, in_place: true, ..Default::default() };
                let loss = cross_entropy(&logits, &on.ids(&[0]), options)?;
                let upstream = on.full(loss.shape(), 2.0, dtype);
                loss.backward_with(upstream.value(), RETAIN)?;
                assert_eq!(loss.backward(), Err(Error::Spent { op: "cross_entropy" }));
                assert_close(&grad(&logits), &[-1.0, 1.0]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_refused_backward_changes_no_main_gradient_and_frees_nothing() {
    on_every_device(|on| {
        let (early, late, factor) =
            (on.leaf(&[1.0], &[]), on.leaf(&[1.0], &[]), on.full(&[], 2.0, DType::F32));
        late.set_main_grad(on.tensor(&[7.0f32], &[]))?;
        let (stale, sound) = (early.mul(&factor)?, late.scale(3.0)?);
        let total = stale.add(&sound)?;
        fill(&Context::current(on.0)?, factor.value(), 5.0)?;
        assert!(matches!(total.backward(), Err(Error::Modified { op: "mul", .. })));
        assert_all(&grad(&late), 7.0);
        sound.backward()?;
        assert_all(&grad(&late), 10.0);
        Ok(())
    });
}

#[test]
fn an_optimiser_step_between_forward_and_backward_is_refused() {
    on_every_device(|on| {
        let weight = on.leaf(&[2.0], &[]);
        let mut optimiser = AdamW::new(std::slice::from_ref(&weight), AdamWOptions::default())?;
        let (first, second) = (weight.mul(&weight)?, weight.mul(&weight)?);
        first.backward()?;
        optimiser.step()?;
        // The first step moves by the learning rate, after a decay of 1e-5.
        assert_close(weight.value(), &[1.99898]);
        assert!(matches!(second.backward(), Err(Error::Modified { .. })));
        assert!(AdamW::new(&[weight.clone(), weight], AdamWOptions::default()).is_err());
        Ok(())
    });
}

#[test]
fn a_users_op_cannot_give_a_missing_or_misshapen_gradient() {
    on_every_device(|on| {
        let x = on.leaf(&[1.0, 2.0], &[2]);
        let backward_giving = |gradient: Option<Tensor>| {
            let y = apply(
                "mine",
                [&x],
                |ctx, [x], _| Ok((exp(ctx, x)?, ())),
                move |_, _, _, _| Ok([gradient.clone()]),
            );
            y?.sum()?.backward()
        };
        assert_eq!(backward_giving(None), Err(Error::NoBackward { op: "mine" }));
        for wrong in [on.full(&[1], 1.0, DType::F32), on.full(&[2], 1.0, DType::Bf16)] {
            assert!(matches!(
                backward_giving(Some(wrong.value().clone())),
                Err(Error::Argument { op: "mine", .. })
            ));
        }
        assert!(x.grad().is_none());
        Ok(())
    });
}

#[test]
fn backward_may_run_inside_backward_for_checkpointing() {
    on_every_device(|on| {
        let (x, weight) = (on.leaf(&[0.0, 1.0], &[2]), on.leaf(&[2.0, 3.0], &[2]));
        let shared = weight.clone();
        let block = move |x: &Var| x.exp()?.mul(&shared);
        let again = block.clone();
        let y = apply(
            "checkpoint",
            [&x],
            |_, [x], _| Ok((no_grad(|| block(&x.clone().into()))?.value().clone(), x.save())),
            move |ctx, saved, upstream, _| {
                let x = Var::from(saved.get(ctx, "checkpoint")?).trainable()?;
                enable_grad(|| again(&x))?.backward_with(upstream, BackwardOptions::default())?;
                Ok([x.grad()])
            },
        )?;
        let loss = y.sum()?;
        no_grad(|| loss.backward())?;
        assert_close(&grad(&x), &[2.0, 8.154845]);
        assert_close(&grad(&weight), &[1.0, 1f32.exp()]);
        Ok(())
    });
}

#[test]
fn a_recipe_is_run_again_instead_of_kept_and_guards_its_inputs() {
    on_every_device(|on| {
        let (ctx, source, weight) =
            (Context::current(on.0)?, on.tensor(&[1.0f32, 2.0], &[2]), on.leaf(&[1.0], &[1]));
        let tripled = Tensor::recomputable(&ctx, std::slice::from_ref(&source), |ctx, inputs| {
            scale(ctx, &inputs[0], 3.0)
        })?;
        let y = weight.mul(&tripled.narrow(0, 1, 1)?.into())?;
        assert!(tripled.is_exclusive());
        y.backward_with(&on.tensor(&[1.0f32], &[1]), RETAIN)?;
        assert_all(&grad(&weight), 6.0);
        fill(&ctx, &source, 0.0)?;
        assert!(matches!(y.backward(), Err(Error::Modified { .. })));
        Ok(())
    });
}

#[test]
fn an_unused_output_gives_its_input_a_zero_gradient() {
    on_every_device(|on| {
        let [q, k] = [0, 1].map(|_| on.leaf(&[1.0, 2.0], &[1, 1, 1, 2]));
        rope(&q, &k.exp()?, &RopeTables::new(0..1, 2, 10_000.0, on.0)?)?.0.sum()?.backward()?;
        assert_all(&grad(&q), 1.0);
        assert_all(&grad(&k), 0.0);
        Ok(())
    });
}

#[test]
fn leaves_never_share_a_gradient() {
    on_every_device(|on| {
        let (a, b) = (on.leaf(&[0.0; 2], &[2]), on.leaf(&[0.0; 2], &[2]));
        a.add(&b)?.sum()?.backward()?;
        fill(&Context::current(on.0)?, &grad(&a), 5.0)?;
        assert_all(&grad(&b), 1.0);
        Ok(())
    });
}

#[test]
fn threads_add_into_one_leaf() {
    on_every_device(|on| {
        let x = on.leaf(&[1.0; 3], &[3]);
        let work = || (0..200).try_for_each(|_| x.mul(&x)?.sum()?.backward());
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap()))
            .into_iter()
            .collect::<Result<()>>()?;
        assert_all(&grad(&x), 1600.0);
        Ok(())
    });
}
