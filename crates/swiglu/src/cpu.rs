use backfuse_cpu::{
    Floats, FloatsMut, Matrix, MatrixMut,
    parallel::{self, TASK_ELEMENTS, if_wanted},
    simd::{self, Block, Kernel, READ_AHEAD, Simd, Stores, Vectors, Wide},
};
use backfuse_tensor::{DType, Reader, Result, Tensor, Writer};

use crate::{Activation, Input, Options, Pass};

pub fn run(pass: &Pass) -> Result<()> {
    let ([rows, width], (first, second)) = (pass.shape, pass.input.parts());
    let (first_data, second) = (first.read()?, second.map(Tensor::read).transpose()?);
    let upstream = pass.upstream.as_ref().map(Tensor::read).transpose()?;
    let mut writers = [const { None }; 3];
    for (writer, output) in writers.iter_mut().zip(&pass.outputs) {
        *writer = output.as_ref().map(Tensor::write).transpose()?;
    }
    let (mut inputs, mut outputs) =
        ([first_data.matrix(); 2], writers.each_mut().map(|writer| writer.as_mut().map(Writer::matrix)));
    if let Some(up) = &second {
        inputs[1] = up.matrix();
    } else if let Input::Packed(_) = pass.input {
        inputs = [0, width].map(|start| inputs[0].block(0..rows, start..start + width));
        (outputs[0], outputs[1]) = outputs[0].take().map(|both| both.split_cols(width)).unzip();
    }

    let (height, is_interleaved) =
        (parallel::rows_per_task(width), matches!(pass.input, Input::Interleaved(_)));
    let spread = 1 + usize::from(is_interleaved);
    let [to_gate, to_up, out] = [0, 1, 2].map(|index| {
        let tile_width = TASK_ELEMENTS * if index == 0 { spread } else { 1 };
        if_wanted(outputs[index].take().map(|all| all.tiles(height, tile_width).map(|(.., tile)| tile)))
    });
    let corners = (0..rows)
        .step_by(height)
        .flat_map(|row| (0..width).step_by(TASK_ELEMENTS).map(move |col| (row, col)));
    let stores = Stores::for_output(pass.outputs.iter().flatten().map(Tensor::bytes).sum());
    let tasks = corners.zip(to_gate.zip(to_up).zip(out));
    parallel::for_each(
        parallel::workers(2 * rows * width),
        tasks,
        |((row, col), ((to_gate, to_up), out))| {
            let (rows, cols) = (row..rows.min(row + height), col..width.min(col + TASK_ELEMENTS));
            let task = Task {
                options: pass.options,
                rounds_each_step: second.is_some(),
                is_interleaved,
                inputs: inputs.map(|input| input.block(rows.clone(), spread * cols.start..spread * cols.end)),
                upstream: upstream.as_ref().map(|all| Reader::matrix(all).block(rows, cols)),
                outputs: [to_gate, to_up, out],
            };
            simd::run(stores, task);
        },
    );
    Ok(())
}

struct Task<'a> {
    options: Options,
    rounds_each_step: bool,
    /// If so, the first input and the first output hold both members.
    is_interleaved: bool,
    inputs: [Matrix<'a>; 2],
    upstream: Option<Matrix<'a>>,
    /// The gradients of the gate and `up`, and the result.
    outputs: [Option<MatrixMut<'a>>; 3],
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        match (self.options.is_plain() && !self.is_interleaved, self.upstream.is_some()) {
            (true, false) => self.rows::<S, true, false>(vectors),
            (true, true) => self.rows::<S, true, true>(vectors),
            (false, false) => self.rows::<S, false, false>(vectors),
            (false, true) => self.rows::<S, false, true>(vectors),
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn rows<S: Simd, const PLAIN: bool, const BACKWARD: bool>(mut self, vectors: Vectors<S>) {
        let (options, is_interleaved) =
            if PLAIN { (Options::SWIGLU, false) } else { (self.options, self.is_interleaved) };
        let formula = Formula {
            vectors,
            options,
            dtype: self.inputs[0].data.dtype(),
            rounds_each_step: self.rounds_each_step,
        };
        for row in 0..self.inputs[0].rows {
            let (gate, up) = (self.inputs[0].row(row), self.inputs[1].row(row));
            let upstream = self.upstream.map_or(gate, |upstream| upstream.row(row));
            let [to_gate, to_up, out] = &mut self.outputs;
            let (mut to_gate, mut to_up, mut out) =
                (row_of(to_gate, row), row_of(to_up, row), row_of(out, row));
            let lead = to_gate.as_ref().or(to_up.as_ref()).or(out.as_ref());
            let head = lead.map_or(0, |lead| vectors.unaligned_head(lead.read()));
            let halved = usize::from(is_interleaved);
            vectors.blocks_after(
                if BACKWARD { head >> halved } else { head },
                gate.count() >> halved,
                #[inline(always)]
                |block| {
                    let state = formula.evaluate(load(block, [gate, up], is_interleaved));
                    if let Some(out) = &mut out {
                        block.emit(out, formula.result(&state));
                    }
                    if BACKWARD {
                        block.prefetch(upstream, READ_AHEAD);
                        let grads = formula.gradients(&state, block.load(upstream));
                        match &mut to_gate {
                            Some(both) if is_interleaved => block.emit_pairs(both, grads),
                            Some(to_gate) => block.emit(to_gate, grads[0]),
                            None => {}
                        }
                        if let Some(to_up) = &mut to_up {
                            block.emit(to_up, grads[1]);
                        }
                    }
                },
            );
        }
    }
}

#[inline(always)]
fn row_of<'a>(matrix: &'a mut Option<MatrixMut<'_>>, row: usize) -> Option<FloatsMut<'a>> {
    matrix.as_mut().map(|matrix| matrix.row(row))
}

#[inline(always)]
fn load<S: Simd>(block: Block<S>, [gate, up]: [Floats<'_>; 2], is_interleaved: bool) -> [Wide<S>; 2] {
    let places = if is_interleaved { block.members() } else { [block; 2] };
    places[0].prefetch(gate, READ_AHEAD);
    places[1].prefetch(up, READ_AHEAD);
    if is_interleaved { block.load_pairs(gate) } else { [block.load(gate), block.load(up)] }
}

struct Formula<S: Simd> {
    vectors: Vectors<S>,
    options: Options,
    dtype: DType,
    rounds_each_step: bool,
}

struct State<S: Simd> {
    /// The multiplied gate and `up`, before the limit.
    raw: [Wide<S>; 2],
    x: Wide<S>,
    open: Wide<S>,
    up: Wide<S>,
}

impl<S: Simd> Formula<S> {
    #[inline(always)]
    fn evaluate(&self, [gate, up]: [Wide<S>; 2]) -> State<S> {
        let (raw, [linear, cubic]) = ([gate * self.options.gate_multiplier, up], self.options.coefficients());
        let [mut x, mut up] = raw;
        if let Some(limit) = self.options.limit {
            let (high, low) = (self.vectors.splat(limit), self.vectors.splat(-limit));
            (x, up) = (high.if_less(x, high, x), high.if_less(up, high, up.if_less(low, low, up)));
        }
        let z = if cubic == 0.0 { x * linear } else { x * (x * x * cubic + linear) };
        let up = if self.options.up_offset == 0.0 { up } else { up + self.options.up_offset };
        State { raw, x, open: z.sigmoid(), up }
    }

    #[inline(always)]
    fn step(&self, value: Wide<S>) -> Wide<S> {
        if self.rounds_each_step { self.vectors.round(value, self.dtype) } else { value }
    }

    #[inline(always)]
    fn result(&self, &State { x, open, up, .. }: &State<S>) -> Wide<S> {
        let (product, multiplier) = (self.step(x * open) * up, self.options.down_multiplier);
        if multiplier == 1.0 { product } else { self.step(product) * multiplier }
    }

    #[inline(always)]
    fn gradients(&self, state: &State<S>, mut upstream: Wide<S>) -> [Wide<S>; 2] {
        let (&State { raw, x, open, up }, options) = (state, self.options);
        let (zero, one, [linear, cubic]) =
            (self.vectors.splat(0.0), self.vectors.splat(1.0), options.coefficients());
        if options.down_multiplier != 1.0 {
            upstream = self.vectors.round(upstream * options.down_multiplier, self.dtype);
        }
        let (mut activation, mut bend) = (x * open, (one - open) * linear);
        if options.activation == Activation::GeluTanh {
            (activation, bend) = (self.step(activation), (one - open) * (x * x * (3.0 * cubic) + linear));
        }
        let slope = open * x.mul_add(bend, one) * options.gate_multiplier;
        let grads = [upstream * slope * up, upstream * activation];
        let Some(limit) = options.limit else { return grads };
        let limit = self.vectors.splat(limit);
        [limit.if_less(raw[0], zero, grads[0]), limit.if_less(raw[1].abs(), zero, grads[1])]
    }
}
