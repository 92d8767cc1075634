//! `bench`: forward plus backward through autograd, beside the floor and the peers, in one run.

mod overhead;
mod peers;
mod report;
mod timing;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use backfuse::{Context, DType, Device, Var, ops::elementwise};
use backfuse_tests::{Benchmark, Op, Trial, Worst, is_stand_in};

use self::{
    peers::Peers,
    report::Row,
    timing::{Timer, interleave},
};
use crate::{Selection, stand_in::NOTICE as STAND_IN_NOTICE};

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
    /// f32, bf16 or f16; may be repeated [default: f32 and bf16 on the CPU, bf16 elsewhere]
    #[arg(long)]
    dtype: Vec<DType>,
    /// Also time PyTorch eager, torch.compile, Liger-Kernel and candle, or torch_npu on an NPU
    #[arg(long)]
    peers: bool,
}

type Shape = Box<[usize]>;

fn parse_shape(text: &str) -> Result<Shape> {
    text.split('x').map(|len| Ok(len.parse::<std::num::NonZeroUsize>()?.get())).collect()
}

pub fn run(options: &Options) -> Result<()> {
    let (device, description) = options.selection.device()?;
    if is_stand_in(device) {
        println!("{STAND_IN_NOTICE}");
    }
    let mut peers = options.peers.then(|| Peers::start(device)).transpose()?.flatten();
    let versions = peers.as_ref().map_or("no peers", Peers::versions).to_owned();
    println!("{device} ({description}); {versions}");
    let usual: &[_] = if device == Device::Cpu { &[DType::F32, DType::Bf16] } else { &[DType::Bf16] };
    let mut rows = Vec::new();
    for op in options.selection.ops().filter(|op| !op.axes.is_empty()) {
        let shapes = if options.shape.is_empty() {
            (op.shapes)(device).to_vec()
        } else {
            options.shape.iter().map(|shape| &**shape).collect()
        };
        for shape in shapes {
            for &dtype in if options.dtype.is_empty() { usual } else { &options.dtype } {
                rows.push(measure(op, shape, dtype, device, peers.as_mut())?);
                device.release_idle_memory()?;
            }
        }
    }
    let mut ceilings = Vec::new();
    if !rows.is_empty() {
        ceilings.push(measure_copy(device, peers.as_mut())?);
    }
    for dtype in
        DType::FLOATS.into_iter().filter(|&dtype| rows.iter().any(|row| row.flops > 0 && row.dtype == dtype))
    {
        ceilings.push(measure_square(device, dtype, peers.as_mut())?);
    }
    if options.selection.includes("autograd") && device == Device::Cpu {
        rows.push(overhead::measure(peers.as_mut())?);
    }
    let results = report::print(&rows, &ceilings);
    options.selection.write_json(&serde_json::json!({"device": device.to_string(), "hardware": description, "peers": versions, "results": results}))
}

fn measure(op: &Op, shape: &[usize], dtype: DType, device: Device, peers: Option<&mut Peers>) -> Result<Row> {
    let Some(Benchmark { case, bytes, flops }) = (op.benchmark)(shape, dtype) else {
        anyhow::bail!("{} takes a shape of {}", op.name, op.axes)
    };
    eprintln!("timing {} {shape:?} {dtype}", op.name);
    let instance = |seed| Trial { case: case.clone(), seed, varied: false }.instance(device);
    let worst = Worst::of(&instance(0)?.compare_windows()?);
    ensure!(worst.passes(), "{case:?} is wrong, so it is not timed: {worst}");

    let ctx = Context::current(device)?;
    let count = ROTATED_BYTES.div_ceil(bytes).min(MOST_SETS);
    let sets = (1..=count as u64).map(instance).collect::<Result<Vec<_>, _>>()?;
    for loss_grad in sets.iter().flat_map(|set| &set.upstream).filter(|upstream| upstream.rank() == 0) {
        elementwise::fill(&ctx, loss_grad, 1.0)?;
    }
    let mut sets = sets.iter().cycle();
    let step = || sets.next().map_or(Ok(()), |set| set.run(|_| Ok(())).and_then(|()| set.drop_grads()));
    let row = Row { op: op.name, shape: shape.to_vec(), dtype, bytes, flops, times: BTreeMap::new() };
    interleave(row, Timer::new(ctx, step)?, peers.map(|peers| (peers, count)))
}

/// Reading and writing a large buffer.
fn measure_copy(device: Device, peers: Option<&mut Peers>) -> Result<Row> {
    let (ctx, count) = (Context::current(device)?, if device == Device::Cpu { 1 << 26 } else { 1 << 29 });
    let (source, timer_ctx) = (elementwise::randn(&ctx, &[count], DType::F32, 1.0, 0)?, ctx.clone());
    let row = Row {
        op: "copy",
        shape: vec![count],
        dtype: DType::F32,
        bytes: 8 * count,
        flops: 0,
        times: BTreeMap::new(),
    };
    interleave(
        row,
        Timer::new(timer_ctx, || elementwise::scale(&ctx, &source, 1.0).map(drop))?,
        peers.map(|peers| (peers, 1)),
    )
}

/// A large square matrix product.
fn measure_square(device: Device, dtype: DType, peers: Option<&mut Peers>) -> Result<Row> {
    let side = if device == Device::Cpu { 2048 } else { 8192 };
    let [a, b] = [
        Var::randn(&[side, side], 1.0, 0, dtype, device)?,
        Var::randn(&[side, side], 1.0, 1, dtype, device)?,
    ];
    let row = Row {
        op: "square",
        shape: vec![side],
        dtype,
        bytes: 0,
        flops: 2 * side.pow(3),
        times: BTreeMap::new(),
    };
    interleave(
        row,
        Timer::new(Context::current(device)?, || a.linear(&b).map(drop))?,
        peers.map(|peers| (peers, 1)),
    )
}
