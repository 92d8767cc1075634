//! `bench`: forward plus backward through autograd, beside the floor and the peers, in one run.

pub mod chart;
mod draw;
mod job;
mod overhead;
mod peers;
mod report;
mod timing;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use backfuse::{Context, DType, Device, Var, no_grad, ops::elementwise};
use backfuse_cpu::parallel::Team;
use backfuse_tests::{Benchmark, Trial, Worst, is_stand_in};

use self::{
    job::{Job, Manner, footprint},
    peers::Peers,
    report::{Row, Run},
    timing::{Timer, interleave},
};
use crate::Selection;

/// Inputs are rotated until this much has passed, so that none is still in a cache.
const ROTATED_BYTES: usize = 512 << 20;
const MOST_SETS: usize = 256;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Such as 8192x128256, in place of the op's usual shapes; may be repeated
    #[arg(long, value_name = "AxB..", requires = "op", value_parser = parse_shape)]
    shape: Vec<Shape>,
    #[command(flatten)]
    manner: Manner,
    /// Draw this many cases at random from what models use: the op, dtype, shape, layout, direction and threads
    #[arg(long, value_name = "N", conflicts_with_all = ["shape", "Manner"])]
    draw: Option<usize>,
    /// Seeds the draw
    #[arg(long, default_value_t = 0, requires = "draw")]
    seed: u64,
    /// Only the drawn cases with these numbers, counted from 0
    #[arg(long, value_name = "N,..", value_delimiter = ',', requires = "draw")]
    case: Vec<usize>,
    /// Also time PyTorch eager, torch.compile, Liger-Kernel and candle, or torch_npu on an NPU
    #[arg(long)]
    peers: bool,
    /// Leave torch.compile out of the peers, for a quick look: it takes seconds for each case
    #[arg(long, requires = "peers")]
    no_compile: bool,
}

type Shape = Box<[usize]>;

fn parse_shape(text: &str) -> Result<Shape> {
    text.split('x').map(|len| Ok(len.parse::<std::num::NonZeroUsize>()?.get())).collect()
}

pub fn run(options: &Options) -> Result<()> {
    let (device, hardware) = options.selection.device()?;
    if is_stand_in(device) {
        println!("{}", xtask::stand_in::NOTICE);
    }
    let mut peers = options.peers.then(|| Peers::start(device, !options.no_compile)).transpose()?.flatten();
    let versions = peers.as_ref().map_or("no peers", Peers::versions).to_owned();
    println!("{device} ({hardware}); {versions}");
    let mut results = Vec::new();
    for job in jobs(options, device) {
        eprintln!("timing {job}");
        results.push(on_threads(job.manner, || measure(job, device, peers.as_mut()))?);
        device.release_idle_memory()?;
    }
    let mut ceilings = Vec::new();
    for one_thread in BTreeSet::from_iter(results.iter().map(|row| row.job.manner.one_thread)) {
        let manner = Manner { one_thread, ..Manner::default() };
        ceilings.push(on_threads(manner, || measure_copy(manner, device, peers.as_mut()))?);
        let products = results.iter().filter(|row| row.flops > 0 && row.job.manner.one_thread == one_thread);
        for dtype in BTreeSet::from_iter(products.map(|row| &row.job.dtype)) {
            ceilings
                .push(on_threads(manner, || measure_square(manner, dtype.parse()?, device, peers.as_mut()))?);
        }
    }
    if options.selection.includes("autograd") && options.draw.is_none() && device == Device::Cpu {
        results.push(overhead::measure(peers.as_mut())?);
    }
    let seed = options.draw.map(|_| options.seed);
    let mut run = Run { device: device.to_string(), hardware, peers: versions, seed, results, ceilings };
    run.find_floors();
    run.print();
    options.selection.write_json(&serde_json::to_value(run)?)
}

fn jobs(options: &Options, device: Device) -> Vec<Job> {
    let ops = Vec::from_iter(options.selection.ops().filter(|op| !op.axes.is_empty()));
    if let Some(count) = options.draw {
        let drawn = draw::jobs(&ops, options.selection.dtypes(&DType::FLOATS), device, options.seed);
        let is_chosen = |number: &usize| options.case.is_empty() || options.case.contains(number);
        return (0..count).zip(drawn).filter(|(number, _)| is_chosen(number)).map(|(_, job)| job).collect();
    }
    let usual: &[_] = if device == Device::Cpu { &[DType::F32, DType::Bf16] } else { &[DType::Bf16] };
    let (given, mut jobs) = (Vec::from_iter(options.shape.iter().map(|shape| &**shape)), Vec::new());
    for op in ops {
        for shape in if given.is_empty() { (op.shapes)(device) } else { &given } {
            let dtypes = options.selection.dtypes(usual).iter();
            jobs.extend(dtypes.map(|&dtype| Job::new(op.name, shape, dtype, options.manner)));
        }
    }
    jobs
}

fn on_threads<T>(manner: Manner, body: impl FnOnce() -> T) -> T {
    if manner.one_thread { Team { size: 1, run: None }.scope(body) } else { body() }
}

fn measure(job: Job, device: Device, peers: Option<&mut Peers>) -> Result<Row> {
    let (benchmark, Manner { layout, forward, .. }) = (job.benchmark()?, job.manner);
    let Benchmark { case, bytes, flops, forward_flops } = &benchmark;
    let first = layout.arrangement(&case.operands()[0]);
    let instance = |seed| Trial { case: case.clone(), seed, varied: false }.instance_to_time(device, first);
    let worst = Worst::of(&instance(0)?.compare_windows()?);
    ensure!(worst.passes(), "{case:?} is wrong, so it is not timed: {worst}");

    let ctx = Context::current(device)?;
    let count = ROTATED_BYTES.div_ceil(footprint(&benchmark).max(*bytes)).min(MOST_SETS);
    let sets = (1..=count as u64).map(instance).collect::<Result<Vec<_>, _>>()?;
    for loss_grad in sets.iter().flat_map(|set| &set.upstream).filter(|upstream| upstream.rank() == 0) {
        elementwise::fill(&ctx, loss_grad, 1.0)?;
    }
    let row = if forward {
        // Each input is read once, and each output written once, unless the whole op needs less.
        let outputs = no_grad(|| case.run(&sets[0].inputs))?;
        let touched: usize = sets[0].inputs.iter().chain(&outputs).map(|var| var.value().bytes()).sum();
        Row::new(job, touched.min(*bytes), *forward_flops)
    } else {
        Row::new(job, *bytes, *flops)
    };
    let mut sets = sets.iter().cycle();
    let step = || {
        let set = sets.next().expect("at least one");
        match forward {
            true => no_grad(|| case.run(&set.inputs)).map(drop),
            false => set.run(|_| Ok(())).and_then(|()| set.drop_grads()),
        }
    };
    interleave(row, Timer::new(ctx, step)?, peers.map(|peers| (peers, count)))
}

/// Reading and writing a large buffer.
fn measure_copy(manner: Manner, device: Device, peers: Option<&mut Peers>) -> Result<Row> {
    let (ctx, count) = (Context::current(device)?, if device == Device::Cpu { 1 << 26 } else { 1 << 29 });
    let source = elementwise::randn(&ctx, &[count], DType::F32, 1.0, 0)?;
    interleave(
        Row::new(Job::new("copy", &[count], DType::F32, manner), 8 * count, 0),
        Timer::new(ctx.clone(), || elementwise::scale(&ctx, &source, 1.0).map(drop))?,
        peers.map(|peers| (peers, 1)),
    )
}

/// A large square matrix product.
fn measure_square(manner: Manner, dtype: DType, device: Device, peers: Option<&mut Peers>) -> Result<Row> {
    let side = if device == Device::Cpu { 2048 } else { 8192 };
    let matrix = |seed| Var::randn(&[side, side], 1.0, seed, dtype, device);
    let (a, b) = (matrix(0)?, matrix(1)?);
    interleave(
        Row::new(Job::new("square", &[side], dtype, manner), 0, 2 * side.pow(3)),
        Timer::new(Context::current(device)?, || a.linear(&b).map(drop))?,
        peers.map(|peers| (peers, 1)),
    )
}
