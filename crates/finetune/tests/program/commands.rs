use std::fs;

use backfuse::Device;
use serde_json::json;

use crate::{backfuse, eval, logged_losses, tiny};

const TINY: &str = "--model model --data text.txt";

#[test]
fn the_list_of_devices_says_what_was_tried_for_an_npu() {
    let listed = backfuse(tiny::workspace().path(), "devices").unwrap();
    assert!(
        listed.starts_with("cpu") && listed.contains("ascend:0") && listed.contains("libascendcl.so"),
        "{listed}"
    );
}

#[test]
fn a_run_repeats_and_never_overwrites_another() {
    let folder = tiny::workspace();
    let train = |more: &str| backfuse(folder.path(), &format!("finetune {TINY} --steps 4{more}"));
    let adapter = |run: &str| fs::read(folder.path().join(run).join("adapter_model.safetensors")).unwrap();
    for more in ["", "", " --seed 1"] {
        train(more).unwrap();
    }
    assert!(train(" --seed 2 --out runs/1").unwrap_err().contains("not an empty folder"));
    assert!(adapter("runs/1") == adapter("runs/2") && adapter("runs/1") != adapter("runs/3"));
}

/// The sequences are long enough for an accelerator to add up three tiles' gradients, whose order then matters.
#[test]
fn a_deterministic_run_repeats_on_long_sequences() {
    let (folder, mut config) = (tiny::workspace(), tiny::config());
    config["max_position_embeddings"] = json!(512);
    tiny::write_json(&folder.path().join("model/config.json"), &config);
    let train = |out: &str, more: &str| {
        let args = format!("finetune {TINY} --dtype f16 --seq-len 512 --batch 1 --steps 2 --out {out}{more}");
        backfuse(folder.path(), &args).unwrap();
        fs::read(folder.path().join(out).join("adapter_model.safetensors")).unwrap()
    };
    let first = train("first", " --deterministic");
    assert!(first == train("second", " --deterministic"));
    // The stand-in shuffles alike in every process, so there the flag shows only as other bits.
    if backfuse_tests::is_stand_in(Device::auto().unwrap()) {
        assert!(first != train("shuffled", ""));
    }
}

#[test]
fn a_fully_trained_model_loads_again() {
    let folder = tiny::workspace();
    backfuse(folder.path(), &format!("finetune {TINY} --full --lr 2e-3 --out trained")).unwrap();
    let (losses, after) = (
        logged_losses(&folder.path().join("trained")),
        eval(folder.path(), "--model trained --data text.txt --seq-len 128"),
    );
    assert!(after["loss"].as_f64().unwrap() < losses[0] - 2.0, "{after} after {losses:?}");
}

#[test]
fn bad_input_is_explained_and_leaves_nothing_behind() {
    let folder = tiny::workspace();
    for (file, bytes) in [("empty.txt", &b""[..]), ("latin1.txt", b"caf\xe9")] {
        fs::write(folder.path().join(file), bytes).unwrap();
    }
    let fails = |args: &str, named: &str| {
        let error = backfuse(folder.path(), &format!("finetune {args}")).unwrap_err();
        assert!(error.contains(named) && !folder.path().join("runs").exists(), "{error}");
    };
    fails("--model model --data empty.txt", "0 tokens");
    fails("--model model --data latin1.txt", "UTF-8");
    fails("--model model --data absent.txt", "absent.txt");
    fails("--model ./absent", "neither a folder");
    fails("--model model --seq-len 257", "at most 256");
    fails("--model model --lora-rank 1000000", "rank");
    fails("--model model --lr nan", "--lr");
    fails("--model model --device cuda:99", "cuda:99 is not available");
    let weights = folder.path().join("model/model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..100_000]).unwrap();
    fails("--model model", "not a whole safetensors file");
}
