//! Three kernels of one shape: a block keeps a tile of rows in shared memory and streams the other side
//! past it. Backward runs once over queries and once over keys, which costs two more products than a
//! single pass would, but needs no atomics and so repeats bit for bit.

use std::{f32::consts::LOG2_E, sync::Arc};

use backfuse_cuda::{Arg, Grid, MATRIX_UNITS, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use super::{FRAGMENTS, PLACES, Side, grads_arg};
use crate::{BackwardPass, Problem};

macro_rules! source {
    ($engine:literal) => {
        Source(&[
            MATRIX_UNITS,
            FRAGMENTS,
            PLACES,
            ("tiles.cuh", include_str!("tiles.cuh")),
            ($engine, include_str!($engine)),
            ("scores.cuh", include_str!("scores.cuh")),
            ("kernels.cu", include_str!("kernels.cu")),
        ])
    };
}

static WITH_FMA: Source = source!("fma.cuh");
static WITH_MMA: Source = source!("mma.cuh");
static WITH_WGMMA: Source = source!("wgmma.cuh");

const SECTION_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Forward,
    GradQ,
    GradKv,
    GradK,
    GradV,
}

impl Stage {
    /// What follows `GradQ`. With wide heads, the sums of both gradients would not fit in registers.
    fn of_keys(dtype: DType, size: usize) -> &'static [Stage] {
        if is_wide(dtype, size) { &[Stage::GradK, Stage::GradV] } else { &[Stage::GradKv] }
    }
}

fn is_wide(dtype: DType, size: usize) -> bool {
    dtype != DType::F32 && size > 128
}

/// What a program is compiled for.
#[derive(Clone, Copy)]
struct Variant {
    dtype: DType,
    sizes: [usize; 2],
    mask: Option<DType>,
    is_capped: bool,
    drops: bool,
}

impl Variant {
    fn of(problem: &Problem<'_>) -> Variant {
        Variant {
            dtype: problem.inputs[0].dtype(),
            sizes: [problem.size, problem.value_size],
            mask: problem.mask.as_ref().map(Tensor::dtype),
            is_capped: problem.softcap.is_some(),
            drops: problem.dropout.is_some(),
        }
    }

    fn plain(dtype: DType, size: usize) -> Variant {
        Variant { dtype, sizes: [size; 2], mask: None, is_capped: false, drops: false }
    }
}

struct Plan {
    program: Program,
    warps: usize,
    shared_memory: usize,
}

impl Plan {
    fn new(specs: Specs, stage: Stage, Variant { dtype, sizes, mask, is_capped, drops }: Variant) -> Plan {
        let padded = sizes[0].max(sizes[1]).next_power_of_two().max(64);
        let resident_tiles = if stage == Stage::Forward { 1 } else { 2 };
        // Two streamed tiles, double-buffered, three numbers for each of their rows, and each warp's part of a mask.
        let shared = |(warps, cols): (usize, usize)| {
            let entries = mask.map_or(0, |mask| warps * 16 * (cols * mask.size() + 16));
            (resident_tiles * warps * 16 + 4 * cols) * padded * dtype.size() + 24 * cols + entries
        };
        // The largest tiles that leave room for a second block, whose products overlap this one's softmax.
        let roomy = |&tile: &(usize, usize)| {
            shared(tile) <= (specs.shared_memory / 2).max(Specs::PORTABLE.shared_memory)
        };
        // Wide heads gain more from `wgmma`, which needs 64 columns, than from a second block.
        let (warps, cols) = match specs.wgmma && is_wide(dtype, padded) {
            true => [(8, 64), (4, 64)].into_iter().find(|&tile| shared(tile) <= specs.shared_memory),
            false => [(4, 64), (4, 32), (2, 16)].into_iter().find(roomy),
        }
        .unwrap_or((1, 16));
        let source = match dtype {
            DType::F32 => &WITH_FMA,
            _ if specs.wgmma && cols == 64 => &WITH_WGMMA,
            _ => &WITH_MMA,
        };
        let program = Program::new(source)
            .dtype("T", dtype)
            .dtype("Mask", mask.unwrap_or(DType::Bool))
            .number("MASKED", mask.is_some())
            .number("CAPPED", is_capped)
            .number("DROPS", drops)
            .number("SIZE", padded)
            .number("WARPS", warps)
            .number("COLS", cols)
            .number("ALIGNED", sizes.iter().all(|&size| pack_len(dtype, size) == pack_len(dtype, 0)))
            .number("STAGE", stage as usize);
        Plan { program, warps, shared_memory: shared((warps, cols)) }
    }
}

pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let optioned = [
        Variant { mask: Some(DType::Bool), drops: true, ..Variant::plain(dtype, 64) },
        Variant { mask: Some(dtype), is_capped: true, ..Variant::plain(dtype, 64) },
    ];
    let variants = [5, 128, 256].map(|size| Variant::plain(dtype, size)).into_iter().chain(optioned);
    let programs = |variant: Variant| {
        let stages = [Stage::Forward, Stage::GradQ].iter().chain(Stage::of_keys(dtype, variant.sizes[0]));
        stages.map(move |&stage| Plan::new(specs, stage, variant).program)
    };
    variants.flat_map(programs).collect()
}

pub fn forward_program(specs: Specs, problem: &Problem<'_>) -> Program {
    Plan::new(specs, Stage::Forward, Variant::of(problem)).program
}

/// For heads that Hopper's kernels could take.
pub fn backward_programs(specs: Specs, problem: &Problem<'_>) -> [Program; 2] {
    [Stage::GradQ, Stage::GradKv].map(|stage| Plan::new(specs, stage, Variant::of(problem)).program)
}

/// # Safety
/// `rest` must be what follows q, k and v in the kernels' `Tensors`.
unsafe fn launch(stream: &Arc<Stream>, stage: Stage, problem: &Problem<'_>, rest: impl Arg) -> Result<()> {
    let ([q, k, v], mask) = (&problem.inputs, problem.mask.as_ref());
    let plan = Plan::new(stream.gpu().specs(), stage, Variant::of(problem));
    let (entry, side) = match stage {
        Stage::Forward => (c"attend", Side::Queries),
        Stage::GradQ => (c"attend_grad_q", Side::Queries),
        Stage::GradKv | Stage::GradK | Stage::GradV => (c"attend_grad_kv", Side::Keys),
    };
    let strides = [0, 1, 2, 3].map(|axis| mask.map_or(0, |mask| mask.strides()[axis]));
    let cap = problem.softcap.unwrap_or(1.0);
    let [seed, threshold] = problem.dropout.map_or([0; 2], |it| [it.seed, it.draws().threshold.into()]);
    let options = (
        (Tensor::optional_address(mask, stream)?, strides),
        (
            [problem.scale / cap, cap * LOG2_E, problem.boost()],
            [seed, threshold, Tensor::optional_address(problem.seed_offset, stream)?],
        ),
    );
    let tensors = ([q.heads_arg(stream)?, k.heads_arg(stream)?, v.heads_arg(stream)?], rest);
    let grid = Grid::new(problem.tiles(side, plan.warps * 16), plan.warps * 32);
    let args: &[&dyn Arg] =
        &[&problem.arg(stream, [problem.section(side, SECTION_BYTES); 2])?, &options, &tensors];
    // SAFETY: sizes and strides are the tensors' own, and their rows are aligned as `ALIGNED` says.
    unsafe { stream.launch(&plan.program, entry, Grid { shared_memory: plan.shared_memory, ..grid }, args) }
}

/// The log sums, and the maxima if there are any.
fn planes(first: u64, statistics: &Tensor) -> [u64; 2] {
    [first, first + (statistics.bytes() / 2) as u64]
}

pub fn forward(stream: &Arc<Stream>, problem: &Problem<'_>, out: &Tensor, statistics: &Tensor) -> Result<()> {
    let mut heads = [Default::default(); 5];
    heads[1] = out.heads_arg_mut(stream)?;
    let rest = (heads, (planes(statistics.address_mut(stream)?, statistics), 0u64));
    // SAFETY: forward uses only these.
    unsafe { launch(stream, Stage::Forward, problem, rest) }
}

/// Makes q's gradient if it is wanted, and the others only `with_keys`. Returns upstream · out for each query.
pub fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    problem: &Problem<'_>,
    pass: &BackwardPass<'_>,
    with_keys: bool,
) -> Result<Tensor> {
    let expected = ctx.empty(&pass.statistics.shape()[1..], DType::F32)?;
    let heads = ([pass.upstream.heads_arg(stream)?, pass.out.heads_arg(stream)?], grads_arg(stream, pass)?);
    let rest =
        (heads, (planes(pass.statistics.address(stream)?, pass.statistics), expected.address_mut(stream)?));
    let of_keys = Stage::of_keys(pass.out.dtype(), problem.size.max(problem.value_size));
    let is_wanted = |stage: &&Stage| match stage {
        Stage::GradK => with_keys && pass.grads[1].is_some(),
        Stage::GradV => with_keys && pass.grads[2].is_some(),
        _ => with_keys,
    };
    for &stage in [Stage::GradQ].iter().chain(of_keys.iter().filter(is_wanted)) {
        // SAFETY: the first kernel fills `expected` for the others.
        unsafe { launch(stream, stage, problem, rest) }?;
    }
    Ok(expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_plan_fits_in_shared_memory() {
        for specs in [Specs::PORTABLE, Specs::H100] {
            for (dtype, size) in DType::FLOATS
                .into_iter()
                .flat_map(|dtype| (1..=crate::MAX_HEAD_SIZE).map(move |size| (dtype, size)))
            {
                let variant = Variant { mask: Some(DType::F32), ..Variant::plain(dtype, size) };
                let plan = Plan::new(specs, Stage::GradKv, variant);
                assert!(plan.shared_memory <= specs.shared_memory, "{dtype} {size}");
            }
        }
    }
}
