//! `run-parity`: the verdict on a device.

mod report;
mod verdict;
mod workers;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use backfuse::{DType, Device};
use backfuse_core::pool::Mode;
use backfuse_tests::{Op, Trial};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};

use self::{report::Report, verdict::Verdict, workers::Workers};
use crate::{Selection, headers, map_on_threads};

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
    /// Also run the cases past 2^31 elements, which need 18 GB on the CPU and 56 GB on an accelerator
    #[arg(long)]
    large: bool,
    /// Only the cases with these numbers, as a report gives them
    #[arg(long, value_name = "N,..", value_delimiter = ',', requires = "op")]
    case: Vec<usize>,
    /// Where to write every case's result [default: target/parity-DEVICE.txt]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Judge the cases that another process names on the standard input
    #[arg(long, hide = true)]
    serve: bool,
}

/// A trial, with its place in the run and among its op's.
struct Planned {
    index: usize,
    op: &'static str,
    number: usize,
    /// `None` for a large case.
    dtype: Option<DType>,
    trial: Trial,
}

pub fn run(options: &Options) -> Result<()> {
    let (device, description) = options.selection.device()?;
    if Mode::current() == Mode::Reuse {
        Mode::Poison.select();
    }
    let plan = plan(options, device);
    if options.serve {
        return workers::serve(|index| Verdict::of(&plan[index], device));
    }
    let mut report = Report::start(options, device, description)?;
    let is_npu = matches!(device, Device::Ascend(_));
    if is_npu {
        // Calling a function that we have misdeclared could do anything.
        report.headers(headers::check_installed())?;
    }

    // A vendor's operator that faults takes its process's device with it, or the process itself.
    let workers = (is_npu && options.case.len() != 1).then(Workers::default);
    let judge = |case: &Planned| {
        workers.as_ref().map_or_else(|| Verdict::of(case, device), |workers| workers.ask(case))
    };
    for group in plan.chunk_by(|a, b| (a.op, a.dtype) == (b.op, b.dtype)) {
        let threads = match (group[0].dtype, &workers) {
            (None, _) => 1,
            (_, Some(_)) => workers::MOST,
            _ => usize::MAX,
        };
        report.add(group, map_on_threads(group, threads, judge))?;
    }
    let ended = workers.map_or(Ok(()), Workers::finish).and_then(|()| Ok(backfuse::ascend::shutdown()?));
    ensure!(report.finish(ended)?, "parity did not pass on {device}");
    Ok(())
}

fn plan(options: &Options, device: Device) -> Vec<Planned> {
    let of_op = |op: &'static Op| {
        let small = DType::FLOATS
            .map(|dtype| trials(op, dtype, options).into_iter().map(move |trial| (Some(dtype), trial)));
        let large = if options.large { (op.large)(device) } else { Vec::new() };
        let large = large.into_iter().map(|case| (None, Trial { case, seed: options.seed, varied: false }));
        small.into_iter().flatten().chain(large).enumerate().map(|(number, case)| (op.name, number, case))
    };
    let chosen = options
        .selection
        .ops()
        .flat_map(of_op)
        .filter(|case| options.case.is_empty() || options.case.contains(&case.1))
        .filter(|(.., (dtype, _))| {
            dtype.is_none_or(|dtype| options.selection.dtypes(&DType::FLOATS).contains(&dtype))
        });
    chosen
        .enumerate()
        .map(|(index, (op, number, (dtype, trial)))| Planned { index, op, number, dtype, trial })
        .collect()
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
