//! `check-compiles`: that an op which has run once compiles nothing at any other token count.

use std::{env, process::Command};

use anyhow::{Context, Result, bail, ensure};
use backfuse::{DType, Device};
use backfuse_cuda::Gpu;
use backfuse_tests::{Op, Trial};

use crate::{Selection, map_on_threads};

const TOKENS: [usize; 8] = [2, 1, 7, 64, 300, 1001, 2048, 9001];

/// Since each may take several GB of the card.
const MOST_PROCESSES: usize = 6;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Check the one op in this process, starting from this many tokens
    #[arg(long, hide = true, requires = "op")]
    first: Option<usize>,
}

pub fn run(options: &Options) -> Result<()> {
    let device @ Device::Cuda(ordinal) = options.selection.device()?.0 else {
        bail!("only CUDA compiles kernels")
    };
    let ops = options.selection.ops().filter(|op| !op.axes.is_empty());
    let cases =
        ops.flat_map(|op| options.selection.dtypes(&[DType::Bf16]).iter().map(move |&dtype| (op, dtype)));
    if let Some(first) = options.first {
        return cases
            .into_iter()
            .try_for_each(|(op, dtype)| check(op, dtype, first, device, Gpu::get(ordinal)?));
    }
    // A process for each, since one op's kernels would hide another's.
    let cases = Vec::from_iter(
        cases.flat_map(|case| [TOKENS[0], TOKENS[TOKENS.len() - 1]].map(|first| (case, first))),
    );
    let program = env::current_exe()?;
    let passed = map_on_threads(&cases, MOST_PROCESSES, |((op, dtype), first)| {
        let args =
            format!("check-compiles --device={device} --op={} --dtype={dtype} --first={first}", op.name);
        Command::new(&program).args(args.split(' ')).status().is_ok_and(|status| status.success())
    });
    let failed = passed.iter().filter(|passed| !**passed).count();
    println!("token counts: {} passed, {failed} failed", cases.len() - failed);
    ensure!(failed == 0, "a new token count compiles a kernel");
    Ok(())
}

fn check(op: &Op, dtype: DType, first: usize, device: Device, gpu: &Gpu) -> Result<()> {
    let step = |tokens| {
        let axes = op.axes.split(" x ").zip((op.shapes)(device)[0]);
        let shape = Vec::from_iter(axes.map(|(name, &len)| match name {
            "rows" | "tokens" => tokens,
            "batch" => 1,
            _ => len,
        }));
        let case = (op.benchmark)(&shape, dtype).context("a shape of its own")?.case;
        anyhow::Ok(Trial { case, seed: 0, varied: false }.instance(device)?.run(|_| Ok(()))?)
    };
    step(first)?;
    let before = gpu.programs();
    TOKENS.into_iter().try_for_each(step)?;
    let new =
        Vec::from_iter(gpu.programs().iter().filter(|it| !before.contains(it)).map(ToString::to_string));
    ensure!(new.is_empty(), "{} in {dtype}, after {first} tokens, compiled {new:?}", op.name);
    Ok(())
}
