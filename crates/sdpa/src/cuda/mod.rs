//! Three kernels of one shape: a block keeps a tile of rows in shared memory and streams the other side
//! past it. Backward runs once over queries and once over keys, which costs two more products than a
//! single pass would, but needs no atomics and so repeats bit for bit.

use std::{f32::consts::LOG2_E, sync::Arc};

use backfuse_cuda::{Arg, Grid, MATRIX_UNITS, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{BackwardPass, Problem};

const TILES: (&str, &str) = ("tiles.cuh", include_str!("tiles.cuh"));
const KERNELS: (&str, &str) = ("sdpa.cu", include_str!("sdpa.cu"));
static WITH_FMA: Source = Source(&[MATRIX_UNITS, TILES, ("fma.cuh", include_str!("fma.cuh")), KERNELS]);
static WITH_MMA: Source = Source(&[MATRIX_UNITS, TILES, ("mma.cuh", include_str!("mma.cuh")), KERNELS]);
static WITH_WGMMA: Source = Source(&[MATRIX_UNITS, TILES, ("wgmma.cuh", include_str!("wgmma.cuh")), KERNELS]);

/// Blocks are ordered so that those running together stream about this much, which stays in the L2 cache.
const SECTION_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Forward,
    GradQ,
    GradKv,
}

struct Plan {
    program: Program,
    warps: usize,
    shared_memory: usize,
}

impl Plan {
    fn new(specs: Specs, stage: Stage, dtype: DType, size: usize) -> Plan {
        let padded = size.next_power_of_two().max(64);
        let resident_tiles = if stage == Stage::Forward { 1 } else { 2 };
        // Two streamed tiles, double-buffered, and two numbers for each of their rows.
        let shared = |(warps, cols): (usize, usize)| {
            (resident_tiles * warps * 16 + 4 * cols) * padded * dtype.size() + 16 * cols
        };
        // The largest tiles that leave room for a second block, whose products overlap this one's softmax.
        let roomy = |&tile: &(usize, usize)| {
            shared(tile) <= (specs.shared_memory / 2).max(Specs::PORTABLE.shared_memory)
        };
        let (warps, cols) = [(4, 64), (4, 32), (2, 16)].into_iter().find(roomy).unwrap_or((1, 16));
        let uses_wgmma = specs.wgmma && cols == 64;
        let source = if dtype == DType::F32 {
            &WITH_FMA
        } else if uses_wgmma {
            &WITH_WGMMA
        } else {
            &WITH_MMA
        };
        let program = Program::new(source)
            .dtype("T", dtype)
            .number("SIZE", padded)
            .number("WARPS", warps)
            .number("COLS", cols);
        let program = program
            .number("ALIGNED", pack_len(dtype, size) == pack_len(dtype, 0))
            .number("STAGE", stage as usize);
        Plan { program, warps, shared_memory: shared((warps, cols)) }
    }

    /// # Safety
    /// `tensors` must be the kernel's second parameter.
    unsafe fn launch(stream: &Arc<Stream>, stage: Stage, problem: &Problem, tensors: &dyn Arg) -> Result<()> {
        let Problem { batch, heads, key_heads, queries, keys, size, reach, scale, .. } = *problem;
        let [q, k, v] = &problem.inputs;
        let plan = Plan::new(stream.gpu().specs(), stage, q.dtype(), size);
        let (entry, units, rows, streamed) = match stage {
            Stage::Forward => (c"attend", batch * heads, queries, keys.div_ceil(problem.group())),
            Stage::GradQ => (c"attend_grad_q", batch * heads, queries, keys.div_ceil(problem.group())),
            Stage::GradKv => (c"attend_grad_kv", batch * key_heads, keys, queries * problem.group()),
        };
        let (tiles, section) = (
            rows.div_ceil(plan.warps * 16),
            (SECTION_BYTES / (2 * streamed * size * q.dtype().size())).clamp(1, units),
        );
        let inputs = [q.heads_arg(stream)?, k.heads_arg(stream)?, v.heads_arg(stream)?];
        let sizes = ([heads, key_heads, queries, keys, size, units, tiles, section], reach as i64);
        let grid = Grid { shared_memory: plan.shared_memory, ..Grid::new(units * tiles, plan.warps * 32) };
        // SAFETY: sizes and strides are the tensors' own, and their rows are aligned as `ALIGNED` says.
        unsafe {
            stream.launch(&plan.program, entry, grid, &[&((inputs, sizes), [scale, scale * LOG2_E]), tensors])
        }
    }
}

/// A program for each regime of this crate's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let stages = |size| {
        [Stage::Forward, Stage::GradQ, Stage::GradKv]
            .map(|stage| Plan::new(specs, stage, dtype, size).program)
    };
    [5, 64, 128, 256].into_iter().flat_map(stages).collect()
}

pub fn forward(stream: &Arc<Stream>, problem: &Problem, out: &Tensor, log_sums: &Tensor) -> Result<()> {
    // SAFETY: this is `Results`.
    unsafe {
        Plan::launch(
            stream,
            Stage::Forward,
            problem,
            &(out.heads_arg_mut(stream)?, log_sums.address_mut(stream)?),
        )
    }
}

pub fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    problem: &Problem,
    pass: &BackwardPass<'_>,
) -> Result<()> {
    let expected = ctx.empty_like(pass.log_sums)?;
    let [grad_q, grad_k, grad_v] = pass
        .grads
        .each_ref()
        .map(|grad| grad.as_ref().map_or(Ok(Default::default()), |grad| grad.heads_arg_mut(stream)));
    let heads = [pass.upstream.heads_arg(stream)?, pass.out.heads_arg(stream)?, grad_q?, grad_k?, grad_v?];
    let tensors = (heads, [pass.log_sums.address(stream)?, expected.address_mut(stream)?]);
    // SAFETY: this is `Gradients`. The first kernel fills `expected` for the second.
    unsafe {
        Plan::launch(stream, Stage::GradQ, problem, &tensors)?;
        if pass.grads[1..].iter().any(Option::is_some) {
            Plan::launch(stream, Stage::GradKv, problem, &tensors)?;
        }
    }
    Ok(())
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
                assert!(
                    Plan::new(specs, Stage::GradKv, dtype, size).shared_memory <= specs.shared_memory,
                    "{dtype} {size}"
                );
            }
        }
    }
}
