//! Every op against its reference, and the promises about bits.

use backfuse::{
    BackwardOptions, Context, DType, Device, Reduction, Result, Tensor, Var, XentOptions, cross_entropy,
    ops::elementwise,
};
use backfuse_tests::{Arrangement, Fill, OPS, Operand, Trial, Worst};
use proptest::{prelude::*, sample::select};

use crate::{common::*, runner};

#[test]
fn random_shapes_strides_dtypes_and_options_match_the_reference() {
    on_every_device(|On(device)| {
        for (op, dtype) in OPS.iter().flat_map(|op| DType::FLOATS.map(|dtype| (op, dtype))) {
            // On a GPU, most new widths need a kernel compiled.
            let outcome = runner(if device == Device::Cpu { 16 } else { 4 }).run(
                &((op.arbitrary)(dtype), any::<u64>()),
                |(case, seed)| {
                    let worst = Worst::of(&Trial { case, seed, varied: true }.compare(device)?);
                    prop_assert!(worst.passes(), "{worst}");
                    Ok(())
                },
            );
            outcome.unwrap_or_else(|failure| panic!("on {device}: {failure}"));
        }
        Ok(())
    });
}

/// Outputs and gradients of a case too large for one task, as bytes.
fn results(trial: &Trial, device: Device) -> Result<Vec<Vec<u8>>> {
    let instance = trial.instance(device)?;
    let outputs = instance
        .run(|outputs| Ok(outputs.iter().map(|output| output.value().clone()).collect::<Vec<_>>()))?;
    outputs
        .into_iter()
        .chain(instance.inputs.iter().filter_map(Var::grad))
        .map(|tensor| tensor.to_bytes())
        .collect()
}

const SHAPES: [(&str, &[usize]); 21] = [
    ("xent", &[301, 12_007]),
    ("xent_options", &[1603, 40_001]),
    ("xent_soft", &[1603, 20_001]),
    ("linear_xent", &[700, 8, 50_257]),
    ("norm", &[2100, 1601]),
    ("add_norm", &[2100, 1601]),
    ("gated_norm", &[26_000, 128]),
    ("layer_norm", &[90, 40_008]),
    ("norm_rope", &[2, 700, 9, 3, 192]),
    ("rope_interleaved", &[2, 700, 9, 3, 192]),
    ("swiglu_clamped", &[1100, 3001]),
    ("embed_frequent", &[6000, 500, 256]),
    ("grouped_matmul", &[40, 9000, 136, 520]),
    ("route", &[3000, 128, 8]),
    ("dispatch", &[900, 16, 4, 1001]),
    ("l1_loss", &[1100, 3001]),
    ("rope", &[2, 700, 9, 3, 192]),
    ("swiglu", &[1100, 3001]),
    ("sdpa", &[2, 4, 2, 300, 64]),
    ("embed_grad_add", &[3000, 500, 256]),
    ("matmul", &[301, 700, 203]),
];

fn sizeable_trials() -> impl Iterator<Item = Trial> {
    let trial = |(name, shape): (&str, _), dtype| {
        let benchmark = OPS.iter().find(|op| op.name == name).and_then(|op| (op.benchmark)(shape, dtype));
        Trial { case: benchmark.unwrap().case, seed: 1, varied: false }
    };
    SHAPES.into_iter().flat_map(move |shape| [DType::F32, DType::Bf16].map(|dtype| trial(shape, dtype)))
}

#[test]
fn results_repeat_bit_for_bit_whatever_the_thread_count() {
    let pools = [1, 5].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    on_every_device(|On(device)| {
        for trial in sizeable_trials() {
            let [one, many] = pools.each_ref().map(|pool| pool.install(|| results(&trial, device)));
            assert!(one? == many?, "{trial:?} on {device}");
        }
        Ok(())
    });
}

/// The f32 cases are large enough for the CPU's streaming stores, with rows that are not aligned for them.
#[test]
fn sizeable_cases_match_the_reference_in_sampled_windows() {
    on_every_device(|On(device)| {
        for trial in sizeable_trials() {
            let worst = Worst::of(&trial.instance(device)?.compare_windows()?);
            assert!(worst.passes(), "{trial:?} on {device}: {worst}");
        }
        Ok(())
    });
}

#[test]
fn cross_entropy_gives_the_same_bits_however_buffers_are_reused() {
    on_every_device(|On(device)| {
        let cases = (
            select(&DType::FLOATS[..]),
            1..9usize,
            select(&[3usize, 1003, 40_001][..]),
            select(&Arrangement::ALL[..]),
            any::<u64>(),
        );
        let outcome = runner(if device == Device::Cpu { 40 } else { 12 }).run(
            &cases,
            |(dtype, rows, classes, arrangement, seed)| {
                let ctx = Context::current(device)?;
                let target = Operand::fixed(&[rows], DType::I64, Fill::Indices(classes, Some(-100))).make(
                    device,
                    Arrangement::Dense,
                    seed,
                )?;
                let run =
                    |reduction,
                     [in_place, overwrite_logits, dense]: [bool; 3],
                     upstream: &Tensor|
                     -> Result<[Tensor; 2]> {
                        let logits = Operand::normal(&[rows, classes], dtype)
                            .filled(Fill::Normal(4.0))
                            .make(device, arrangement, seed)?;
                        let logits =
                            Var::from(if dense { elementwise::cast(&ctx, &logits, dtype)? } else { logits })
                                .trainable()?;
                        let loss = cross_entropy(
                            &logits,
                            &target,
                            XentOptions {
                                reduction,
                                in_place,
                                overwrite_logits,
                                loss_dtype: Some(DType::F32),
                                ..Default::default()
                            },
                        )?;
                        loss.backward_with(upstream, BackwardOptions { retain_graph: true })?;
                        let first = grad(&logits);
                        if !in_place {
                            logits.zero_grad()?;
                            loss.backward_with(upstream, BackwardOptions::default())?;
                            assert_same_bits(&grad(&logits), &first);
                        }
                        Ok([loss.value().clone(), first])
                    };
                let (one, scalar) = (On(device).tensor(&[1.0f32], &[]), On(device).tensor(&[0.3f32], &[]));
                let per_row = elementwise::exp(&ctx, On(device).randn(&[rows], seed, DType::F32).value())?;
                for (reduction, upstream) in
                    [(Reduction::Mean, &scalar), (Reduction::Sum, &one), (Reduction::None, &per_row)]
                {
                    let plain = run(reduction, [false; 3], upstream)?;
                    for reuse in [
                        [true, false, false],
                        [false, true, false],
                        [true, true, false],
                        [false, false, true],
                    ] {
                        run(reduction, reuse, upstream)?
                            .iter()
                            .zip(&plain)
                            .for_each(|(got, expected)| assert_same_bits(got, expected));
                    }
                }
                if dtype != DType::F16 {
                    let ([_, summed], [_, unreduced]) =
                        (run(Reduction::Sum, [false; 3], &one)?, run(Reduction::None, [false; 3], &per_row)?);
                    assert_same_bits(
                        &unreduced,
                        &elementwise::mul_as(&ctx, &summed, &per_row.view(&[rows, 1])?, dtype)?,
                    );
                }
                Ok(())
            },
        );
        outcome.unwrap_or_else(|failure| panic!("on {device}: {failure}"));
        Ok(())
    });
}
