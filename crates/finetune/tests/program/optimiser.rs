//! The library's flat optimiser, which the program's steps rest on.

use backfuse::{
    AdamW, AdamWOptions, Context, DType, Device, FlatAdamW, Result, Tensor, Var,
    ops::elementwise::{copy, fill},
};

use crate::assert_close;

const SHAPES: [&[usize]; 4] = [&[7], &[3, 50], &[130], &[2, 3, 5]];

fn random(seed: u64, dtype: DType, device: Device) -> [Var; 4] {
    SHAPES.map(|shape| Var::randn(shape, 1.0, seed + shape[0] as u64, dtype, device).unwrap())
}

fn values<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<f64> {
    tensors.into_iter().flat_map(|tensor| tensor.to_f32_vec().unwrap()).map(f64::from).collect()
}

fn set_grads(parameters: &[Var], grads: &[Var]) -> Result<()> {
    let ctx = Context::current(grads[0].device())?;
    parameters
        .iter()
        .zip(grads)
        .try_for_each(|(parameter, grad)| copy(&ctx, &parameter.grad().unwrap(), grad.value()))
}

#[test]
fn a_flat_step_equals_one_for_each_parameter_and_skips_what_is_not_finite() -> Result<()> {
    for device in backfuse_tests::devices()? {
        for dtype in [DType::F32, DType::Bf16] {
            let options = AdamWOptions { lr: 0.1.into(), weight_decay: 0.5, ..Default::default() };
            let mut together = random(0, dtype, device);
            let mut flat = FlatAdamW::new(&mut together, options.clone())?;
            assert!(
                together
                    .iter()
                    .all(|weight| (weight.value().layout().offset() * dtype.size()).is_multiple_of(256))
            );

            let (apart, mut each) =
                (random(0, dtype, device).map(|weight| weight.trainable().unwrap()), Vec::new());
            for weight in &apart {
                weight.set_main_grad(Var::full(weight.shape(), 0.0, DType::F32, device)?.value().clone())?;
                let weight_decay = if weight.shape().len() == 1 { 0.0 } else { options.weight_decay };
                each.push(AdamW::new(
                    std::slice::from_ref(weight),
                    AdamWOptions { weight_decay, ..options.clone() },
                )?);
            }
            for (step, spoilt) in [(1000, f32::NAN), (2000, f32::INFINITY)] {
                fill(&Context::current(device)?, &together[1].grad().unwrap(), spoilt)?;
                assert!(!flat.step()?.item()?.is_finite());
                assert!(values([flat.grads()]).iter().all(|&grad| grad == 0.0));

                let grads = random(step, DType::F32, device);
                set_grads(&together, &grads).and(set_grads(&apart, &grads))?;
                let norm =
                    values(grads.iter().map(Var::value)).iter().map(|grad| grad * grad).sum::<f64>().sqrt();
                assert_close(&values([&flat.step()?]), &[norm], 1e-6);
                each.iter_mut().try_for_each(AdamW::step)?;
            }
            assert_eq!(values(together.iter().map(Var::value)), values(apart.iter().map(Var::value)));
        }
    }
    Ok(())
}

#[test]
#[ignore = "takes 40 GB on the device"]
fn a_flat_step_reaches_past_two_billion_elements() -> Result<()> {
    let device = Device::auto()?;
    let mut parameters =
        [[1 << 16, 1 << 15], [3, 5]].map(|shape| Var::full(&shape, 1.0, DType::Bf16, device).unwrap());
    let mut flat = FlatAdamW::new(
        &mut parameters,
        AdamWOptions { lr: 0.5.into(), weight_decay: 0.0, ..Default::default() },
    )?;
    parameters[1].sum()?.backward()?;
    assert_close(&values([&flat.step()?]), &[15f64.sqrt()], 1e-6);
    assert_eq!(
        values([parameters[1].value(), &parameters[1].grad().unwrap()]),
        [[0.5; 15], [0.0; 15]].concat()
    );
    Ok(())
}
