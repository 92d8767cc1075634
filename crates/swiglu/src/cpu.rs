use std::f32::consts::LOG2_E;

use backfuse_cpu::{
    Matrix, MatrixMut, parallel,
    simd::{self, Kernel, READ_AHEAD, Simd, Stores, Vectors, Wide},
};
use backfuse_tensor::{Reader, Result, Tensor, Writer};

use crate::Grads;

pub fn forward(gate: &Tensor, up: &Tensor, out: &Tensor, rounds_activation: bool) -> Result<()> {
    let (gate, up, mut rows) = (gate.read()?, up.read()?, out.write()?);
    let tiles = rows.matrix().tiles(parallel::rows_per_task(out.shape()[1]), parallel::TASK_ELEMENTS);
    parallel::for_each(parallel::workers(2 * out.numel()), tiles, |(row, col, tile)| {
        let [gate, up] =
            [&gate, &up].map(|input| input.matrix().block(row..row + tile.rows(), col..col + tile.cols()));
        simd::run(Stores::for_output(out.bytes()), Forward { gate, up, out: tile, rounds_activation });
    });
    Ok(())
}

pub fn backward(inputs: &[Tensor; 3], grads: &Grads) -> Result<()> {
    let (rows, width) = (inputs[0].shape()[0], inputs[0].shape()[1]);
    let readers = [inputs[0].read()?, inputs[1].read()?, inputs[2].read()?];
    let (mut packed, mut separate);
    let outputs = match grads {
        Grads::Separate([gate, up]) => {
            separate =
                [gate.as_ref().map(Tensor::write).transpose()?, up.as_ref().map(Tensor::write).transpose()?];
            separate.each_mut().map(|grad| grad.as_mut().map(Writer::matrix))
        }
        Grads::Packed(both) => {
            packed = both.write()?;
            <[_; 2]>::from(packed.matrix().split_cols(width)).map(Some)
        }
    };
    let height = parallel::rows_per_task(width);
    let [gate, up] =
        outputs.map(|grad| parallel::if_wanted(grad.map(|grad| grad.bands(height).map(|(_, band)| band))));
    let tasks = (0..rows).step_by(height).zip(gate.zip(up));
    parallel::for_each(parallel::workers(2 * rows * width), tasks, |(first, (grad_gate, grad_up))| {
        let band = readers
            .each_ref()
            .map(|input| Reader::matrix(input).block(first..rows.min(first + height), 0..width));
        simd::run(Stores::for_output(2 * inputs[0].bytes()), Backward { inputs: band, grad_gate, grad_up });
    });
    Ok(())
}

#[inline(always)]
fn sigmoid<S: Simd>(vectors: Vectors<S>, x: Wide<S>) -> Wide<S> {
    vectors.splat(1.0) / ((x * -LOG2_E).exp2() + 1.0)
}

struct Forward<'a> {
    gate: Matrix<'a>,
    up: Matrix<'a>,
    out: MatrixMut<'a>,
    rounds_activation: bool,
}

impl Kernel for Forward<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        for row in 0..self.out.rows() {
            let (gate, up) = (self.gate.row(row), self.up.row(row));
            vectors.output_blocks(
                &mut self.out.row(row),
                #[inline(always)]
                |block, out| {
                    block.prefetch(gate, READ_AHEAD);
                    block.prefetch(up, READ_AHEAD);
                    let x = block.load(gate);
                    let mut activation = x * sigmoid(vectors, x);
                    if self.rounds_activation {
                        activation = vectors.round(activation, gate.dtype());
                    }
                    block.emit(out, activation * block.load(up));
                },
            );
        }
    }
}

struct Backward<'a> {
    /// Gate, up and upstream.
    inputs: [Matrix<'a>; 3],
    grad_gate: Option<MatrixMut<'a>>,
    grad_up: Option<MatrixMut<'a>>,
}

impl Kernel for Backward<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        for row in 0..self.inputs[0].rows {
            let [gate, up, upstream] = self.inputs.map(|input| input.row(row));
            let mut grad_gate = self.grad_gate.as_mut().map(|grad| grad.row(row));
            let mut grad_up = self.grad_up.as_mut().map(|grad| grad.row(row));
            vectors.blocks_after(
                grad_gate.as_ref().or(grad_up.as_ref()).map_or(0, |grad| vectors.unaligned_head(grad.read())),
                gate.count(),
                #[inline(always)]
                |block| {
                    block.prefetch(gate, READ_AHEAD);
                    block.prefetch(upstream, READ_AHEAD);
                    let (x, upstream, one) = (block.load(gate), block.load(upstream), vectors.splat(1.0));
                    let sigmoid = sigmoid(vectors, x);
                    if let Some(grad_gate) = &mut grad_gate {
                        block.prefetch(up, READ_AHEAD);
                        block.emit(
                            grad_gate,
                            upstream * (sigmoid * x.mul_add(one - sigmoid, one)) * block.load(up),
                        );
                    }
                    if let Some(grad_up) = &mut grad_up {
                        block.emit(grad_up, upstream * (x * sigmoid));
                    }
                },
            );
        }
    }
}
