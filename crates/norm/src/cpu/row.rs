//! One row of a norm. Callers fix the kind and the formula's dtype, so that each compiles to loops of its own.

use backfuse_cpu::{
    Floats, FloatsMut,
    simd::{Block, Simd, Vectors, Wide},
};
use backfuse_tensor::DType;

use crate::{
    Casting,
    options::{Formula, Kind},
};

/// What is the same for every row. `KIND` is an index into [`Kind::ALL`], and overrides the formula's.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Normaliser<'a, const KIND: usize = 0> {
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

impl<'a, const KIND: usize> Normaliser<'a, KIND> {
    // As constants, these drop the other kinds' code before it is inlined, which halves the time to compile.
    const ADDS: bool = matches!(Kind::ALL[KIND], Kind::AddRms);
    const GATES: bool = matches!(Kind::ALL[KIND], Kind::GatedRms);
    const CENTRES: bool = matches!(Kind::ALL[KIND], Kind::Layer);

    /// The same, for another kind and a `dtype` that is a constant.
    #[inline(always)]
    pub fn fixed<const OTHER: usize>(self, dtype: DType) -> Normaliser<'a, OTHER> {
        let Normaliser { formula, gains, bias, ahead } = self;
        Normaliser { formula: Formula { dtype, ..formula }, gains, bias, ahead }
    }

    /// Writes the outputs.
    #[inline(always)]
    pub fn forward<S: Simd>(&self, vectors: Vectors<S>, row: Row<'_>) {
        let dtype = self.formula.dtype;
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
                if Self::CENTRES {
                    self.prefetch_third(vectors, block, &[x], 1);
                }
                if Self::ADDS {
                    block.prefetch(side, self.ahead);
                    value = vectors.round(value + block.load(side), dtype);
                    if let Some(summed) = &mut summed {
                        block.emit(summed, value);
                    }
                }
                if Self::GATES {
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
                if Self::CENTRES {
                    self.prefetch_third(vectors, block, &[x], 2);
                } else {
                    block.prefetch(x, self.ahead);
                }
                let mut value = self.centred(block, x, centre);
                if Self::ADDS {
                    value = vectors.round(value + block.load(side), dtype);
                }
                value = self.weighted(vectors, block, self.normalised(vectors, value, r));
                if Self::GATES {
                    let gate = block.load(side);
                    value = value * (gate * gate.sigmoid());
                }
                if Self::CENTRES {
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
        let (dtype, width) = (self.formula.dtype, self.gains.len());
        let Row { x, side, outputs: [mut grad_x, mut grad_gate] } = row.fixed(dtype, width);
        let (upstream, centre, one) =
            (upstream.fixed(dtype, width), self.centre(vectors, &[x, upstream]), vectors.splat(1.0));
        let mut weight_sums = weight_sums.as_mut().map(|sums| &mut sums[..width]);
        let [mut squares, mut products, mut total] = [vectors.splat(0.0); 3];
        vectors.blocks(
            width,
            #[inline(always)]
            |block| {
                if Self::CENTRES {
                    self.prefetch_third(vectors, block, &[x, upstream], 1);
                } else {
                    block.prefetch(x, self.ahead);
                }
                let (x, mut m) = (self.centred(block, x, centre), block.load(upstream));
                if Self::GATES {
                    let gate = block.load(side);
                    m = m * (gate * gate.sigmoid());
                }
                m = m * block.load(self.gains);
                (squares, products, total) = (x.mul_add(x, squares), m.mul_add(x, products), total + m);
            },
        );
        let r = self.inverse_rms(squares.sum(), width);
        let along_x = r * r * (products.sum() / width as f32);
        let along_ones = if Self::CENTRES { total.sum() / width as f32 } else { 0.0 };
        vectors.blocks_after(
            grad_x.as_ref().map_or(0, |grad| vectors.unaligned_head(grad.read())),
            width,
            #[inline(always)]
            |block| {
                if Self::CENTRES {
                    self.prefetch_third(vectors, block, &[x, upstream], 2);
                } else {
                    block.prefetch(upstream, self.ahead);
                }
                if Self::ADDS || Self::GATES {
                    block.prefetch(side, self.ahead);
                }
                let (x, mut dy) = (self.centred(block, x, centre), block.load(upstream));
                let normalised = self.normalised(vectors, x, r);
                if Self::GATES {
                    let (gate, open) = (block.load(side), block.load(side).sigmoid());
                    if let Some(grad_gate) = &mut grad_gate {
                        let slope = open * gate.mul_add(one - open, one);
                        block.emit(grad_gate, dy * self.weighted(vectors, block, normalised) * slope);
                    }
                    dy = dy * (gate * open);
                }
                if let Some(grad_x) = &mut grad_x {
                    let grad = (dy * block.load(self.gains) - along_ones - x * along_x) * r;
                    block.emit(grad_x, if Self::ADDS { grad + block.load(side) } else { grad });
                }
                if let Some(sums) = &mut weight_sums {
                    block.keep(sums, dy.mul_add(normalised, block.load(&**sums)));
                }
                if Self::CENTRES
                    && let Some(sums) = bias_sums
                {
                    block.keep(sums, dy + block.load(&**sums));
                }
            },
        );
    }

    /// LayerNorm takes a pass of its own for the mean: a sum of raw squares would lose a small variance.
    #[inline(always)]
    fn centre<S: Simd>(&self, vectors: Vectors<S>, inputs: &[Floats<'_>]) -> f32 {
        let (x, mut total) = (inputs[0], vectors.splat(0.0));
        if Self::CENTRES {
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
        if Self::CENTRES { block.load_or(x, centre) - centre } else { block.load(x) }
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
        let (Formula { dtype, rounds_ungated, .. }, value) =
            (self.formula, normalised * block.load(self.gains));
        if Self::GATES && rounds_ungated { vectors.round(value, dtype) } else { value }
    }
}
