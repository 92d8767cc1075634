//! Products large enough for a GPU to pad them, or to multiply their edges apart.

use backfuse::{
    Context, DType, Result, Tensor,
    ops::{
        elementwise::{add, cast, copy},
        matmul::{Destination, Epilogue, product_into},
    },
};
use backfuse_tests::{Arrangement, Fill, Operand};

use crate::common::*;

/// Whole numbers from 0 to 3, whose sums are exact in f32 in any order.
fn small_integers(on: On, shape: &[usize], arrangement: Arrangement, seed: u64) -> Result<Tensor> {
    let indices =
        Operand::fixed(shape, DType::I64, Fill::Indices(4, None)).make(on.0, Arrangement::Dense, seed)?;
    let values = Vec::from_iter(indices.to_vec::<i64>()?.into_iter().map(|value| value as f32));
    let tensor = Operand::normal(shape, DType::Bf16).make(on.0, arrangement, seed)?;
    copy(&Context::current(on.0)?, &tensor, &on.tensor(&values, shape)).map(|()| tensor)
}

#[test]
fn odd_sizes_and_unaligned_rows_are_rounded_once() {
    use Arrangement::*;
    let shapes = [[400, 424, 403], [403, 421, 400], [405, 419, 401], [35, 1099, 1801]];
    let layouts = [[Dense; 3], [Padded; 3], [Transposed, Padded, Shifted], [Shifted, Transposed, Padded]];
    on_every_device(|on| {
        let ctx = Context::current(on.0)?;
        let shapes = &shapes[..if on.is_slow() { 1 } else { shapes.len() }];
        for (&[rows, depth, cols], layout) in
            shapes.iter().flat_map(|shape| layouts.map(|layout| (shape, layout)))
        {
            let a = small_integers(on, &[rows, depth], layout[0], 1)?;
            let b = small_integers(on, &[depth, cols], layout[1], 2)?;
            let (bias, exact) =
                (small_integers(on, &[cols], Dense, 3)?, ctx.empty(&[rows, cols], DType::F32)?);
            let to = Destination { out: &exact, epilogue: Epilogue::None, workspace: usize::MAX };
            product_into(
                &ctx,
                &cast(&ctx, &a, DType::F32)?,
                &cast(&ctx, &b, DType::F32)?,
                to,
                Default::default(),
            )?;
            // The second workspace has room for only some of the rows' sums.
            for (epilogue, workspace) in [Epilogue::None, Epilogue::Bias(&bias), Epilogue::Accumulate]
                .into_iter()
                .flat_map(|epilogue| [(epilogue, usize::MAX), (epilogue, 600_000)])
            {
                let out = &small_integers(on, &[rows, cols], layout[2], 4)?;
                let expected = match epilogue {
                    Epilogue::None => exact.clone(),
                    Epilogue::Bias(bias) => add(&ctx, &exact, &cast(&ctx, bias, DType::F32)?)?,
                    Epilogue::Accumulate => add(&ctx, &exact, &cast(&ctx, out, DType::F32)?)?,
                };
                product_into(&ctx, &a, &b, Destination { out, epilogue, workspace }, Default::default())?;
                let is_same = out.to_f32_vec()? == cast(&ctx, &expected, DType::Bf16)?.to_f32_vec()?;
                assert!(is_same, "{rows} {depth} {cols} {layout:?} {epilogue:?} {workspace} on {}", on.0);
            }
        }
        Ok(())
    });
}
