//! Views, versions, random numbers and memory from elsewhere.

use backfuse::{Context, DType, Device, Error, ForeignMemory, Layout, Tensor, Var, ops::elementwise};
use proptest::{collection::vec, prelude::*};

use crate::{common::*, runner};

#[test]
fn a_reshaped_view_keeps_the_row_major_order() {
    let cases = vec((1..4usize, 1..3usize), 1..5).prop_flat_map(|axes| {
        let order = Just(Vec::from_iter(0..axes.len())).prop_shuffle();
        let factors = Just(Vec::from_iter(axes.iter().map(|&(len, _)| len))).prop_shuffle();
        (Just(axes), order, factors, 0..5usize)
    });
    let outcome = runner(1000).run(&cases, |(axes, order, factors, merged)| {
        let stored = Vec::from_iter(axes.iter().map(|(len, step)| len * step));
        let mut view =
            On(Device::Cpu).tensor(&Vec::from_iter(0..stored.iter().product::<usize>() as i64), &stored);
        for (axis, &(len, step)) in axes.iter().enumerate() {
            view = view.slice(axis, 0, len, step)?;
        }
        let (view, (outer, inner)) = (view.permute(&order)?, factors.split_at(merged.min(factors.len())));
        let shape = [&[outer.iter().product()], inner].concat();
        let reshaped = elementwise::reshape(&Context::current(Device::Cpu)?, &view, &shape)?;
        prop_assert_eq!((reshaped.shape(), reshaped.to_vec::<i64>()?), (&shape[..], view.to_vec()?));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_copy_within_one_tensor_reads_the_old_values_and_raises_the_version() {
    on_every_device(|on| {
        let square = on.tensor(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2]);
        let (flipped, before) = (square.transpose(0, 1)?, square.version());
        elementwise::copy(&Context::current(on.0)?, &flipped, &square)?;
        assert_close(&square, &[1.0, 3.0, 2.0, 4.0]);
        assert!(square.version() > before);
        Ok(())
    });
}

#[test]
fn random_numbers_are_normal_and_depend_on_the_seed_alone() {
    let on_cpu = On(Device::Cpu).randn(&[200_001], 5, DType::F32).value().to_f32_vec().unwrap();
    let moment = |power| on_cpu.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / on_cpu.len() as f64;
    assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.01 && (moment(4) - 3.0).abs() < 0.1);
    on_every_device(|on| {
        assert_within(on.randn(&[200_001], 5, DType::F32).value(), &on_cpu, |_| 1e-5);
        let other = on.randn(&[200_001], 6, DType::F32).mul(&on.tensor(&on_cpu, &[200_001]).into())?;
        assert!(other.mean()?.item()?.abs() < 0.01);
        Ok(())
    });
}

#[test]
fn foreign_memory_is_used_where_it_lies_and_never_reused() {
    let mut values = vec![1.0f32, 2.0, 3.0, 4.0];
    let address = values.as_mut_ptr().expose_provenance();
    // SAFETY: the vector's heap block stays put until its owner drops it.
    let memory = unsafe { ForeignMemory::new(Device::Cpu, address, 16, values) };
    let tensor = Tensor::from_foreign(memory, Layout::strided(&[2], &[2], 1).unwrap(), DType::F32).unwrap();
    assert!(!tensor.is_exclusive());
    assert!(tensor.with_layout(Layout::contiguous(&[5]).unwrap()).is_err());
    assert_close(Var::from(tensor).sum().unwrap().value(), &[6.0]);
}

#[test]
fn a_write_during_a_read_is_an_error() {
    let tensor = On(Device::Cpu).tensor(&[1.0f32], &[1]);
    let _reader = tensor.read().unwrap();
    assert_eq!(elementwise::fill(&Context::current(Device::Cpu).unwrap(), &tensor, 0.0), Err(Error::InUse));
}

#[test]
fn functions_keep_their_tails_and_special_values() {
    on_every_device(|on| {
        let (inf, nan) = (f32::INFINITY, f32::NAN);
        let inputs = [-inf, -60.0, -1e-20, 0.0, 1e-42, 0.499, 0.501, 1.0, 1.000_001, 60.0, 3e38, inf, nan];
        let x = Var::from(on.tensor(&inputs, &[inputs.len()]));
        type Function = fn(f64) -> f64;
        let functions: [(Var, Function); 6] = [
            (x.log()?, f64::ln),
            (x.tanh()?, f64::tanh),
            (x.sigmoid()?, |x| 1.0 / (1.0 + (-x).exp())),
            (x.log_sigmoid()?, |x| x.min(0.0) - (-x.abs()).exp().ln_1p()),
            (x.clamp(-1.0, 2.0)?, |x| x.clamp(-1.0, 2.0)),
            (on.full(&[], 1.0, DType::F32).minimum(&x)?, |x| if x > 1.0 { 1.0 } else { x }),
        ];
        for (got, function) in functions {
            for (value, input) in got.value().to_f32_vec()?.into_iter().zip(inputs) {
                let expected = function(input.into()) as f32;
                let is_close = value == expected || (value / expected - 1.0).abs() < 1e-5;
                assert!(
                    is_close || value.is_nan() && expected.is_nan(),
                    "{value} for {input}, not {expected}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn no_chain_of_views_overflows_or_leaves_the_storage() {
    let (tensor, vast) = (On(Device::Cpu).tensor(&[1.0f32, 2.0], &[2]), 1 << 58);
    for (shape, strides, offset) in [
        (&[2][..], &[usize::MAX][..], 0),
        (&[3], &[1 << 63], 0),
        (&[1], &[1], usize::MAX),
        (&[2], &[1], 1),
        (&[2, 2], &[1], 0),
        (&[1 << 32, 1 << 32], &[0, 0], 0),
        (&[1; 9], &[0; 9], 0),
    ] {
        let view = Layout::strided(shape, strides, offset).and_then(|layout| tensor.with_layout(layout));
        assert!(matches!(view, Err(Error::Argument { .. })), "{shape:?} {strides:?} {offset}");
    }
    assert!(Tensor::from_slice::<f32>(&[], &[1 << 32, 1 << 32], Device::Cpu).is_err());
    let to_the_end = |empty: Tensor, _| empty.view(&[0, vast])?.narrow(1, vast - 1, 1);
    let empty = tensor.narrow(0, 0, 0).and_then(|empty| (0..100).try_fold(empty, to_the_end));
    assert_eq!(empty.and_then(|empty| empty.to_f32_vec()), Ok(Vec::new()));
}

#[test]
fn a_recipe_cannot_swap_in_borrowed_memory() {
    let (ctx, tensor) = (Context::current(Device::Cpu).unwrap(), On(Device::Cpu).tensor(&[1.0f32], &[1]));
    tensor.recompute_with(&[], |_, _| {
        let mut values = vec![1.0f32];
        // SAFETY: the vector's heap block stays put until its owner drops it.
        let memory =
            unsafe { ForeignMemory::new(Device::Cpu, values.as_mut_ptr().expose_provenance(), 4, values) };
        Tensor::from_foreign(memory, Layout::contiguous(&[1])?, DType::F32)
    });
    assert!(matches!(tensor.save().get(&ctx, "test"), Err(Error::Argument { argument: "recipe", .. })));
}

#[test]
fn a_transposed_copy_keeps_every_bit_in_every_tile() {
    on_every_device(|on| {
        let ctx = Context::current(on.0)?;
        for dtype in [DType::I16, DType::I32, DType::I64] {
            for [batch, rows, cols] in [[1, 4, 8], [3, 67, 131], [2, 200, 9], [1, 5, 1100], [1, 128, 1024]] {
                // Each element is its own place, in the low bytes.
                let element = |at: usize| at.to_le_bytes().into_iter().take(dtype.size());
                let stored = Vec::from_iter((0..batch * rows * cols).flat_map(element));
                let columns =
                    Tensor::from_bytes(&stored, &[batch, cols, rows], dtype, on.0)?.transpose(1, 2)?;
                let place =
                    |at: usize| at / (rows * cols) * rows * cols + at % cols * rows + at / cols % rows;
                let expected = Vec::from_iter((0..batch * rows * cols).map(place).flat_map(element));
                assert!(
                    elementwise::contiguous(&ctx, &columns)?.to_bytes()? == expected,
                    "{dtype} {rows} {cols}"
                );
            }
        }
        Ok(())
    });
}
