//! Grouped matmul and routing, with results worked out by formula.

use backfuse::*;

use crate::{bad_arguments::assert_names, common::*};

fn ones(on: On, shape: &[usize], dtype: DType) -> Result<Var> {
    on.full(shape, 1.0, dtype).trainable()
}

#[test]
fn an_expert_with_no_tokens_has_a_gradient_of_zero() {
    on_every_device(|on| {
        for (dtype, counts) in
            DType::FLOATS.into_iter().flat_map(|dtype| [(dtype, [2, 0, 1]), (dtype, [0; 3])])
        {
            let (x, weight) = (
                ones(on, &[counts.iter().sum::<i64>() as usize, 16], dtype)?,
                ones(on, &[3, 16, 16], dtype)?,
            );
            grouped_matmul(&x, &weight, Groups::Counts(&on.ids(&counts)))?.sum()?.backward()?;
            (0..3).for_each(|expert| {
                assert_all(&grad(&weight).narrow(0, expert, 1).unwrap(), counts[expert] as f32)
            });
        }
        Ok(())
    });
}

#[test]
fn rows_after_the_last_group_are_zero_on_every_step() {
    on_every_device(|on| {
        for dtype in DType::FLOATS.repeat(2) {
            let x = ones(on, &[48, 16], dtype)?;
            let y = grouped_matmul(&x, &ones(on, &[2, 16, 16], dtype)?, Groups::Offsets(&on.ids(&[32, 45])))?;
            y.sum()?.backward()?;
            for result in [y.value(), &grad(&x)] {
                assert_all(&result.narrow(0, 0, 45)?, 16.0);
                assert_all(&result.narrow(0, 45, 3)?, 0.0);
            }
        }
        Ok(())
    });
}

#[test]
fn a_nan_stays_in_its_own_group() {
    on_every_device(|on| {
        for dtype in DType::FLOATS {
            // Group 1 and the rows left over are NaN, in the input and in the upstream gradient.
            let values = [(5, 1.0), (70, f32::NAN), (3, 1.0), (9, f32::NAN)]
                .map(|(rows, value)| vec![value; rows * 16])
                .concat();
            let (x, weight) = (on.leaf_as(dtype, &values, &[87, 16]), ones(on, &[3, 16, 16], dtype)?);
            let y = grouped_matmul(&x, &weight, Groups::Counts(&on.ids(&[5, 70, 3])))?;
            y.backward_with(x.value(), BackwardOptions::default())?;
            for (expert, start, rows) in [(0, 0, 5), (2, 75, 3)] {
                assert_all(&y.value().narrow(0, start, rows)?, 16.0);
                assert_all(&grad(&weight).narrow(0, expert, 1)?, rows as f32);
            }
            assert_all(&y.value().narrow(0, 78, 9)?, 0.0);
            assert_all(&grad(&x).narrow(0, 78, 9)?, 0.0);
        }
        Ok(())
    });
}

#[test]
fn routing_breaks_ties_low_and_shows_a_nan() {
    on_every_device(|on| {
        let masked = f32::NEG_INFINITY;
        let rows = [[-0.0, 0.0, -1.0, 0.0], [masked, 2.0, masked, masked], [1.0, 5.0, -f32::NAN, 3.0]];
        for renormalise in [true, false] {
            let (weights, experts) =
                route(&on.leaf(&rows.concat(), &[3, 4]), RouteOptions { top_k: 2, renormalise })?;
            assert_eq!(experts.to_vec::<i32>()?, [0, 1, 1, 0, 2, 1]);
            let tied = if renormalise { 0.5 } else { 1.0 / (3.0 + (-1f32).exp()) };
            assert_close(&weights.value().narrow(0, 0, 2)?, &[tied, tied, 1.0, 0.0]);
            assert!(weights.value().to_f32_vec()?[4..].iter().all(|weight| weight.is_nan()));
        }
        Ok(())
    });
}

#[test]
fn shapes_are_checked() {
    on_every_device(|on| {
        let (ones, two) = (|shape: &[usize]| on.full(shape, 1.0, DType::F32), on.ids(&[1, 1]));
        let product = |x, weight, groups| grouped_matmul(&ones(x), &ones(weight), Groups::Counts(groups));
        assert_names(product(&[2, 1, 3], &[2, 3, 4], &two), ("grouped_matmul", "x"));
        assert_names(product(&[2, 3], &[3, 4], &two), ("grouped_matmul", "weight"));
        assert_names(product(&[2, 3], &[2, 4, 3], &two), ("grouped_matmul", "weight"));
        assert_names(product(&[2, 3], &[3, 3, 4], &two), ("grouped_matmul", "groups"));
        assert_names(route(&ones(&[2, 3]), RouteOptions::top(4)), ("route", "top_k"));
        let dispatch = Dispatch::new(&two.view(&[2, 1])?, 2)?;
        assert_names(permute_tokens(&ones(&[3, 4]), &dispatch), ("permute", "x"));
        assert_names(unpermute_tokens(&ones(&[3, 4]), &ones(&[2, 1]), &dispatch), ("unpermute", "rows"));
        assert_names(unpermute_tokens(&ones(&[2, 4]), &ones(&[2]), &dispatch), ("unpermute", "weights"));
        Ok(())
    });
}

#[test]
fn groups_changed_since_forward_stop_backward() {
    on_every_device(|on| {
        let (sizes, weight) = (on.ids(&[1, 1]), ones(on, &[2, 3, 4], DType::F32)?);
        let total =
            grouped_matmul(&on.full(&[2, 3], 1.0, DType::F32), &weight, Groups::Counts(&sizes))?.sum()?;
        ops::elementwise::copy(&Context::current(on.0)?, &sizes, &on.ids(&[2, 0]))?;
        assert!(matches!(total.backward(), Err(Error::Modified { op: "grouped_matmul", .. })));
        Ok(())
    });
}
