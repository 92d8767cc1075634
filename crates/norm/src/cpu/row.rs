//! One row of a norm. Callers fix the formula's kind and dtype, so that each compiles to loops of its own.

use backfuse_cpu::{
    Floats, FloatsMut,
    simd::{Block, Simd, Vectors, Wide},
};
use backfuse_tensor::DType;

use crate::{
    Casting,
    options::{Formula, Kind},
};

/// What is the same for every row.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Normaliser<'a> {
    pub formula: Formula,
    /// The offset plus the weight.
    pub gains: &'a [f32],
    /// Only LayerNorm's forward reads it.
    pub bias: &'a [f32],
    /// Bytes from a row to one that is far enough ahead to be fetched in time.
    pub ahead: usize,
}

/// One row of each of a pass's matrices. A kind without a side does not read it.
#[expect(missing_docs, reason = "as in `Pass`")]
pub struct Row<'a> {
    pub x: Floats<'a>,
    pub side: Floats<'a>,
    pub outputs: [Option<FloatsMut<'a>>; 2],
}

impl Row<'_> {
    #[inline(always)]
    fn fixed(self, dtype: DType, width: usize) -> Self {
        let [first, second] = self.outputs;
        let outputs = [first.map(|row| row.fixed(dtype, width)), second.map(|row| row.fixed(dtype, width))];
        Row { x: self.x.fixed(dtype, width), side: self.side.fixed(dtype, width), outputs }
    }
}

impl Normaliser<'_> {
    /// Writes the outputs.
    #[inline(always)]
    pub fn forward<S: Simd>(&self, vectors: Vectors<S>, row: Row<'_>) {
        let Formula { kind, dtype, .. } = self.formula;
        let Row { x, side, outputs: [Some(mut normed), mut summed] } = row.fixed(dtype, self.gains.len())
        else {
            return;
        };
        let (centre, mut squares) = (self.centre(vectors, &[x]), vectors.splat(0.0));
        vectors.blocks(
            x.count(),
            #[inline(always)]
            |block| {
                let mut value = self.centred(block, x, centre);
                if kind == Kind::Layer {
                    self.prefetch_third(vectors, block, &[x], 1);
                }
                if kind == Kind::AddRms {
                    block.prefetch(side, self.ahead);
                    value = vectors.round(value + block.load(side), dtype);
                    if let Some(summed) = &mut summed {
                        block.emit(summed, value);
                    }
                }
                if kind == Kind::GatedRms {
                    block.prefetch(side, self.ahead);
                }
                squares = value.mul_add(value, squares);
            },
        );
        let r = self.inverse_rms(squares.sum(), x.count());
        vectors.output_blocks(
            &mut normed,
            #[inline(always)]
            |block, normed| {
                match kind {
                    Kind::Layer => self.prefetch_third(vectors, block, &[x], 2),
                    _ => block.prefetch(x, self.ahead),
                }
                let mut value = self.centred(block, x, centre);
                if kind == Kind::AddRms {
                    value = vectors.round(value + block.load(side), dtype);
                }
                value = self.weighted(vectors, block, self.normalised(vectors, value, r));
                if kind == Kind::GatedRms {
                    value = value * (block.load(side) * block.load(side).sigmoid());
                }
                if kind == Kind::Layer {
                    value += block.load(self.bias);
                }
                block.emit(normed, value);
            },
        );
    }

    /// Writes the outputs, and adds the row's terms to the gradients of the weight and the bias.
    #[inline(always)]
    pub fn backward<S: Simd>(
        &self,
        vectors: Vectors<S>,
        row: Row<'_>,
        upstream: Floats<'_>,
        [weight_sums, bias_sums]: &mut [Option<&mut [f32]>; 2],
    ) {
        let (Formula { kind, dtype, .. }, width) = (self.formula, self.gains.len());
        let Row { x, side, outputs: [mut grad_x, mut grad_gate] } = row.fixed(dtype, width);
        let (upstream, centre, one) =
            (upstream.fixed(dtype, width), self.centre(vectors, &[x, upstream]), vectors.splat(1.0));
        let mut weight_sums = weight_sums.as_mut().map(|sums| &mut sums[..width]);
        let [mut squares, mut products, mut total] = [vectors.splat(0.0); 3];
        vectors.blocks(
            width,
            #[inline(always)]
            |block| {
                match kind {
                    Kind::Layer => self.prefetch_third(vectors, block, &[x, upstream], 1),
                    _ => block.prefetch(x, self.ahead),
                }
                let (x, mut m) = (self.centred(block, x, centre), block.load(upstream));
                if kind == Kind::GatedRms {
                    m = m * (block.load(side) * block.load(side).sigmoid());
                }
                m = m * block.load(self.gains);
                (squares, products, total) = (x.mul_add(x, squares), m.mul_add(x, products), total + m);
            },
        );
        let r = self.inverse_rms(squares.sum(), width);
        let along_x = r * r * (products.sum() / width as f32);
        let along_ones = if kind == Kind::Layer { total.sum() / width as f32 } else { 0.0 };
        vectors.blocks_after(
            grad_x.as_ref().map_or(0, |grad| vectors.unaligned_head(grad.read())),
            width,
            #[inline(always)]
            |block| {
                match kind {
                    Kind::Layer => self.prefetch_third(vectors, block, &[x, upstream], 2),
                    _ => block.prefetch(upstream, self.ahead),
                }
                if matches!(kind, Kind::AddRms | Kind::GatedRms) {
                    block.prefetch(side, self.ahead);
                }
                let (x, mut dy) = (self.centred(block, x, centre), block.load(upstream));
                let normalised = self.normalised(vectors, x, r);
                if kind == Kind::GatedRms {
                    let (gate, open) = (block.load(side), block.load(side).sigmoid());
                    if let Some(grad_gate) = &mut grad_gate {
                        let slope = open * gate.mul_add(one - open, one);
                        block.emit(grad_gate, dy * self.weighted(vectors, block, normalised) * slope);
                    }
                    dy = dy * (gate * open);
                }
                if let Some(grad_x) = &mut grad_x {
                    let grad = (dy * block.load(self.gains) - along_ones - x * along_x) * r;
                    block.emit(grad_x, if kind == Kind::AddRms { grad + block.load(side) } else { grad });
                }
                if let Some(sums) = &mut weight_sums {
                    block.keep(sums, dy.mul_add(normalised, block.load(&**sums)));
                }
                if let (Kind::Layer, Some(sums)) = (kind, &mut *bias_sums) {
                    block.keep(sums, dy + block.load(&**sums));
                }
            },
        );
    }

    /// LayerNorm takes a pass of its own for the mean: a sum of raw squares would lose a small variance.
    #[inline(always)]
    fn centre<S: Simd>(&self, vectors: Vectors<S>, inputs: &[Floats<'_>]) -> f32 {
        let (x, mut total) = (inputs[0], vectors.splat(0.0));
        if self.formula.kind == Kind::Layer {
            vectors.blocks(
                x.count(),
                #[inline(always)]
                |block| {
                    self.prefetch_third(vectors, block, inputs, 0);
                    total += block.load(x);
                },
            );
        }
        total.sum() / x.count() as f32
    }

    /// Each of LayerNorm's three loops asks for a third of the later rows, so that memory is busy through all.
    #[inline(always)]
    fn prefetch_third<S: Simd>(
        &self,
        vectors: Vectors<S>,
        block: Block<S>,
        inputs: &[Floats<'_>],
        third: usize,
    ) {
        for &input in inputs {
            vectors.block((third * input.count() + block.start) / 3).prefetch(input, self.ahead);
        }
    }

    /// With 0 in the spare lanes.
    #[inline(always)]
    fn centred<S: Simd>(&self, block: Block<S>, x: Floats<'_>, centre: f32) -> Wide<S> {
        if self.formula.kind == Kind::Layer { block.load_or(x, centre) - centre } else { block.load(x) }
    }

    #[inline(always)]
    fn inverse_rms(&self, squares: f32, width: usize) -> f32 {
        let r = (squares / width as f32 + self.formula.eps).sqrt().recip();
        if self.formula.casting == Casting::None { self.formula.dtype.round(r) } else { r }
    }

    #[inline(always)]
    fn normalised<S: Simd>(&self, vectors: Vectors<S>, x: Wide<S>, r: f32) -> Wide<S> {
        if self.formula.casting == Casting::Llama { vectors.round(x * r, self.formula.dtype) } else { x * r }
    }

    #[inline(always)]
    fn weighted<S: Simd>(&self, vectors: Vectors<S>, block: Block<S>, normalised: Wide<S>) -> Wide<S> {
        let (Formula { kind, dtype, rounds_ungated, .. }, value) =
            (self.formula, normalised * block.load(self.gains));
        if kind == Kind::GatedRms && rounds_ungated { vectors.round(value, dtype) } else { value }
    }
}
