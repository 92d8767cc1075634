use backfuse::{
    DType, Device, EmbeddingOptions, Gradient, Result, Var, apply, embedding_with,
    ops::embed_grad_add::{embed_grad_add, reference},
};
use backfuse_core::Real;
use proptest::{option, prelude::*, sample::select};

use super::{size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, shared},
};

/// Timed with the lookup.
pub const EMBEDDING: Op = Op {
    name: "embedding",
    cases: |dtype| {
        let shapes = [[9, 5, 1], [40, 300, 576], [5000, 700, 33], [2049, 2, 8], [70_000, 3000, 2], [0, 4, 8]];
        let forms = |shape| {
            let plain = Embed::plain(shape, dtype);
            [
                plain,
                Embed { main_grad: None, index: DType::I32, ..plain },
                Embed { index: DType::I16, padding: Some(1), ..plain },
            ]
        };
        all(shapes.into_iter().flat_map(forms))
    },
    arbitrary: |dtype| Embed::arbitrary(dtype).prop_map(shared).boxed(),
    large: |device| {
        let vocabulary = if device == Device::Cpu { 131_073 } else { 262_145 };
        // Zipf's ids would seldom reach the far end of a huge table.
        let ids = Fill::Indices(vocabulary, Some(vocabulary as i64 - 1));
        all([Embed { main_grad: None, ids, ..Embed::plain([20_000, vocabulary, 16_384], DType::Bf16) }])
    },
    axes: "tokens x vocabulary x width",
    shapes: |device| {
        if device == Device::Cpu { &[&[4096, 49_152, 576]] } else { &[&[32_768, 151_936, 4096]] }
    },
    benchmark: |shape, dtype| Some(Embed::plain(shape.try_into().ok()?, dtype).benchmark()),
};

/// Timed without the lookup.
pub const GRADIENT: Op = Op {
    name: "embed_grad_add",
    cases: |dtype| {
        let case = |shape| Embed { main_grad: None, padding: Some(0), ..Embed::plain(shape, dtype) };
        all([[700, 50, 4100], [300, 9, 1026]].map(case))
    },
    large: |_| Vec::new(),
    benchmark: |shape, dtype| {
        Some(Embed { looks_up: false, ..Embed::plain(shape.try_into().ok()?, dtype) }.benchmark())
    },
    ..EMBEDDING
};

/// As [`GRADIENT`], with one id in half the places.
pub const FREQUENT: Op = Op {
    name: "embed_frequent",
    cases: |dtype| {
        all([[3000, 500, 264], [20_000, 90, 12]].map(|shape| Embed::plain(shape, dtype).with_frequent_id()))
    },
    arbitrary: |dtype| Embed::arbitrary(dtype).prop_map(|case| shared(case.with_frequent_id())).boxed(),
    benchmark: |shape, dtype| {
        Some(
            Embed { looks_up: false, ..Embed::plain(shape.try_into().ok()?, dtype) }
                .with_frequent_id()
                .benchmark(),
        )
    },
    ..GRADIENT
};

#[derive(Clone, Copy, Debug)]
struct Embed {
    tokens: usize,
    vocabulary: usize,
    width: usize,
    dtype: DType,
    index: DType,
    ids: Fill,
    main_grad: Option<f32>,
    padding: Option<usize>,
    /// If not, forward gives a view of row 0 for every token, which costs nothing.
    looks_up: bool,
}

impl Embed {
    fn plain([tokens, vocabulary, width]: [usize; 3], dtype: DType) -> Embed {
        let (index, ids) = (DType::I64, Fill::Zipf(vocabulary));
        Embed {
            tokens,
            vocabulary,
            width,
            dtype,
            index,
            ids,
            main_grad: Some(1.0),
            padding: None,
            looks_up: true,
        }
    }

    /// Without padding, whose gradient is by design not the derivative.
    fn arbitrary(dtype: DType) -> impl Strategy<Value = Embed> {
        let index = select(&[DType::I16, DType::I32, DType::I64][..]);
        (size(1500), 1..200usize, width(100), index, option::of(-2.0..2.0f32)).prop_map(
            move |(tokens, vocabulary, width, index, main_grad)| Embed {
                index,
                main_grad,
                ..Embed::plain([tokens, vocabulary, width], dtype)
            },
        )
    }

    fn with_frequent_id(self) -> Embed {
        Embed { ids: Fill::HalfOne(self.vocabulary, self.vocabulary as i64 - 1), ..self }
    }

    fn benchmark(self) -> Benchmark {
        let Embed { tokens, vocabulary, width, dtype, .. } = self;
        let chance = |rank: usize| match self.ids {
            Fill::Zipf(_) => (1.0 / rank as f64).ln_1p() / (vocabulary as f64).ln_1p(),
            _ => 0.5 / vocabulary as f64,
        };
        let distinct =
            (1..=vocabulary).map(|rank| 1.0 - (1.0 - chance(rank)).powf(tokens as f64)).sum::<f64>() as usize;
        let looked_up = if self.looks_up { tokens + distinct } else { 0 };
        Benchmark::moving(self, ((tokens + looked_up) * dtype.size() + 2 * distinct * 4) * width)
    }
}

impl Case for Embed {
    fn operands(&self) -> Vec<Operand> {
        let table = Operand {
            main_grad: self.main_grad,
            ..Operand::normal(&[self.vocabulary, self.width], self.dtype)
        };
        vec![table, Operand::fixed(&[self.tokens], self.index, self.ids)]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let (ids, options) = (inputs[1].value().clone(), EmbeddingOptions { padding_index: self.padding });
        if self.looks_up {
            return Ok(vec![embedding_with(&inputs[0], &ids, options)?]);
        }
        Ok(vec![apply(
            "embed_grad_add",
            [&inputs[0]],
            |_, [table], _| Ok((table.narrow(0, 0, 1)?.broadcast_to(&[self.tokens, self.width])?, ())),
            move |_, _, upstream, _| {
                let (ids, upstream) = (ids.clone(), upstream.clone());
                Ok([Some(Gradient::AddInto(Box::new(move |ctx, total| {
                    embed_grad_add(ctx, total, &ids, &upstream, options)
                })))])
            },
        )?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let ids: Vec<_> = inputs[1].iter().map(|id| id.value as usize).collect();
        let (start, dtype) = self.main_grad.map_or((0.0, self.dtype), |start| (start, DType::F32));
        let before = vec![Real::exact(start); inputs[0].len()];
        let grad = reference::grad_add(&before, self.width, (&ids, self.padding), &upstream[0], dtype);
        let looked_up = if self.looks_up { ids } else { vec![0; self.tokens] };
        Expected { outputs: vec![reference::lookup(&inputs[0], self.width, &looked_up)], grads: vec![grad] }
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
