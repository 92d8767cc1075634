use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{Inputs, Options};

static SOURCE: Source = Source(&[("norm.cu", include_str!("norm.cu"))]);

/// How rows are spread over threads.
struct Plan {
    program: Program,
    threads: usize,
    rows_per_block: usize,
}

impl Plan {
    fn new(dtype: DType, weight: DType, width: usize) -> Plan {
        let pack = pack_len(dtype, width);
        let row_packs = width / pack;
        let team = match row_packs.div_ceil(2) {
            few @ ..=32 => few.next_power_of_two(),
            many => many.next_multiple_of(32).min(512),
        };
        let (threads, packs) = (if team <= 32 { 256 } else { team }, row_packs.div_ceil(team).min(4));
        let program = Program::new(&SOURCE)
            .dtype("T", dtype)
            .dtype("W", weight)
            .number("PACK", pack)
            .number("PACKS", packs);
        let program = program
            .number("TEAM", team)
            .number("THREADS", threads)
            .number("RESIDENT", team * packs >= row_packs);
        Plan { program, threads, rows_per_block: threads / team }
    }

    fn of(inputs: &Inputs) -> Plan {
        Plan::new(inputs.x.dtype(), inputs.weight.dtype(), inputs.x.shape()[1])
    }
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    [(dtype, 128), (dtype, 4096), (DType::F32, 123), (dtype, 65536)]
        .map(|(weight, width)| Plan::new(dtype, weight, width).program)
        .into()
}

/// Device code's `Inputs`.
fn describe(stream: &Arc<Stream>, inputs: &Inputs) -> Result<impl backfuse_cuda::Arg> {
    let (Options { eps, offset }, shape) = (inputs.options, inputs.x.shape());
    Ok(((inputs.x.rows_arg(stream)?, inputs.weight.address(stream)?), ([shape[0], shape[1]], [eps, offset])))
}

pub fn forward(stream: &Arc<Stream>, inputs: &Inputs, y: &Tensor) -> Result<()> {
    let plan = Plan::of(inputs);
    let grid = Grid::new(y.shape()[0].div_ceil(plan.rows_per_block), plan.threads);
    // SAFETY: all rows are dense and aligned to a pack, with the sizes given.
    unsafe {
        stream.launch(
            &plan.program,
            c"rms_norm",
            grid,
            &[&describe(stream, inputs)?, &y.rows_arg_mut(stream)?],
        )
    }
}

pub fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    inputs: &Inputs,
    upstream: &Tensor,
    grad_x: Option<&Tensor>,
    needs_weight: bool,
) -> Result<Option<Tensor>> {
    let (plan, entry) = (Plan::of(inputs), c"rms_norm_backward");
    let mut blocks = upstream.shape()[0].div_ceil(plan.rows_per_block);
    if needs_weight {
        // Each block leaves a row of partial sums, so there are only as many as run at once.
        blocks = blocks.div_ceil(2).min(stream.gpu().resident_blocks(&plan.program, entry, plan.threads)?);
    }
    let partial = needs_weight.then(|| ctx.empty(&[blocks, upstream.shape()[1]], DType::F32)).transpose()?;
    let (grad_x, sums) = (
        Tensor::optional_rows_arg_mut(grad_x, stream)?,
        Tensor::optional_rows_arg_mut(partial.as_ref(), stream)?,
    );
    let (inputs, upstream) = (describe(stream, inputs)?, upstream.rows_arg(stream)?);
    // SAFETY: all rows are dense and aligned to a pack, with the sizes given.
    unsafe {
        stream.launch(
            &plan.program,
            entry,
            Grid::new(blocks, plan.threads),
            &[&inputs, &upstream, &grad_x, &sums],
        )
    }?;
    Ok(partial)
}
