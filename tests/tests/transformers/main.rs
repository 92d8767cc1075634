//! Our ops beside the layers of transformers, which `layers.py` runs. A misread formula could otherwise hide in
//! both a kernel and its reference.

mod attention;
mod ours;
mod peer;

use backfuse::{BackwardOptions, DType, Device, Result, Tensor, Var};
use safetensors::SafeTensors;

/// Layers that round where we do, so that their bf16 results differ only where f32 rounding tips the balance.
const ROUNDED_ALIKE: [&str; 10] = [
    "llama_norm",
    "gemma_norm",
    "qwen3_5_norm",
    "gpt_oss_norm",
    "layer_norm",
    "qwen3_5_gated_norm",
    "qwen3_add_norm",
    "qwen3_5_vision_rope",
    "llama_activation",
    "gemma_activation",
];

#[test]
fn outputs_and_gradients_match_the_models_own_layers() {
    let bytes = peer::run_python(include_str!("layers.py"));
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let cases = peer::cases(&file);
    assert!(ROUNDED_ALIKE.iter().all(|layer| cases.contains(&*format!("{layer}/bf16"))));
    for device in backfuse_tests::devices().unwrap() {
        for case in &cases {
            compare(&file, case, device).unwrap_or_else(|error| panic!("{case} on {device}: {error}"));
        }
    }
}

fn compare(file: &SafeTensors<'_>, case: &str, device: Device) -> Result<()> {
    let read = |role| peer::read(file, case, role, device);
    let leaf = |input: Tensor| {
        if input.dtype().is_float() { Var::from(input).trainable() } else { Ok(input.into()) }
    };
    let (layer, inputs) =
        (case.split('/').next().unwrap(), read("input")?.into_iter().map(leaf).collect::<Result<Vec<_>>>()?);
    let (outputs, upstream) = (ours::run(layer, &inputs)?, read("upstream")?);
    Var::backward_from(&Vec::from_iter(outputs.iter().zip(&upstream)), BackwardOptions::default())?;

    let results = [
        ("output", Vec::from_iter(outputs.iter().map(|output| output.value().clone()))),
        ("grad", inputs.iter().filter_map(Var::grad).collect()),
    ];
    for (role, results) in results {
        let theirs = read(role)?;
        assert_eq!(results.len(), theirs.len(), "{case}: {role}s");
        for (index, (got, expected)) in results.iter().zip(&theirs).enumerate() {
            let place = format!("{role} {index} of {case} on {device}");
            assert_eq!((got.shape(), got.dtype()), (expected.shape(), expected.dtype()), "{place}");
            let (is_bf16, got, expected) =
                (got.dtype() == DType::Bf16, got.to_f32_vec()?, expected.to_f32_vec()?);
            let error = peer::relative_error(&got, &expected);
            // transformers takes angles of some hundreds in f32, and rounds each bf16 step.
            assert!(error <= if is_bf16 { 1.0 / 128.0 } else { 2e-5 }, "{place} is off by {error}");
            if is_bf16 && role == "output" && ROUNDED_ALIKE.contains(&layer) {
                let differing = got.iter().zip(&expected).filter(|(a, b)| a != b).count();
                assert!(differing * 200 <= got.len(), "{differing} of {} differ in {place}", got.len());
            }
        }
    }
    Ok(())
}
