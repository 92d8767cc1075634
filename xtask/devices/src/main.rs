//! The tasks of `cargo xtask` that run backfuse. A bundle has this program under the name `xtask`.

mod bench;
mod compiles;
mod faults;
mod headers;
mod kernels;
mod parity;
mod support;

use anyhow::{Context, Result};
use backfuse::{DType, Device};
use backfuse_cpu::simd::Level;
use backfuse_tests::{OPS, Op};
use clap::{Args, Parser, builder::PossibleValuesParser};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Check every op, dtype and option on a device against the f64 reference
    RunParity(parity::Options),
    /// Time forward plus backward, beside the hardware's floor and other libraries
    Bench(bench::Options),
    /// Draw what `bench` wrote as an SVG
    Chart(bench::chart::Options),
    /// Compile every CUDA kernel with NVRTC, which needs no card
    CompileKernels(kernels::Options),
    /// Check on a card that no new token count compiles a kernel
    CheckCompiles(compiles::Options),
    /// Break CUDA kernels one at a time, and check that parity fails on the card
    PlantFaults,
    /// Compare our declarations of CANN with Huawei's headers, which needs no NPU
    CheckHeaders(headers::Options),
    /// List the devices present and the processor's instruction sets, as JSON
    Present,
    /// Run each option on the devices present, and rewrite their columns of the support table
    Support(support::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::RunParity(options) => parity::run(&options),
        Task::Bench(options) => bench::run(&options).and_then(|()| Ok(backfuse::ascend::shutdown()?)),
        Task::Chart(options) => bench::chart::write(&options),
        Task::CompileKernels(options) => kernels::compile_all(&options),
        Task::CheckCompiles(options) => compiles::run(&options),
        Task::PlantFaults => faults::run(),
        Task::CheckHeaders(options) => headers::run_check(&options),
        Task::Present => {
            let devices = Vec::from_iter(Device::all()?.iter().map(Device::to_string));
            let levels = Vec::from_iter(Level::supported().into_iter().map(Level::name));
            println!("{}", serde_json::json!({"devices": devices, "levels": levels}));
            Ok(())
        }
        Task::Support(options) => support::run(&options),
    }
}

/// What `run-parity` and `bench` share.
#[derive(Args)]
struct Selection {
    /// cpu, cuda[:N] or ascend[:N] [default: the first accelerator, or else cpu]
    #[arg(long)]
    device: Option<Device>,
    /// Only this op; may be repeated
    #[arg(long, value_parser = PossibleValuesParser::new(OPS.iter().map(|op| op.name).chain(["autograd"])))]
    op: Vec<String>,
    /// Only f32, bf16 or f16; may be repeated [`bench` leaves out f16 unless told, and on an accelerator f32]
    #[arg(long)]
    dtype: Vec<DType>,
    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<std::path::PathBuf>,
}

impl Selection {
    /// The device and its description; an error if it is absent.
    fn device(&self) -> Result<(Device, String)> {
        let device = self.device.map_or_else(Device::auto, Ok)?;
        Ok((device, device.describe()?))
    }

    fn includes(&self, name: &str) -> bool {
        self.op.is_empty() || self.op.iter().any(|op| op == name)
    }

    fn dtypes<'a>(&'a self, usual: &'a [DType]) -> &'a [DType] {
        if self.dtype.is_empty() { usual } else { &self.dtype }
    }

    fn ops(&self) -> impl Iterator<Item = &'static Op> {
        OPS.iter().filter(|op| self.includes(op.name))
    }

    fn write_json(&self, report: &serde_json::Value) -> Result<()> {
        let Some(path) = &self.json else { return Ok(()) };
        std::fs::write(path, format!("{report:#}\n")).with_context(|| format!("writing {}", path.display()))
    }
}

/// `work` for each item, in order, on up to `most` cores. Plain threads leave rayon's to the ops.
fn map_on_threads<T: Sync, U: Send>(items: &[T], most: usize, work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    let next = std::sync::atomic::AtomicUsize::new(0);
    let take = || next.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    let worker = || {
        std::iter::repeat_with(take)
            .map_while(|index| Some((index, work(items.get(index)?))))
            .collect::<Vec<_>>()
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..std::thread::available_parallelism().map_or(1, usize::from).min(most))
            .map(|_| scope.spawn(worker))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a worker panicked")).collect()
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}
