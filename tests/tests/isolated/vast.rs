//! Tensors with absurd shapes and little memory: broadcast from one element, or empty.

use backfuse::*;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_pcg::Pcg64Mcg;

use crate::{alone_on_every_device, common::*, every_op::every_op};

/// No machine has memory for the first, and the second nearly overflows.
const VAST: [usize; 2] = [1 << 44, (1 << 58) - 1];

/// Every shape of up to four axes of length 0, 1, 2 or `vast`, with at least one of the last.
fn shapes(vast: usize) -> impl Iterator<Item = Vec<usize>> {
    let shape = move |rank, code: usize| {
        Vec::from_iter((0..rank).map(|axis| [0, 1, 2, vast][code >> (2 * axis) & 3]))
    };
    (1..=4)
        .flat_map(move |rank| (0..1 << (2 * rank)).map(move |code| shape(rank, code)))
        .filter(move |shape| shape.contains(&vast))
}

fn zeros(on: On, shape: &[usize], dtype: DType) -> Result<Var> {
    let value =
        Var::from(Tensor::from_bytes(&[0; 8][..dtype.size()], &[], dtype, on.0)?.broadcast_to(shape)?);
    Ok(value.clone().trainable().unwrap_or(value))
}

fn assert_all_end_well(a: &Var, b: &Var, n: usize) -> Result<()> {
    let outcomes = every_op(a, b, n)?.into_iter().map(|output| output?.sum()?.backward());
    for error in outcomes
        .chain(std::iter::once_with(|| Context::current(a.device())?.synchronize()))
        .filter_map(Result::err)
    {
        let is_clear =
            matches!(error, Error::Argument { .. } | Error::Index { .. } | Error::OutOfMemory { .. });
        assert!(is_clear, "{error} for {a:?}, {b:?} and {n}");
    }
    Ok(())
}

#[test]
fn every_op_on_a_vast_shape_ends_at_once_and_the_device_goes_on() {
    alone_on_every_device(|on| {
        let mut random = Pcg64Mcg::seed_from_u64(0);
        for shape in VAST.into_iter().flat_map(shapes) {
            let Ok(a) = zeros(on, &shape, DType::F32) else { continue };
            assert_all_end_well(&a, &a, 2)?;
            // Lengths that the first has are the likeliest to pass the checks.
            let lens = [&shape[..], &[0, 1, 2]].concat();
            for _ in 0..2 {
                let other = Vec::from_iter(
                    (0..random.random_range(1..=4)).map(|_| *lens.choose(&mut random).unwrap()),
                );
                let dtype = if random.random_ratio(1, 4) { DType::I64 } else { DType::F32 };
                let n = *[0, 1, 2, VAST[0], usize::MAX].choose(&mut random).unwrap();
                if let Ok(b) = zeros(on, &other, dtype) {
                    assert_all_end_well(&a, &b, n).and(assert_all_end_well(&b, &a, n))?;
                }
            }
        }
        assert_all(on.full(&[2], 1.0, DType::F32).sum()?.value(), 2.0);
        Ok(())
    });
}
