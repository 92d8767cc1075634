use backfuse::{DType, Device};
use backfuse_finetune::{
    data::{Corpus, SAMPLE},
    train::Trainer,
};

use crate::tiny;

fn losses(dtype: DType, device: Device) -> impl Iterator<Item = f32> {
    let corpus = Corpus::new(SAMPLE.bytes().map(i32::from).collect(), 96).unwrap();
    let mut trainer = Trainer::new(tiny::model(dtype, device), Default::default()).unwrap();
    let batches: Vec<_> = corpus.batches(8, Some(0)).take(200).collect();
    batches.into_iter().map(move |batch| trainer.step(&[batch], 1e-3).unwrap().wait().unwrap().loss)
}

#[test]
fn all_weights_train_alike_on_every_device_and_in_every_dtype() {
    let mut on_cpu = Vec::new();
    for loss in losses(DType::Bf16, Device::Cpu) {
        on_cpu.push(loss);
        if loss < on_cpu[0] - 2.0 {
            break;
        }
    }
    assert!(on_cpu.len() < 200, "the loss did not fall by 2 nats: {on_cpu:?}");
    for (device, dtype) in backfuse_tests::devices()
        .unwrap()
        .into_iter()
        .flat_map(|device| DType::FLOATS.map(|dtype| (device, dtype)))
    {
        let gap = on_cpu
            .iter()
            .zip(losses(dtype, device))
            .map(|(expected, got)| (got / expected - 1.0).abs())
            .fold(0.0, f32::max);
        println!("{dtype} on {device} is within {gap:.1e} of bf16 on the CPU over {} steps", on_cpu.len());
        assert!(gap < 0.02);
    }
}

#[test]
fn each_token_is_predicted_once_in_a_pass() {
    let corpus = Corpus::new((0..11).collect(), 4).unwrap();
    let batch = corpus.batches(3, Some(5)).next().unwrap();
    let mut pairs: Vec<_> = batch
        .inputs
        .iter()
        .copied()
        .zip(batch.targets.iter().copied())
        .filter(|&(_, target)| target >= 0)
        .collect();
    pairs.sort_unstable();
    assert_eq!(pairs, (0..10).map(|id| (id, id + 1)).collect::<Vec<_>>());
    assert_eq!((batch.shape, batch.tokens()), ([3, 4], 10));
}
