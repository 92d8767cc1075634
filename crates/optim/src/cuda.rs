use std::sync::Arc;

use backfuse_cuda::{Grid, Program, Source, Specs, Stream};
use backfuse_tensor::{DType, Result, Scalar, Tensor};

use crate::{Pass, clip::EPS};

static SOURCE: Source = Source(&[("adamw.cu", include_str!("adamw.cu"))]);

const THREADS: usize = 256;
pub const PACK: usize = 4;

fn program(weights: DType, grad: DType) -> Program {
    Program::new(&SOURCE).dtype("T", weights).dtype("G", grad).number("PACK", PACK).number("THREADS", THREADS)
}

/// A program for each regime of this crate's device code.
pub fn programs(_: Specs, dtype: DType) -> Vec<Program> {
    vec![program(dtype, dtype), program(dtype, DType::F32)]
}

pub(crate) fn adamw(stream: &Arc<Stream>, pass: Pass<'_>) -> Result<()> {
    let Pass { weights, grad, state, step, options, zero_grad } = pass;
    let grad_address = if zero_grad { grad.address_mut(stream) } else { grad.address(stream) }?;
    let master = state.master.as_ref().map_or(Ok(0), |master| master.address_mut(stream))?;
    let (mean, square) = (state.mean.address_mut(stream)?, state.mean_square.address_mut(stream)?);
    let arrays = [weights.address_mut(stream)?, grad_address, mean, square, master];
    let [beta1, beta2] = options.betas.map(|beta| [beta, 1.0 - beta, beta.ln()].map(|value| value as f32));
    let scalars = [options.lr.arg(stream)?, options.grad_scale.arg(stream)?, step.arg(stream)?];
    let (count, fault) = (weights.numel(), stream.fault_site("adamw"));
    // SAFETY: all arrays are contiguous and aligned, with `count` elements.
    unsafe {
        stream.launch(
            &program(weights.dtype(), grad.dtype()),
            c"adamw",
            Grid::new(count.div_ceil(PACK * THREADS), THREADS),
            &[
                &arrays,
                &count,
                &scalars[0],
                &scalars[1],
                &scalars[2],
                &beta1,
                &beta2,
                &options.eps,
                &options.weight_decay,
                &zero_grad,
                &fault,
            ],
        )
    }
}

pub fn clip(
    stream: &Arc<Stream>,
    out: &Tensor,
    squares: &Tensor,
    grad_scale: &Scalar,
    largest: f32,
) -> Result<()> {
    let (out, squares, grad_scale) =
        (out.address_mut(stream)?, squares.address(stream)?, grad_scale.arg(stream)?);
    let program = program(DType::F32, DType::F32);
    // SAFETY: `out` holds three f32, and `squares` one.
    unsafe {
        stream.launch(&program, c"clip", Grid::new(1, 1), &[&out, &squares, &grad_scale, &largest, &EPS])
    }
}
