//! The program and its parts, on SmolLM2-135M and on a tiny random model.

mod commands;
mod models;
mod safetensors;
mod smollm;
mod tiny;
mod training;

use std::{path::Path, process::Command};

use serde_json::Value;

/// Runs the program in `folder`: what it printed, or its error. A panic fails the test.
fn backfuse(folder: &Path, args: &str) -> Result<String, String> {
    // A bundle has the program one folder above its tests.
    let bundled = std::env::current_exe().unwrap().with_file_name("../backfuse");
    let program = if bundled.is_file() { bundled } else { env!("CARGO_BIN_EXE_backfuse").into() };
    let output = Command::new(program).current_dir(folder).args(args.split(' ')).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(matches!(output.status.code(), Some(0..=2)), "{error}");
    if output.status.success() { Ok(out) } else { Err(error) }
}

fn eval(folder: &Path, args: &str) -> Value {
    serde_json::from_str(&backfuse(folder, &format!("eval --json {args}")).unwrap()).unwrap()
}

fn logged_losses(run: &Path) -> Vec<f64> {
    let log = std::fs::read_to_string(run.join("log.jsonl")).unwrap();
    let loss = |(index, line)| {
        let entry: Value = serde_json::from_str(line).unwrap();
        assert_eq!(entry["step"], index + 1);
        assert!(
            ["grad_norm", "lr", "tokens_per_s", "peak_bytes"]
                .iter()
                .all(|key| entry[key].as_f64().unwrap() > 0.0),
            "{line}"
        );
        entry["loss"].as_f64().unwrap()
    };
    log.lines().enumerate().map(loss).collect()
}
