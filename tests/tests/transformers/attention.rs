//! Attention's error in 16 bits, beside that of PyTorch on the same kind of device.

use backfuse::{Causal, Context, Device, Masking, Result, SdpaOptions, ops::sdpa};
use safetensors::SafeTensors;

use crate::peer::{cases, read, relative_error, run_python};

#[test]
fn attention_errs_at_most_twice_as_much_as_pytorch() {
    let bytes = run_python(include_str!("attention.py"));
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(cases(&file).len(), 24);
    for device in backfuse_tests::devices().unwrap() {
        let worst = cases(&file).into_iter().map(|case| worst_ratio(&file, case, device).unwrap());
        println!("{device}: at most {:.2} times PyTorch's error", worst.fold(0.0, f32::max));
    }
}

fn worst_ratio(file: &SafeTensors<'_>, case: &str, device: Device) -> Result<f32> {
    let (ctx, inputs) = (Context::current(device)?, read(file, case, "input", device)?);
    let causal = if case.starts_with("causal") { Causal::TopLeft } else { Causal::No };
    let (masking, options) =
        (Masking { mask: inputs.get(4), ..Masking::default() }, SdpaOptions { causal, ..Default::default() });
    let (out, saved) =
        sdpa::forward_with(&ctx, [&inputs[1], &inputs[2], &inputs[3]], masking, options, [true; 3])?;
    let ours = [out].into_iter().chain(sdpa::backward(&ctx, &saved, &inputs[0])?.into_iter().flatten());
    let peer = if matches!(device, Device::Cuda(_)) { "cuda" } else { "cpu" };
    let (theirs, exact) = (read(file, case, peer, Device::Cpu)?, read(file, case, "exact", Device::Cpu)?);
    assert_eq!(theirs.len(), 4, "PyTorch has no {peer}");
    let mut worst = 0f32;
    for (index, ours) in ours.enumerate() {
        let error = |got: &backfuse::Tensor| {
            Ok::<_, backfuse::Error>(relative_error(&got.to_f32_vec()?, &exact[index].to_vec()?))
        };
        let ratio = error(&ours)? / error(&theirs[index])?;
        assert!(ratio <= 2.0, "result {index} of {case} on {device} has {ratio} times PyTorch's error");
        worst = worst.max(ratio);
    }
    Ok(worst)
}
