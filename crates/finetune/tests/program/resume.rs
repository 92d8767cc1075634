//! Runs that are killed, stopped, starved of disk or ruined, and then continued.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use backfuse::{DType, Device, safetensors};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::{Map, Value, json};

use crate::{assert_close, backfuse, command, log, logged_losses, outcome, tiny};

pub const START: &str = "finetune --model model --data text.txt --device cpu --seq-len 32 --batch 2";

const CHECKPOINT: &str = "checkpoint.safetensors";

fn files(run: &Path) -> BTreeMap<String, Vec<u8>> {
    let file =
        |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    fs::read_dir(run).unwrap().map(|entry| file(entry.unwrap())).collect()
}

/// Requires the same weights and curve, bit for bit, the same log but for speed and memory, and no stray file.
#[track_caller]
fn assert_same_end(folder: &Path, runs: [&str; 2]) {
    let [got, expected] = runs.map(|run| {
        let mut files = files(&folder.join(run));
        files.retain(|name, _| {
            !["run.json", "log.jsonl", "adapter_config.json", CHECKPOINT].contains(&name.as_str())
        });
        let numbers = |entry: Value| ["loss", "grad_norm", "lr", "eval_loss"].map(|key| entry[key].clone());
        (files, Vec::from_iter(log(&folder.join(run)).into_iter().map(numbers)))
    });
    assert_eq!(got.1, expected.1, "{runs:?}");
    assert_eq!(Vec::from_iter(got.0.keys()), Vec::from_iter(expected.0.keys()), "{runs:?}");
    assert!(got.0 == expected.0 && got.0.keys().any(|name| name.ends_with("model.safetensors")), "{runs:?}");
}

fn spawn(mut command: Command) -> Child {
    command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

/// Starts a run in `run` that does not end by itself, and waits until it has taken two steps.
pub fn start_endless(folder: &Path, launcher: &[&str], run: &str) -> Child {
    let mut child =
        spawn(command(folder, launcher, &format!("{START} --dtype f32 --steps 1000000 --out {run}")));
    while fs::read_to_string(folder.join(run).join("log.jsonl")).unwrap_or_default().lines().count() < 2 {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(2));
    }
    child
}

/// Returns the step at which it stopped.
pub fn stop(mut child: Child, signal: &str, run: &Path) -> usize {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -s {signal} {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(saved_step(run), log(run).len());
    saved_step(run)
}

fn saved_step(run: &Path) -> usize {
    safetensors::File::open(run.join(CHECKPOINT)).unwrap().metadata("step").unwrap().parse().unwrap()
}

#[test]
fn a_run_killed_at_any_moment_resumes_to_the_same_bits() {
    let (workspace, mut random) = (tiny::workspace(), Pcg64Mcg::seed_from_u64(0));
    let folder = workspace.path();
    for (kind, flags) in
        [("lora", "--accumulate 2 --hold-out 0.03 --eval-every 4"), ("full", "--full --dtype f16")]
    {
        let start =
            format!("{START} {flags} --steps 9 --warmup 2 --decay cosine --weight-decay 0.1 --save-every 2");
        let began = Instant::now();
        backfuse(folder, &format!("{start} --out {kind}")).unwrap();
        let whole = began.elapsed();
        for run in (0..10).map(|trial| format!("{kind}{trial}")) {
            let mut child = spawn(command(folder, &[], &format!("{start} --out {run}")));
            thread::sleep(whole.mul_f64(random.random()));
            child.kill().and_then(|()| child.wait()).unwrap();
            let settings = if folder.join(&run).join("run.json").exists() { "finetune" } else { &start };
            backfuse(folder, &format!("{settings} --resume --out {run}")).unwrap();
            assert_same_end(folder, [&run, kind]);
        }
    }
}

#[test]
fn a_run_that_cannot_write_says_so_and_loses_nothing() {
    let workspace = tiny::workspace();
    let folder = workspace.path();
    let fails = |blocks: usize, args: &str, named: &str| {
        let limit = format!("ulimit -f {blocks} && exec \"$0\" \"$@\"");
        let error = outcome(&mut command(folder, &["sh", "-c", &limit], args)).unwrap_err();
        assert!(error.contains(&format!("writing run/{named}")), "{error}");
    };
    backfuse(folder, &format!("{START} --steps 30 --out whole")).unwrap();
    let start = format!("{START} --steps 2 --resume --out run");
    fails(0, &start, "run.json");
    fails(40, &start, "adapter_model.safetensors");
    backfuse(folder, &format!("{start} --save-every 2")).unwrap();
    let checkpoint = files(&folder.join("run")).remove(CHECKPOINT);
    fails(40, "finetune --resume --out run --steps 30", CHECKPOINT);
    fails(2, "finetune --resume --out run --save-every 1h", "log.jsonl");
    assert!(files(&folder.join("run")).remove(CHECKPOINT) == checkpoint);
    backfuse(folder, "finetune --resume --out run").unwrap();
    assert_same_end(folder, ["run", "whole"]);
}

#[test]
fn a_signal_saves_first_and_no_other_process_gets_in() {
    let workspace = tiny::workspace();
    let folder = workspace.path();
    for signal in ["INT", "TERM"] {
        let child = start_endless(folder, &[], signal);
        let intruder = backfuse(folder, &format!("finetune --resume --out {signal} --steps 1"));
        let steps = stop(child, signal, &folder.join(signal)) + 2;
        assert!(intruder.unwrap_err().contains("another process"));
        // From another working folder.
        backfuse(&folder.join(signal), &format!("finetune --resume --out . --steps {steps}")).unwrap();
        backfuse(folder, &format!("{START} --dtype f32 --steps {steps} --out whole{signal}")).unwrap();
        assert_same_end(folder, [signal, &format!("whole{signal}")]);
    }
}

#[test]
fn a_finished_run_is_left_alone_or_extended() {
    let workspace = tiny::workspace();
    let folder = workspace.path();
    backfuse(folder, &format!("{START} --steps 5 --out whole")).unwrap();
    for (run, flags) in [("short", ""), ("timed", " --save-every 0s")] {
        backfuse(folder, &format!("{START} --steps 3 --out {run}{flags}")).unwrap();
        let before = files(&folder.join(run));
        assert_eq!(before.contains_key(CHECKPOINT), run == "timed");
        assert!(
            backfuse(folder, &format!("{START} --lr 5e-4 --resume --out {run}"))
                .unwrap()
                .contains("is finished")
        );
        assert!(backfuse(folder, &format!("{START} --out {run}")).unwrap_err().contains("--resume"));
        assert!(files(&folder.join(run)) == before);
        backfuse(folder, &format!("finetune --resume --out {run} --steps 5")).unwrap();
        assert_same_end(folder, [run, "whole"]);
    }
}

#[test]
fn what_would_make_it_another_run_is_refused_by_name() {
    let workspace = tiny::workspace();
    let (folder, run) = (workspace.path(), workspace.path().join("run"));
    backfuse(folder, &format!("{START} --steps 2 --save-every 2 --out run")).unwrap();
    backfuse(folder, &format!("{START} --steps 1 --full --lr 1e-2 --out other")).unwrap();
    fs::write(
        folder.join("changed.txt"),
        fs::read_to_string(folder.join("text.txt")).unwrap().replacen('e', "a", 1),
    )
    .unwrap();
    let refused = |flags: &str, named: &str| {
        let before = files(&run);
        let error = backfuse(folder, &format!("finetune --resume --out run {flags}")).unwrap_err();
        assert!(error.contains(named) && files(&run) == before, "{error}");
    };
    refused("--steps 1", "has taken 2");
    for flag in [
        "--lr 1e-3",
        "--seed 1",
        "--full",
        "--batch 3",
        "--data changed.txt",
        "--eval-data text.txt",
        "--model other",
    ] {
        refused(&format!("--steps 3 {flag}"), flag.split(' ').next().unwrap());
    }

    let (record, checkpoint) =
        (fs::read_to_string(run.join("run.json")).unwrap(), fs::read(run.join(CHECKPOINT)).unwrap());
    fs::write(run.join(CHECKPOINT), &checkpoint[..checkpoint.len() / 2]).unwrap();
    refused("--steps 3", "not a whole safetensors file");
    fs::write(run.join(CHECKPOINT), by_hand(json!({"version": "2"}), &[])).unwrap();
    refused("--steps 3", "version 2, newer");
    fs::write(run.join("run.json"), r#"{"version": 2}"#).unwrap();
    refused("--steps 3", "version 2, newer");

    // Data may move, and a step may be cut up in another way.
    fs::write(run.join(CHECKPOINT), checkpoint).and(fs::write(run.join("run.json"), record)).unwrap();
    fs::rename(folder.join("text.txt"), folder.join("moved.txt")).unwrap();
    backfuse(folder, "finetune --resume --out run --steps 3 --data moved.txt --batch 1 --accumulate 2")
        .unwrap();
    assert_eq!(log(&run).len(), 3);
}

#[test]
fn a_loss_that_is_not_finite_leaves_the_last_good_checkpoint() {
    let workspace = tiny::workspace();
    let folder = workspace.path();
    // The first step has a rate of 0, and the second, whose own loss is finite, ruins the weights.
    let start = format!("{START} --full --dtype f16 --lr 1e30 --warmup 1");
    for (run, flags) in [("unsaved", ""), ("saved", " --save-every 1")] {
        let error = backfuse(folder, &format!("{start} --out {run}{flags}")).unwrap_err();
        assert!(
            error.contains("the loss is NaN") && !folder.join(run).join("model.safetensors").exists(),
            "{error}"
        );
        assert_eq!(log(&folder.join(run)).len(), 2);
    }
    assert_eq!(saved_step(&folder.join("saved")), 1);
    backfuse(folder, "finetune --resume --out saved --steps 1").unwrap();
    backfuse(folder, &format!("{start} --steps 1 --out whole")).unwrap();
    assert_same_end(folder, ["saved", "whole"]);
}

/// A safetensors file of f32 tensors that each hold one value.
fn by_hand(metadata: Value, tensors: &[(String, &[usize], f32)]) -> Vec<u8> {
    let (mut header, mut data) = (Map::from_iter([("__metadata__".into(), metadata)]), Vec::new());
    for (name, shape, value) in tensors {
        let start = data.len();
        data.extend(value.to_le_bytes().repeat(shape.iter().product()));
        header.insert(
            name.clone(),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}),
        );
    }
    let header = Value::Object(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

#[test]
fn a_run_in_the_first_format_resumes() {
    let workspace = tiny::workspace();
    let (folder, run) = (workspace.path(), workspace.path().join("run"));
    backfuse(folder, &format!("{START} --full --dtype f32 --steps 7 --out run")).unwrap();
    let written: Value = serde_json::from_slice(&fs::read(run.join("run.json")).unwrap()).unwrap();
    let record = json!({
        "version": 1, "rows_per_step": 2, "finished": false,
        "fingerprints": {"model": written["fingerprints"]["model"], "data": written["fingerprints"]["data"]},
        "flags": {
            "model": "model", "data": "text.txt", "device": "cpu", "full": "true", "dtype": "f32", "seq-len": "32",
            "batch": "2", "steps": "8", "lr": "0.125",
        },
    });
    let (weights, mut tensors) = (tiny::model(DType::F32, Device::Cpu).weights.0, Vec::new());
    for (part, value) in [("master", 0.25), ("mean", 1e6), ("mean_square", 4e12)] {
        tensors
            .extend(weights.iter().map(|(name, weight)| (format!("{part}/{name}"), weight.shape(), value)));
    }
    let metadata =
        json!({"version": "1", "step": "7", "rows": "14", "loss_scale": "1", "run": record.to_string()});
    fs::write(run.join(CHECKPOINT), by_hand(metadata, &tensors)).unwrap();
    tiny::write_json(&run.join("run.json"), &record);

    backfuse(folder, "finetune --resume --out run").unwrap();
    assert_eq!(logged_losses(&run).len(), 8);
    // Beside such moments, the eighth step's own gradient is nothing.
    let moved = 0.9e6 / (1.0 - 0.9f64.powi(8)) / (0.999 * 4e12 / (1.0 - 0.999f64.powi(8))).sqrt();
    let norm = safetensors::File::open(run.join("model.safetensors"))
        .unwrap()
        .read("model.norm.weight", Device::Cpu);
    assert_close(&[norm.unwrap().to_f32_vec().unwrap()[0].into()], &[0.25 - 0.125 * moved], 1e-6);
}

/// A stored run is refused if a fingerprint changes, and reads other rows if the shuffle does.
#[test]
fn what_the_first_format_rests_on_stays_as_it_is() {
    use backfuse_finetune::{data::Corpus, model::Weights, run::fingerprint};

    let corpus = Corpus::new((0..30).collect(), 4).unwrap();
    let values = Vec::from_iter((0..200_000).map(|index| index as f32));
    let weight = backfuse::Var::from_slice(&values, &[400, 500], Device::Cpu).unwrap();
    let model = fingerprint(&json!({"b": 1, "a": [0.5]}), &Weights([("weight".into(), weight)].into()));
    let order = Vec::from_iter(corpus.order(Some(7)).take(16));
    assert_eq!(
        [corpus.fingerprint(), model.unwrap()],
        [1_774_474_167_561_688_385, 9_793_358_363_777_370_874]
    );
    assert_eq!(order, [6, 2, 7, 1, 4, 5, 3, 0, 5, 6, 1, 4, 3, 2, 7, 0]);
}
