//! Cutting a pass into tasks.

pub mod row;

use std::ops::Range;

use backfuse_cpu::{
    Matrix, MatrixMut,
    parallel::{self, if_wanted},
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Reader, Result, Tensor};

use self::row::{Normaliser, Row};
use crate::{Pass, both, options::Kind};

/// Bounds the partial weight gradients. It must not follow the thread count, which would change the bits.
const MOST_GROUPS: usize = 64;

/// The rows that share one partial sum of the weight's gradient.
pub fn group_height(rows: usize, width: usize) -> usize {
    parallel::rows_per_task(width).max(rows.div_ceil(MOST_GROUPS))
}

pub(crate) fn forward(pass: &Pass) -> Result<()> {
    run(pass, parallel::rows_per_task(pass.x.shape()[1]), &[None, None])
}

/// Returns the partial `sums` that are wanted, with a row for each group of rows.
pub(crate) fn backward(ctx: &Context, pass: &Pass, sums: [bool; 2]) -> Result<[Option<Tensor>; 2]> {
    let (rows, width) = (pass.x.shape()[0], pass.x.shape()[1]);
    let height = group_height(rows, width);
    let partials =
        both(sums, |wanted| wanted.then(|| ctx.empty(&[rows.div_ceil(height), width], DType::F32)))?;
    run(pass, height, &partials).map(|()| partials)
}

fn run(pass: &Pass, height: usize, partials: &[Option<Tensor>; 2]) -> Result<()> {
    let (rows, width, x) = (pass.x.shape()[0], pass.x.shape()[1], pass.x.read()?);
    let [side, upstream] = both([&pass.side, &pass.upstream], |input| input.as_ref().map(Tensor::read))?;
    let parameters = both(pass.parameters.each_ref(), |vector| vector.as_ref().map(Tensor::read))?;
    let [weight, bias] = parameters.each_ref().map(|vector| vector.as_ref().map(Reader::floats));
    let ahead = (x.matrix().pitch * pass.formula.dtype.size()).max(4096);
    let normaliser = Normaliser { formula: pass.formula, weight, bias, ahead };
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
        simd::run(Stores::for_output(pass.x.bytes()), task);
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

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        match self.normaliser.formula.kind {
            Kind::Rms => self.run_as(Kind::Rms, vectors),
            Kind::AddRms => self.run_as(Kind::AddRms, vectors),
            Kind::GatedRms => self.run_as(Kind::GatedRms, vectors),
            Kind::Layer => self.run_as(Kind::Layer, vectors),
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn run_as<S: Simd>(mut self, kind: Kind, vectors: Vectors<S>) {
        let mut normaliser = self.normaliser;
        normaliser.formula.kind = kind;
        self.sums.iter_mut().flatten().for_each(|sums| sums.fill(0.0));
        for (index, at) in self.rows.enumerate() {
            let [first, second] = &mut self.outputs;
            let outputs =
                [first.as_mut().map(|all| all.row(index)), second.as_mut().map(|all| all.row(index))];
            let row = Row { x: self.x.row(at), side: self.side.row(at), outputs };
            match self.upstream {
                None => normaliser.forward(vectors, row),
                Some(upstream) => normaliser.backward(vectors, row, upstream.row(at), &mut self.sums),
            }
        }
    }
}
