use backfuse_cpu::{
    Floats, Matrix, MatrixMut, parallel,
    simd::{self, Kernel, Simd, Stores, Vectors},
};
use backfuse_tensor::{Context, DType, Result, Tensor};

use crate::{Inputs, Options};

/// Bounds the partial weight gradients. It must not follow the thread count, which would change the bits.
const MOST_GROUPS: usize = 64;

pub fn forward(inputs: &Inputs, y: &Tensor) -> Result<()> {
    let (x, weight, mut out) = (inputs.x.read()?, inputs.weight.read()?, y.write()?);
    let rows = Rows { x: x.matrix(), weight: weight.floats(), options: inputs.options };
    let bands = out.matrix().bands(parallel::rows_per_task(rows.x.cols));
    parallel::for_each(parallel::workers(y.numel()), bands, |(first, y)| {
        simd::run(Stores::for_output(inputs.x.bytes()), Forward { rows, first, y });
    });
    Ok(())
}

pub fn backward(
    ctx: &Context,
    inputs: &Inputs,
    upstream: &Tensor,
    grad_x: Option<&Tensor>,
    needs_weight: bool,
) -> Result<Option<Tensor>> {
    let (x, weight, upstream) = (inputs.x.read()?, inputs.weight.read()?, upstream.read()?);
    let rows = Rows { x: x.matrix(), weight: weight.floats(), options: inputs.options };
    let (count, width) = (rows.x.rows, rows.x.cols);
    let height = parallel::rows_per_task(width).max(count.div_ceil(MOST_GROUPS));
    let partial =
        needs_weight.then(|| ctx.empty(&[count.div_ceil(height), width], DType::F32)).transpose()?;
    let (mut grad_x, mut sums) =
        (grad_x.map(Tensor::write).transpose()?, partial.as_ref().map(Tensor::write).transpose()?);
    let bands =
        parallel::if_wanted(grad_x.as_mut().map(|grad| grad.matrix().bands(height).map(|(_, band)| band)));
    let groups = parallel::if_wanted(sums.as_mut().map(|sums| sums.elements().chunks_mut(width)));
    let tasks = (0..count).step_by(height).zip(bands.zip(groups));
    parallel::for_each(parallel::workers(inputs.x.numel()), tasks, |(first, (grad_x, grad_weight))| {
        let task = Backward {
            rows,
            upstream: upstream.matrix(),
            first,
            count: height.min(count - first),
            grad_x,
            grad_weight,
        };
        simd::run(Stores::for_output(inputs.x.bytes()), task);
    });
    drop(sums);
    Ok(partial)
}

#[derive(Clone, Copy)]
struct Rows<'a> {
    x: Matrix<'a>,
    weight: Floats<'a>,
    options: Options,
}

impl Rows<'_> {
    #[inline(always)]
    fn inverse_rms(&self, sum_of_squares: f32) -> f32 {
        (sum_of_squares / self.x.cols as f32 + self.options.eps).sqrt().recip()
    }
}

/// Bytes to a row that is far enough ahead to arrive in time.
#[inline(always)]
fn prefetch_distance(matrix: Matrix<'_>) -> usize {
    (matrix.pitch * matrix.data.dtype().size()).max(4096)
}

struct Forward<'a> {
    rows: Rows<'a>,
    first: usize,
    y: MatrixMut<'a>,
}

impl Kernel for Forward<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let (rows, ahead) = (self.rows, prefetch_distance(self.rows.x));
        for index in 0..self.y.rows() {
            let (x, mut squares) = (rows.x.row(self.first + index), vectors.splat(0.0));
            vectors.blocks(
                rows.x.cols,
                #[inline(always)]
                |block| squares = block.load(x).mul_add(block.load(x), squares),
            );
            let r = rows.inverse_rms(squares.sum());
            vectors.output_blocks(
                &mut self.y.row(index),
                #[inline(always)]
                |block, y| {
                    block.prefetch(x, ahead);
                    let normalised = vectors.round(block.load(x) * r, x.dtype());
                    block.emit(y, normalised * (block.load(rows.weight) + rows.options.offset));
                },
            );
        }
    }
}

struct Backward<'a> {
    rows: Rows<'a>,
    upstream: Matrix<'a>,
    first: usize,
    count: usize,
    grad_x: Option<MatrixMut<'a>>,
    grad_weight: Option<&'a mut [f32]>,
}

impl Kernel for Backward<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let (rows, offset, width) = (self.rows, self.rows.options.offset, self.rows.x.cols);
        let ahead = [prefetch_distance(rows.x), prefetch_distance(self.upstream)];
        self.grad_weight.iter_mut().for_each(|sums| sums.fill(0.0));
        for index in 0..self.count {
            let (x, upstream) = (rows.x.row(self.first + index), self.upstream.row(self.first + index));
            let (mut squares, mut products) = (vectors.splat(0.0), vectors.splat(0.0));
            vectors.blocks(
                width,
                #[inline(always)]
                |block| {
                    block.prefetch(x, ahead[0]);
                    let (x, scaled) =
                        (block.load(x), block.load(upstream) * (block.load(rows.weight) + offset));
                    (squares, products) = (x.mul_add(x, squares), scaled.mul_add(x, products));
                },
            );
            let r = rows.inverse_rms(squares.sum());
            let along_x = r * r * (products.sum() / width as f32);
            let mut grad_x = self.grad_x.as_mut().map(|grad| grad.row(index));
            vectors.blocks_after(
                grad_x.as_ref().map_or(0, |grad| vectors.unaligned_head(grad.read())),
                width,
                #[inline(always)]
                |block| {
                    block.prefetch(upstream, ahead[1]);
                    let (dtype, x, upstream) = (x.dtype(), block.load(x), block.load(upstream));
                    if let Some(grad_x) = &mut grad_x {
                        block.emit(grad_x, (upstream * (block.load(rows.weight) + offset) - x * along_x) * r);
                    }
                    if let Some(sums) = &mut self.grad_weight {
                        block.keep(sums, upstream.mul_add(vectors.round(x * r, dtype), block.load(&**sums)));
                    }
                },
            );
        }
    }
}
