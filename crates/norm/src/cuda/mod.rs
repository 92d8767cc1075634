use std::{ffi::CStr, sync::Arc};

use backfuse_cuda::{Arg, Grid, Program, Source, Specs, Stream, knob, pack_len};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{
    Casting, Options, Pass, both,
    options::{Formula, Kind},
};

/// The device code that every norm shares.
pub const BODY: (&str, &str) = ("body.cuh", include_str!("body.cuh"));

static SOURCE: Source = Source(&[BODY, ("norm.cu", include_str!("norm.cu"))]);

/// How a row is spread over threads.
#[derive(Clone, Copy)]
pub struct Spread {
    /// The elements that a thread moves at once.
    pub pack: usize,
    /// The packs that a thread holds.
    pub packs: usize,
    /// The threads of a row. To sum over it, they are a power of two up to a warp, or a whole block.
    pub team: usize,
    /// The threads of a block.
    pub threads: usize,
}

impl Spread {
    fn new(dtype: DType, width: usize) -> Spread {
        let pack = pack_len(dtype, width);
        let team = match (width / pack).div_ceil(knob("PACKS", 2)) {
            few @ ..=32 => few.next_power_of_two(),
            many => many.next_multiple_of(32).min(512),
        };
        // A thread has room for 32 elements, or 16 of f32.
        let packs = (width / pack).div_ceil(team).min((4 * pack_len(dtype, 0) / pack).min(16));
        Spread { pack, packs, team, threads: if team <= 32 { knob("NT", 256) } else { team } }
    }

    /// `program` with the constants that [`BODY`] reads.
    pub fn declare(self, program: Program, formula: &Formula, parameters: DType, width: usize) -> Program {
        (program.dtype("T", formula.dtype).dtype("W", parameters))
            .number("KIND", formula.kind as usize)
            .number("CASTING", formula.casting as usize)
            .number("ROUNDS_UNGATED", formula.rounds_ungated)
            .number("PACK", self.pack)
            .number("PACKS", self.packs)
            .number("TEAM", self.team)
            .number("THREADS", self.threads)
            .number("RESIDENT", self.team * self.packs * self.pack >= width)
            .number("REVERSED", knob("REV", 1))
            .number("MIN_BLOCKS", knob("MINB", 1).min(1024 / self.threads).max(1))
    }

    /// The blocks that take each row once.
    pub fn blocks(self, rows: usize) -> usize {
        rows.div_ceil(self.threads / self.team)
    }

    /// Each block of a backward leaves a row of partial sums, so there are only as many as run at once.
    pub fn summing_blocks(
        self,
        stream: &Stream,
        kernel: (&Program, &'static CStr),
        rows: usize,
    ) -> Result<usize> {
        let resident = stream.gpu().resident_blocks(kernel.0, kernel.1, self.threads)? * knob("WAVES", 1);
        Ok(self.blocks(rows).div_ceil(2).min(resident))
    }
}

/// Device code's `Scaling`.
pub fn scaling_arg(
    stream: &Arc<Stream>,
    formula: &Formula,
    [weight, bias]: [Option<&Tensor>; 2],
    [rows, width]: [usize; 2],
) -> Result<(([u64; 2], [usize; 2]), [f32; 2])> {
    let parameters = [Tensor::optional_address(weight, stream)?, Tensor::optional_address(bias, stream)?];
    Ok(((parameters, [rows, width]), [formula.eps, formula.offset]))
}

fn plan(formula: &Formula, parameters: DType, width: usize) -> (Program, Spread) {
    let spread = Spread::new(formula.dtype, width);
    (spread.declare(Program::new(&SOURCE), formula, parameters, width), spread)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [
        (Kind::Rms, Casting::Llama, dtype, 128),
        (Kind::Rms, Casting::None, DType::F32, 123),
        (Kind::AddRms, Casting::Gemma, dtype, 4096),
        (Kind::GatedRms, Casting::Llama, dtype, 128),
        (Kind::Layer, Casting::Gemma, dtype, 4096),
        (Kind::Layer, Casting::Gemma, dtype, 65_536),
    ];
    let program = |(kind, casting, weight, width)| {
        plan(
            &Formula::new(kind, Options { casting, ..Options::default() }, dtype, Some(weight)),
            weight,
            width,
        )
        .0
    };
    regimes.map(program).into()
}

/// The program, its spread, and device code's `Matrices`.
fn prepare(stream: &Arc<Stream>, pass: &Pass) -> Result<(Program, Spread, impl Arg)> {
    let (parameters, shape) = (pass.parameters.each_ref().map(Option::as_ref), pass.x.shape());
    let dtype = parameters[0].or(parameters[1]).unwrap_or(&pass.x).dtype();
    let (program, spread) = plan(&pass.formula, dtype, shape[1]);
    let matrices = [
        pass.x.rows_arg(stream)?,
        Tensor::optional_rows_arg(pass.side.as_ref(), stream)?,
        Tensor::optional_rows_arg(pass.upstream.as_ref(), stream)?,
        Tensor::optional_rows_arg_mut(pass.outputs[0].as_ref(), stream)?,
        Tensor::optional_rows_arg_mut(pass.outputs[1].as_ref(), stream)?,
    ];
    Ok((program, spread, (scaling_arg(stream, &pass.formula, parameters, [shape[0], shape[1]])?, matrices)))
}

pub(crate) fn forward(stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let (program, spread, matrices) = prepare(stream, pass)?;
    let grid = Grid::early(spread.blocks(pass.x.shape()[0]), spread.threads);
    // SAFETY: all rows are dense and aligned to a pack, with the sizes given.
    unsafe { stream.launch(&program, c"norm_forward", grid, &[&matrices]) }
}

/// Returns the partial `sums` that are wanted, with a row for each block.
pub(crate) fn backward(
    ctx: &Context,
    stream: &Arc<Stream>,
    pass: &Pass,
    sums: [bool; 2],
) -> Result<[Option<Tensor>; 2]> {
    let ((program, spread, matrices), entry) = (prepare(stream, pass)?, c"norm_backward");
    let (rows, width) = (pass.x.shape()[0], pass.x.shape()[1]);
    let blocks = match sums {
        [false, false] => spread.blocks(rows),
        _ => spread.summing_blocks(stream, (&program, entry), rows)?,
    };
    let partials = both(sums, |wanted| wanted.then(|| ctx.empty(&[blocks, width], DType::F32)))?;
    let [of_weight, of_bias] =
        partials.each_ref().map(|sums| Tensor::optional_address_mut(sums.as_ref(), stream));
    let grid = Grid::early(blocks, spread.threads);
    // SAFETY: all rows are dense and aligned to a pack, with the sizes given.
    unsafe { stream.launch(&program, entry, grid, &[&matrices, &of_weight?, &of_bias?]) }?;
    Ok(partials)
}
