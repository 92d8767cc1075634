use backfuse::{DType, Device, Result, Var, embedding, ops::embed_grad_add::reference};
use backfuse_core::Real;
use proptest::{option, prelude::*};

use super::{index_dtype, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, shared},
};

pub const OP: Op = Op {
    name: "embed_grad_add",
    cases: |dtype| {
        let shapes = [[9, 5, 1], [40, 300, 576], [5000, 700, 33], [2049, 2, 8], [0, 4, 8]];
        let both = |shape| {
            [
                Embed::plain(shape, dtype),
                Embed { main_grad: None, index: DType::I32, ..Embed::plain(shape, dtype) },
            ]
        };
        all(shapes.into_iter().flat_map(both))
    },
    arbitrary: |dtype| {
        let case = move |(tokens, vocabulary, width, index, main_grad)| {
            shared(Embed { tokens, vocabulary, width, dtype, index, main_grad })
        };
        (size(1500), 1..200usize, width(100), index_dtype(), option::of(-2.0..2.0f32)).prop_map(case).boxed()
    },
    large: |device| {
        let vocabulary = if device == Device::Cpu { 131_073 } else { 262_145 };
        all([Embed { main_grad: None, ..Embed::plain([20_000, vocabulary, 16_384], DType::Bf16) }])
    },
    axes: "tokens x vocabulary x width",
    shapes: |device| {
        if device == Device::Cpu { &[&[4096, 49_152, 576]] } else { &[&[32_768, 151_936, 4096]] }
    },
    benchmark: |shape, dtype| {
        let &[tokens, vocabulary, width] = shape else { return None };
        let chance = |rank: usize| (1.0 / rank as f64).ln_1p() / (vocabulary as f64).ln_1p();
        let distinct =
            (1..=vocabulary).map(|rank| 1.0 - (1.0 - chance(rank)).powf(tokens as f64)).sum::<f64>() as usize;
        let bytes = ((2 * tokens + distinct) * dtype.size() + 2 * distinct * 4) * width;
        Some(Benchmark { case: shared(Embed::plain([tokens, vocabulary, width], dtype)), bytes, flops: 0 })
    },
};

#[derive(Clone, Copy, Debug)]
struct Embed {
    tokens: usize,
    vocabulary: usize,
    width: usize,
    dtype: DType,
    index: DType,
    main_grad: Option<f32>,
}

impl Embed {
    fn plain([tokens, vocabulary, width]: [usize; 3], dtype: DType) -> Embed {
        Embed { tokens, vocabulary, width, dtype, index: DType::I64, main_grad: Some(1.0) }
    }
}

impl Case for Embed {
    fn operands(&self) -> Vec<Operand> {
        // Zipf's ids would seldom reach the far end of a huge table.
        let ids = if self.vocabulary * self.width < 1 << 31 {
            Fill::Zipf(self.vocabulary)
        } else {
            Fill::Indices(self.vocabulary, Some(self.vocabulary as i64 - 1))
        };
        let table = Operand {
            main_grad: self.main_grad,
            ..Operand::normal(&[self.vocabulary, self.width], self.dtype)
        };
        vec![table, Operand::fixed(&[self.tokens], self.index, ids)]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        Ok(vec![embedding(&inputs[0], inputs[1].value())?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let ids: Vec<_> = inputs[1].iter().map(|id| id.value as usize).collect();
        let (start, dtype) = self.main_grad.map_or((0.0, self.dtype), |start| (start, DType::F32));
        let grad = reference::grad_add(
            &vec![Real::exact(start); inputs[0].len()],
            self.width,
            &ids,
            &upstream[0],
            dtype,
        );
        Expected { outputs: vec![reference::lookup(&inputs[0], self.width, &ids)], grads: vec![grad] }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let cols = part(self.width, 2, at);
        let case = Box::new(Embed { width: cols.len(), ..*self });
        Some(Window {
            case,
            inputs: vec![vec![0..self.vocabulary, cols.clone()], vec![]],
            outputs: vec![Some(vec![0..self.tokens, cols])],
        })
    }
}
