//! The program and its parts, on SmolLM2-135M and on a tiny random model.

mod commands;
mod data;
mod generate;
mod models;
mod optimiser;
mod ranks;
mod resume;
mod safetensors;
mod smollm;
mod tiny;
mod training;

use std::{path::Path, process::Command};

use serde_json::Value;

/// The program with `args` in `folder`, after the words of a `launcher`, if any.
fn command(folder: &Path, launcher: &[&str], args: &str) -> Command {
    // A bundle has the program one folder above its tests.
    let bundled = std::env::current_exe().unwrap().with_file_name("../backfuse");
    let program = bundled.to_str().filter(|_| bundled.is_file()).unwrap_or(env!("CARGO_BIN_EXE_backfuse"));
    let words = Vec::from_iter(launcher.iter().copied().chain([program]).chain(args.split(' ')));
    let mut command = Command::new(words[0]);
    command.current_dir(folder).args(&words[1..]);
    command
}

/// Runs the program in `folder`: what it printed, or its error. A panic fails the test.
fn backfuse(folder: &Path, args: &str) -> Result<String, String> {
    outcome(&mut command(folder, &[], args))
}

fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(matches!(output.status.code(), Some(0..=2)), "{error}");
    if output.status.success() { Ok(out) } else { Err(error) }
}

fn eval(folder: &Path, args: &str) -> Value {
    serde_json::from_str(&backfuse(folder, &format!("eval --json {args}")).unwrap()).unwrap()
}

/// The lines of a run's log, which must have each step once.
fn log(run: &Path) -> Vec<Value> {
    let entry = |(index, line)| {
        let entry: Value = serde_json::from_str(line).unwrap();
        assert_eq!(entry["step"], index + 1);
        let is_positive = |key: &&str| entry[key].as_f64().unwrap() > 0.0;
        assert!(
            ["grad_norm", "tokens_per_s", "peak_bytes"].iter().all(is_positive) && entry["lr"].is_f64(),
            "{line}"
        );
        entry
    };
    std::fs::read_to_string(run.join("log.jsonl")).unwrap().lines().enumerate().map(entry).collect()
}

fn logged(run: &Path, key: &str) -> Vec<f64> {
    log(run).iter().filter_map(|entry| entry[key].as_f64()).collect()
}

fn logged_losses(run: &Path) -> Vec<f64> {
    logged(run, "loss")
}

/// Requires as many numbers as `expected`, each within `tolerance` of its own, relatively.
#[track_caller]
fn assert_close(got: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(got, expected): (&f64, &f64)| (got - expected).abs() <= tolerance * expected.abs();
    assert!(
        got.len() == expected.len() && got.iter().zip(expected).all(is_close),
        "{got:?}, expected {expected:?}"
    );
}
