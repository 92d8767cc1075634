//! Cutting a pass into tasks.

pub mod row;

use std::ops::Range;

use backfuse_cpu::{
    Matrix, MatrixMut,
    parallel::{self, if_wanted},
    simd::{self, Simd, Stores, TypedKernel, Vectors},
};
use backfuse_elementwise::{accumulate, full};
use backfuse_tensor::{Context, DType, Reader, Result, Tensor};

use self::row::{Normaliser, Row};
use crate::{Pass, both, options::Kind};

/// Bounds the partial weight gradients. It must not follow the thread count, which would change the bits.
const MOST_GROUPS: usize = 64;

/// The rows that share one partial sum of the weight's gradient.
pub fn group_height(rows: usize, width: usize) -> usize {
    parallel::rows_per_task(width).max(rows.div_ceil(MOST_GROUPS))
}

/// `offset + parameter` in f32, where an absent one is zeros.
pub fn widened(ctx: &Context, parameter: Option<&Tensor>, offset: f32, width: usize) -> Result<Tensor> {
    let sums = full(ctx, &[width], DType::F32, offset)?;
    parameter.map_or(Ok(()), |parameter| accumulate(ctx, &sums, parameter)).map(|()| sums)
}

pub(crate) fn forward(ctx: &Context, pass: &Pass) -> Result<()> {
    run(ctx, pass, parallel::rows_per_task(pass.x.shape()[1]), &[None, None])
}

/// Returns the partial `sums` that are wanted, with a row for each group of rows.
pub(crate) fn backward(ctx: &Context, pass: &Pass, sums: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
    let (rows, width) = (pass.x.shape()[0], pass.x.shape()[1]);
    let height = group_height(rows, width);
    let partials =
        both(sums, |wanted| wanted.then(|| ctx.empty(&[rows.div_ceil(height), width], DType::F32)))?;
    run(ctx, pass, height, &partials).map(|()| partials)
}

fn run(ctx: &Context, pass: &Pass, height: usize, partials: &[Option<Tensor>; 2]) -> Result<()> {
    let (rows, width, x) = (pass.x.shape()[0], pass.x.shape()[1], pass.x.read()?);
    let [side, upstream] = both([&pass.side, &pass.upstream], |input| input.as_ref().map(Tensor::read))?;
    let gains = widened(ctx, pass.parameters[0].as_ref(), pass.formula.offset, width)?;
    let has_bias = pass.formula.kind == Kind::Layer && upstream.is_none();
    let bias = has_bias.then(|| widened(ctx, pass.parameters[1].as_ref(), 0.0, width)).transpose()?;
    let (gains, bias) = (gains.read()?, bias.as_ref().unwrap_or(&gains).read()?);
    let ahead = (x.matrix().pitch * pass.formula.dtype.size()).max(4096);
    let normaliser =
        Normaliser { formula: pass.formula, gains: gains.elements(), bias: bias.elements(), ahead };
    let (x, upstream) = (x.matrix(), upstream.as_ref().map(Reader::matrix));
    let side = side.as_ref().map_or(x, Reader::matrix);

    let mut outputs = both(pass.outputs.each_ref(), |output| output.as_ref().map(Tensor::write))?;
    let mut partials = both(partials.each_ref(), |partial| partial.as_ref().map(Tensor::write))?;
    let [first, second] = outputs
        .each_mut()
        .map(|output| if_wanted(output.as_mut().map(|all| all.matrix().bands(height).map(|(_, band)| band))));
    let [of_weight, of_bias] = partials
        .each_mut()
        .map(|sums| if_wanted(sums.as_mut().map(|sums| sums.elements().chunks_mut(width))));
    let tasks = (0..rows).step_by(height).zip(first.zip(second).zip(of_weight.zip(of_bias)));
    parallel::for_each(parallel::workers(rows * width), tasks, |(start, (outputs, sums))| {
        let (rows, outputs, sums) = (start..rows.min(start + height), outputs.into(), sums.into());
        let task = Task { normaliser, x, side, upstream, rows, outputs, sums };
        let stores = Stores::for_output(pass.x.bytes());
        match pass.formula.kind {
            Kind::Rms => task.run::<0>(stores),
            Kind::AddRms => task.run::<1>(stores),
            Kind::GatedRms => task.run::<2>(stores),
            Kind::Layer => task.run::<3>(stores),
        }
    });
    Ok(())
}

struct Task<'a> {
    normaliser: Normaliser<'a>,
    x: Matrix<'a>,
    side: Matrix<'a>,
    upstream: Option<Matrix<'a>>,
    rows: Range<usize>,
    outputs: [Option<MatrixMut<'a>>; 2],
    sums: [Option<&'a mut [f32]>; 2],
}

impl Task<'_> {
    fn run<const KIND: usize>(self, stores: Stores) {
        let dtype = self.normaliser.formula.dtype;
        match self.upstream {
            None => simd::run_typed(stores, dtype, OfKind::<KIND, false>(self)),
            Some(_) => simd::run_typed(stores, dtype, OfKind::<KIND, true>(self)),
        }
    }
}

/// A task whose direction and kind, by its discriminant, are constants.
struct OfKind<'a, const KIND: usize, const BACKWARD: bool>(Task<'a>);

impl<const KIND: usize, const BACKWARD: bool> TypedKernel for OfKind<'_, KIND, BACKWARD> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>, dtype: DType) {
        let Task { normaliser, x, side, upstream, rows, mut outputs, mut sums } = self.0;
        let normaliser = normaliser.fixed::<KIND>(dtype);
        sums.iter_mut().flatten().for_each(|sums| sums.fill(0.0));
        for (index, at) in rows.enumerate() {
            let [first, second] = &mut outputs;
            let outputs =
                [first.as_mut().map(|all| all.row(index)), second.as_mut().map(|all| all.row(index))];
            let row = Row { x: x.row(at), side: side.row(at), outputs };
            if BACKWARD {
                normaliser.backward(vectors, row, upstream.expect("backward has one").row(at), &mut sums);
            } else {
                normaliser.forward(vectors, row);
            }
        }
    }
}
