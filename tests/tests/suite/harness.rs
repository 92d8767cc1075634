//! The references and their bounds are themselves right.

use backfuse::{DType, Device};
use backfuse_core::Real;
use backfuse_tests::{Comparison, OPS, Trial, Worst, devices};
use proptest::prelude::*;

use crate::runner;

#[test]
fn reference_gradients_match_finite_differences() {
    const STEP: f64 = 1e-5;
    for op in &OPS {
        let outcome = runner(12).run(&((op.arbitrary)(DType::F32), any::<u64>()), |(case, seed)| {
            let [inputs, upstream] =
                Trial { case: case.clone(), seed, varied: false }.instance(Device::Cpu)?.reals()?;
            let (grads, operands) = (case.reference(&inputs, &upstream).grads, case.operands());
            for (index, grad) in grads.iter().enumerate() {
                // One irregular direction tests every element at once.
                let direction = |at: usize| (at as f64 * 1.7 + 0.3).sin();
                let outputs = |step: f64| {
                    let mut moved = inputs.clone();
                    moved[index]
                        .iter_mut()
                        .enumerate()
                        .for_each(|(at, x)| *x = Real::exact(x.value + step * direction(at)));
                    Vec::from_iter(
                        case.reference(&moved, &upstream)
                            .outputs
                            .into_iter()
                            .take(case.differentiable_outputs())
                            .flatten(),
                    )
                };
                let changes = outputs(STEP)
                    .into_iter()
                    .zip(outputs(-STEP))
                    .map(|(after, before)| (after.value - before.value) / (2.0 * STEP));
                let measured: f64 = changes
                    .zip(upstream.concat())
                    .filter(|(change, _)| !change.is_nan())
                    .map(|(change, dy)| change * dy.value)
                    .sum();
                let start = f64::from(operands[index].main_grad.unwrap_or(0.0));
                let terms = grad.iter().enumerate().map(|(at, grad)| (grad.value - start) * direction(at));
                let (predicted, magnitude) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                prop_assert!(
                    (measured - predicted).abs() <= 1e-6 * magnitude + 1e-7,
                    "input {index}: {measured} against {predicted}"
                );
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{failure}"));
    }
}

/// Each fault must show in most of the fixed cases that have such a result, for every result of every op.
#[test]
fn a_dropped_tail_or_a_wrong_scale_fails() {
    // An NPU's bounds allow for more roundings.
    let device = devices()
        .unwrap()
        .into_iter()
        .find(|device| matches!(device, Device::Ascend(_)))
        .unwrap_or(Device::Cpu);
    let mut unseen = Vec::new();
    for (op, dtype) in OPS.iter().flat_map(|op| DType::FLOATS.map(|dtype| (op, dtype))) {
        let trials =
            (op.cases)(dtype).into_iter().zip(0..).map(|(case, seed)| Trial { case, seed, varied: false });
        let results: Vec<_> = trials.flat_map(|trial| trial.compare(device).unwrap()).collect();
        assert!(Worst::of(&results).passes(), "{} {dtype}: {}", op.name, Worst::of(&results));
        let scale = if dtype == DType::F32 { 1.001 } else { 1.02 };
        for name in ["output 0", "output 1", "grad 0", "grad 1", "grad 2"] {
            let mut try_planting = |fault: &str, plant: &dyn Fn(&mut Vec<f64>)| {
                let planted = results.iter().filter(|result| result.name == name).filter_map(|result| {
                    let mut got = result.got.clone();
                    plant(&mut got);
                    (got != result.got).then(|| Worst::of(&[Comparison { got, ..result.clone() }]).passes())
                });
                let (missed, caught): (Vec<_>, Vec<_>) = planted.partition(|&passes| passes);
                if !missed.is_empty() && caught.len() <= missed.len() {
                    unseen.push(format!("{fault} in {name} of {} {dtype}", op.name));
                }
            };
            try_planting("a zero tail", &|got| got.last_mut().into_iter().for_each(|last| *last = 0.0));
            try_planting("an unwritten tail", &|got| {
                got.last_mut().into_iter().for_each(|last| *last = f64::NAN)
            });
            try_planting("a wrong scale", &|got| got.iter_mut().for_each(|value| *value *= scale));
        }
    }
    assert!(unseen.is_empty(), "{unseen:#?}");
}
