use std::fs;

use backfuse::Device;
use backfuse_finetune::data::SAMPLE;
use serde_json::json;

use crate::{assert_close, backfuse, eval, log, logged, logged_losses, tiny};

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
    fails("--model model --clip=-1", "--clip");
    fails("--model model --save-every 0", "--save-every");
    fails("--model model --hold-out 1", "between 0 and 1");
    fails("--model model --eval-every 2", "--eval-data");
    fails("--model model --eval-data absent.txt", "absent.txt");
    fails("--model model --init-adapter model", "adapter_config.json");
    fails("--model model --full --merge", "--merge");
    fails("--resume", "--out");
    fails("--resume --out runs/1", "no run to resume");
    fails("--model model --device cuda:99", "cuda:99 is not available");
    let weights = folder.path().join("model/model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..100_000]).unwrap();
    fails("--model model", "not a whole safetensors file");
}

#[test]
fn sizes_beyond_the_data_take_all_of_it() {
    let folder = tiny::workspace();
    let config = tiny::with(tiny::config(), json!({"max_position_embeddings": 1 << 30}));
    tiny::write_json(&folder.path().join("model/config.json"), &config);
    fs::write(folder.path().join("text.txt"), &SAMPLE[..100]).unwrap();
    let losses = [("fitting", 99, 1), ("absurd", 1 << 30, u64::MAX)].map(|(out, window, most)| {
        let sizes = format!("--seq-len {window} --batch {most} --accumulate {most}");
        backfuse(folder.path(), &format!("finetune {TINY} --device cpu --steps 2 {sizes} --out {out}"))
            .unwrap();
        logged_losses(&folder.path().join(out))
    });
    assert_eq!(losses[0], losses[1]);
}

#[test]
fn the_rate_follows_the_schedules_of_transformers() {
    let folder = tiny::workspace();
    let schedules = [
        ("none", [0.0, 0.5, 1.0, 1.0, 1.0, 1.0]),
        ("linear", [0.0, 0.5, 1.0, 0.75, 0.5, 0.25]),
        ("cosine", [0.0, 0.5, 1.0, 0.853_553_390_593, 0.5, 0.146_446_609_407]),
    ];
    let losses = schedules.map(|(decay, shares)| {
        // Every step takes the whole text, so that only the rate moves the loss.
        fs::write(folder.path().join("text.txt"), &SAMPLE[..100]).unwrap();
        let args = format!(
            "finetune {TINY} --device cpu --steps 6 --lr 1e-2 --warmup 2 --decay {decay} --out {decay}"
        );
        backfuse(folder.path(), &args).unwrap();
        assert_close(&logged(&folder.path().join(decay), "lr"), &shares.map(|share| share * 1e-2), 1e-9);
        logged_losses(&folder.path().join(decay))
    });
    let [none, linear, _] = &losses;
    assert!(none[0] == none[1] && none[..4] == linear[..4] && none[4] != linear[4], "{losses:?}");
}

#[test]
fn the_held_out_loss_is_logged_and_drawn() {
    let folder = tiny::workspace();
    fs::write(folder.path().join("other.txt"), &SAMPLE[..600]).unwrap();
    let args =
        format!("finetune {TINY} --dtype f32 --steps 5 --eval-data other.txt --eval-every 2 --out run");
    let (printed, run) = (backfuse(folder.path(), &args).unwrap(), folder.path().join("run"));
    let steps =
        log(&run).into_iter().filter(|entry| entry["eval_loss"].is_f64()).map(|entry| entry["step"].clone());
    assert_eq!(Vec::from_iter(steps), [2, 4, 5]);
    let (last, after) = (
        logged(&run, "eval_loss")[2],
        eval(folder.path(), "--model model --adapter run --data other.txt --seq-len 128"),
    );
    assert_close(&[last], &[after["loss"].as_f64().unwrap()], 1e-5);
    assert!(printed.contains(&format!("held-out loss {last:.4}")), "{printed}");
    let chart = fs::read_to_string(run.join("loss.svg")).unwrap();
    assert!(chart.contains("Held out") && chart.matches("<circle").count() == 3, "{chart}");
}

#[test]
fn an_adapter_can_be_merged_or_trained_further() {
    let folder = tiny::workspace();
    // One step takes all of it, so the first loss is that of the start.
    fs::write(folder.path().join("text.txt"), &SAMPLE[..400]).unwrap();
    let train = |more: &str| {
        backfuse(folder.path(), &format!("finetune {TINY} --dtype f32 --lr 1e-2 --steps 3 {more}"))
    };
    let loss = |args: &str| {
        eval(folder.path(), &format!("--data text.txt --seq-len 128 {args}"))["loss"].as_f64().unwrap()
    };
    train("--lora-rank 4 --merge --out first").unwrap();
    train("--init-adapter first --out second").unwrap();
    let adapted = loss("--model model --adapter first");
    assert!(adapted < loss("--model model") - 0.1);
    assert_close(
        &[loss("--model first/merged"), logged_losses(&folder.path().join("second"))[0]],
        &[adapted; 2],
        1e-5,
    );
    assert!(train("--init-adapter first --lora-rank 8").unwrap_err().contains("--lora-rank"));
}
