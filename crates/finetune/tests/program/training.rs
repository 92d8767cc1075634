use std::sync::Arc;

use backfuse::{
    DType, Device,
    shard::{Collectives, Hccl, Nccl, NcclId},
};
use backfuse_finetune::{
    data::{Corpus, SAMPLE},
    train::{Options, Pending, Trainer},
};

use crate::{assert_close, tiny};

fn losses(dtype: DType, device: Device) -> impl Iterator<Item = f32> {
    let corpus = Corpus::new(SAMPLE.bytes().map(i32::from).collect(), 96).unwrap();
    let mut trainer = Trainer::new(tiny::model(dtype, device), Default::default()).unwrap();
    let mut rows = corpus.order(Some(0));
    let batches: Vec<_> = (0..200).map(|_| corpus.batch(rows.by_ref().take(8))).collect();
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
    let batch = corpus.batch(corpus.order(Some(5)).take(3));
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

/// The losses and gradient norms of four steps of five rows, in micro-batches of `size`. As in a run, each report is
/// read after the next step has been queued.
fn reports(device: Device, size: usize, options: Options) -> Vec<f64> {
    let corpus = Corpus::new(SAMPLE.bytes().map(i32::from).collect(), 32).unwrap();
    let mut trainer = Trainer::new(tiny::model(DType::F32, device), options).unwrap();
    let mut queue = |step: usize| {
        let rows = Vec::from_iter(5 * step..5 * step + 5);
        let batch = |rows: &[usize]| {
            let mut batch = corpus.batch(rows.iter().copied());
            // Rows predict unequal numbers of tokens, and one none.
            for (targets, row) in batch.targets.chunks_mut(32).zip(rows) {
                targets[..row % 5 * 8].fill(-100);
            }
            batch
        };
        trainer.step(&Vec::from_iter(rows.chunks(size).map(batch)), 1e-3).unwrap()
    };
    let read = |pending: Pending| {
        pending.wait().map(|report| [report.loss, report.grad_norm].map(f64::from)).unwrap()
    };
    let mut earlier = queue(0);
    let mut numbers =
        Vec::from_iter((1..4).flat_map(|step| read(std::mem::replace(&mut earlier, queue(step)))));
    numbers.extend(read(earlier));
    numbers
}

#[test]
fn accumulation_equals_one_large_batch() {
    let whole = reports(Device::Cpu, 5, Options::default());
    for device in backfuse_tests::devices().unwrap() {
        for size in [1, 2] {
            assert_close(&reports(device, size, Options::default()), &whole, 1e-4);
        }
    }
}

#[test]
fn a_group_of_one_accelerator_trains_as_none_does() {
    for device in backfuse_tests::devices().unwrap() {
        let group: Arc<dyn Collectives> = match device {
            Device::Cuda(_) => Arc::new(Nccl::join(device, NcclId::new().unwrap(), 0, 1).unwrap()),
            Device::Ascend(_) => Arc::new(Hccl::join(device, &Hccl::new_id(device).unwrap(), 0, 1).unwrap()),
            _ => continue,
        };
        let grouped = reports(device, 2, Options { group: Some(group), ..Options::default() });
        assert_close(&grouped, &reports(device, 2, Options::default()), 1e-4);
    }
}
