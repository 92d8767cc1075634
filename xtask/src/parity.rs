//! `run-parity`: the verdict on a device.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, ensure};
use backfuse::{DType, Device};
use backfuse_core::pool::Mode;
use backfuse_tests::{Op, Trial, Worst};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};
use serde_json::json;

use crate::{Selection, map_on_threads};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Seeds the data, the strides and the random cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Random cases for each op and dtype, beside the fixed ones
    #[arg(long, default_value_t = 10, value_name = "N")]
    random: usize,
    /// Also run the cases past 2^31 elements, which need 18 GB on the CPU and 56 GB on a GPU
    #[arg(long)]
    large: bool,
}

struct Outcome {
    trial: Trial,
    worst: Worst,
}

pub fn run(options: &Options) -> Result<()> {
    let (device, description) = options.selection.device()?;
    if Mode::current() == Mode::Reuse {
        Mode::Poison.select();
    }
    println!("{device} ({description}), seed {}", options.seed);
    println!("{:<16} {:<6} {:>5} {:>12} {:>10}", "op", "dtype", "cases", "worst error", "its bound");
    let (mut report, mut failed) = (Vec::new(), 0);
    for op in options.selection.ops() {
        let mut groups: Vec<_> = DType::FLOATS
            .iter()
            .map(|&dtype| (dtype.to_string(), trials(op, dtype, options), false))
            .collect();
        if options.large {
            groups.push((
                "large".into(),
                (op.large)(device)
                    .into_iter()
                    .map(|case| Trial { case, seed: options.seed, varied: false })
                    .collect(),
                true,
            ));
        }
        for (label, trials, large) in groups.into_iter().filter(|(_, trials, _)| !trials.is_empty()) {
            let judge = |trial: &Trial| Outcome { trial: trial.clone(), worst: judge(trial, device, large) };
            let outcomes =
                if large { trials.iter().map(judge).collect() } else { map_on_threads(&trials, judge) };
            failed += summarise(op, &label, &outcomes);
            if outcomes.iter().any(|outcome| !outcome.worst.passes()) {
                let (seed, random, large) =
                    (options.seed, options.random, if large { " --large" } else { "" });
                println!(
                    "  replay: cargo xtask run-parity --device {device} --op {} --seed {seed} --random {random}{large}",
                    op.name
                );
            }
            report.extend(outcomes.iter().map(|Outcome { trial, worst }| {
                json!({"op": op.name, "case": format!("{trial:?}"), "passed": worst.passes(), "error": worst.error, "bound": worst.bound, "at": worst.place})
            }));
        }
    }
    println!("{} passed, {failed} failed", report.len() - failed);
    options.selection.write_json(&json!({"device": device.to_string(), "hardware": description, "seed": options.seed, "cases": report}))?;
    ensure!(failed == 0 && !report.is_empty(), "parity did not pass on {device}");
    Ok(())
}

/// Each fixed case as a model lays it out and with varied strides, then the random cases.
fn trials(op: &Op, dtype: DType, options: &Options) -> Vec<Trial> {
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(options.seed), ..Config::default() });
    let strategy = (op.arbitrary)(dtype);
    let random =
        (0..options.random).map(|_| (strategy.new_tree(&mut runner).expect("no filters").current(), true));
    let fixed = (op.cases)(dtype).into_iter().flat_map(|case| [(case.clone(), false), (case, true)]);
    let seeds = (0..).map(|index| options.seed.wrapping_mul(1_000_003).wrapping_add(index));
    fixed.chain(random).zip(seeds).map(|((case, varied), seed)| Trial { case, seed, varied }).collect()
}

/// An error or a panic is a failure of this case alone.
fn judge(trial: &Trial, device: Device, large: bool) -> Worst {
    let compare = || match large {
        true => device.release_idle_memory().and_then(|()| trial.instance(device)?.compare_windows()),
        false => trial.compare(device),
    };
    let failure = |place| Worst { place, error: f64::INFINITY, bound: 0.0 };
    match catch_unwind(AssertUnwindSafe(compare)) {
        Ok(Ok(comparisons)) => Worst::of(&comparisons),
        Ok(Err(error)) => failure(error.to_string()),
        Err(_) => failure("it panicked".into()),
    }
}

/// Prints one line, and one more for each failure. Returns how many failed.
fn summarise(op: &Op, label: &str, outcomes: &[Outcome]) -> usize {
    let failures: Vec<_> = outcomes.iter().filter(|outcome| !outcome.worst.passes()).collect();
    let worst = outcomes
        .iter()
        .map(|outcome| &outcome.worst)
        .max_by(|a, b| a.ratio().total_cmp(&b.ratio()))
        .expect("a case");
    let verdict = if failures.is_empty() { "ok" } else { "FAILED" };
    println!(
        "{:<16} {label:<6} {:>5} {:>12.2e} {:>10.2e}  {verdict}",
        op.name,
        outcomes.len(),
        worst.error,
        worst.bound
    );
    failures.iter().for_each(|Outcome { trial, worst }| println!("  {trial:?}\n    {worst}"));
    failures.len()
}
