//! What `run-parity` tells someone with an NPU.

use std::{fs, path::Path};

use serde_json::Value;

use crate::stand_in::*;

struct Run {
    passed: bool,
    printed: String,
    report: String,
    json: Value,
}

impl Run {
    fn new(home: &Path, args: &str, settings: &[(&str, &str)]) -> Run {
        let folder = tempfile::tempdir().unwrap();
        let mut command = command(XTASK, home);
        command.current_dir(&folder).args(args.split(' ')).args(["--report", "report", "--json", "json"]);
        let output = command.envs(settings.iter().copied()).output().unwrap();
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap_or_default();
        let (printed, json) =
            (String::from_utf8(output.stdout).unwrap(), serde_json::from_str(&read("json")));
        Run {
            passed: output.status.success(),
            printed,
            report: read("report"),
            json: json.unwrap_or_default(),
        }
    }

    fn cases<'a>(&'a self, op: &'a str, outcome: &'a str) -> impl Iterator<Item = &'a Value> {
        self.json["cases"]
            .as_array()
            .unwrap()
            .iter()
            .filter(move |case| case["op"] == op && case["outcome"] == outcome)
    }
}

/// The first of them alone sorts.
const TWO_OPS: &str = "run-parity --device ascend --op route --op l1_loss --random 0";

#[test]
fn a_report_names_the_stand_in_first_and_replays_each_case() {
    let run =
        Run::new(home(), "run-parity --device ascend --op layer_norm --op l1_loss --random 1 --seed 7", &[]);
    assert!(
        run.passed && run.printed.starts_with("STAND-IN") && run.report.starts_with("STAND-IN"),
        "{}",
        run.printed
    );
    assert!(run.report.contains("Ascend910B4 stand-in, CANN 8.5.0") && run.json["stand_in"] == true);
    assert_eq!(
        run.report.matches("replay: cargo xtask").count(),
        run.json["cases"].as_array().unwrap().len()
    );
    assert!(
        run.cases("layer_norm", "passed")
            .any(|case| case["route"] == "fused (aclnnLayerNorm, aclnnLayerNormBackward)")
    );
    assert!(run.cases("l1_loss", "passed").all(|case| case["route"] == "composed"));

    let last = run.cases("l1_loss", "passed").last().unwrap();
    let replayed =
        Run::new(home(), last["replay"].as_str().unwrap().strip_prefix("cargo xtask ").unwrap(), &[]);
    assert_eq!(replayed.json["cases"], Value::Array(vec![last.clone()]));
}

#[test]
fn a_device_fault_or_a_crash_fails_only_its_own_case() {
    for (setting, told) in [("STAND_IN_FAULT_IN", "faulted in aclnnSort"), ("STAND_IN_CRASH_IN", "SIGABRT")] {
        let run = Run::new(home(), TWO_OPS, &[(setting, "aclnnSort")]);
        assert!(!run.passed && run.cases("route", "failed").count() > 0, "{}", run.printed);
        assert!(
            run.cases("route", "failed").all(|case| case["at"].as_str().unwrap().contains(told)),
            "{}",
            run.printed
        );
        assert!(run.cases("l1_loss", "passed").count() > 0 && run.cases("l1_loss", "failed").count() == 0);
    }
}

#[test]
fn refusals_are_counted_apart_and_are_no_pass() {
    let run = Run::new(home_without(&[], &["aclnnSort"]).path(), TWO_OPS, &[]);
    let refused = run.cases("route", "refused").count();
    assert!(
        !run.passed && refused > 0 && run.printed.contains(&format!("0 failed, {refused} refused")),
        "{}",
        run.printed
    );
    assert!(run.report.contains("missing operators: aclnnSort"));
}

#[test]
fn a_header_that_disagrees_stops_the_run_before_any_case() {
    let home = home_without(&[], &[]);
    let (folder, header) = (
        home.path().join("include/aclnnop"),
        "struct aclOpExecutor; int aclnnSort(void *workspace, int size, aclOpExecutor *executor, void *stream);",
    );
    fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join("aclnn_sort.h"), header)).unwrap();
    let run = Run::new(home.path(), TWO_OPS, &[]);
    assert!(!run.passed && !run.printed.contains("l1_loss"), "{}", run.printed);
    assert!(
        run.report.lines().any(|line| line.contains("DISAGREES") && line.contains("aclnnSort")),
        "{}",
        run.report
    );
}
