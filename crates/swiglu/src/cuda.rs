use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream, pack_len};
use backfuse_tensor::{DType, Result, Tensor};

use crate::{Activation, Input, Options, Pass};

static SOURCE: Source = Source(&[("swiglu.cu", include_str!("swiglu.cu"))]);

const THREADS: usize = 256;

/// The program, and the elements of the result that a thread takes.
fn plan<T>(input: &Input<T>, options: Options, dtype: DType, width: usize) -> (Program, usize) {
    let is_interleaved = matches!(input, Input::Interleaved(_));
    let pack = if is_interleaved { pack_len(dtype, 2 * width) / 2 } else { pack_len(dtype, width) };
    let program = (Program::new(&SOURCE).dtype("T", dtype))
        .number("PACK", pack)
        .number("THREADS", THREADS)
        .number("INTERLEAVED", is_interleaved)
        .number("ROUNDS_EACH_STEP", matches!(input, Input::Separate(..)))
        .number("PLAIN", options.is_plain())
        .number("CUBIC", options.activation == Activation::GeluTanh);
    (program, pack)
}

/// A program for each regime of this crate's device code.
pub fn programs(specs: Specs, dtype: DType) -> Vec<Program> {
    let regimes = [
        (Input::Separate((), ()), Options::SWIGLU, 8),
        (Input::Separate((), ()), Options::GEGLU, 2),
        (Input::Packed(()), Options::DEEPSEEK_V4, 1),
        (Input::Interleaved(()), Options::GPT_OSS, 8),
    ];
    let gated = backfuse_matmul::linear::gated_program(specs, dtype, &crate::mlp::GATE);
    regimes
        .map(|(input, options, width)| plan(&input, options, dtype, width).0)
        .into_iter()
        .chain(gated)
        .collect()
}

pub fn run(stream: &Arc<Stream>, pass: &Pass) -> Result<()> {
    let ([rows, width], (first, second), options) = (pass.shape, pass.input.parts(), pass.options);
    let (program, pack) = plan(&pass.input, options, first.dtype(), width);
    let [to_gate, to_up, out] =
        pass.outputs.each_ref().map(|output| Tensor::optional_rows_arg_mut(output.as_ref(), stream));
    let (gate, to_gate) = (first.rows_arg(stream)?, to_gate?);
    let second_half = |(address, pitch)| {
        (if address == 0 { 0 } else { address + (width * first.dtype().size()) as u64 }, pitch)
    };
    let (up, to_up) = match pass.input {
        Input::Packed(_) => (second_half(gate), second_half(to_gate)),
        _ => (Tensor::optional_rows_arg(second, stream)?, to_up?),
    };
    let upstream = Tensor::optional_rows_arg(pass.upstream.as_ref(), stream)?;
    let matrices = ([rows * width / pack, width / pack], [gate, up, upstream, to_gate, to_up, out?]);
    let limit = options.limit.unwrap_or(f32::INFINITY);
    let formula = (
        options.coefficients(),
        [options.gate_multiplier, options.down_multiplier, limit, options.up_offset],
    );
    let entry = if pass.upstream.is_some() { c"swiglu_backward" } else { c"swiglu" };
    let grid = Grid::early((rows * width / pack).div_ceil(THREADS), THREADS);
    // SAFETY: every matrix has these rows, dense and aligned to a pack.
    unsafe { stream.launch(&program, entry, grid, &[&matrices, &formula]) }
}
