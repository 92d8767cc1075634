//! Tensors that a Python script has made.

use std::process::{Command, Stdio};

use backfuse::{DType, Device, Result, Tensor};
use safetensors::{Dtype, SafeTensors};

/// What the script writes.
pub fn run_python(script: &str) -> Vec<u8> {
    let output = Command::new("python3").args(["-c", script]).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "the Python script failed");
    output.stdout
}

/// Every case has a first input.
pub fn cases<'a>(file: &'a SafeTensors<'_>) -> std::collections::BTreeSet<&'a str> {
    file.names().into_iter().filter_map(|name| name.strip_suffix("/input0")).collect()
}

/// The tensors `case/role0`, `case/role1` and so on.
pub fn read(file: &SafeTensors<'_>, case: &str, role: &str, device: Device) -> Result<Vec<Tensor>> {
    let views = (0..).map_while(|index| file.tensor(&format!("{case}/{role}{index}")).ok());
    let dtype = |stored| match stored {
        Dtype::F32 => DType::F32,
        Dtype::BF16 => DType::Bf16,
        Dtype::F16 => DType::F16,
        Dtype::BOOL => DType::Bool,
        _ => DType::I64,
    };
    views.map(|view| Tensor::from_bytes(view.data(), view.shape(), dtype(view.dtype()), device)).collect()
}

/// The length of the difference, over the length of `expected`.
pub fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    let length =
        |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
    length(&mut got.iter().zip(expected).map(|(a, b)| a - b)) / length(&mut expected.iter().copied())
}
