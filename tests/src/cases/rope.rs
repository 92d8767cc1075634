use backfuse::{
    Context, DType, Device, NormOptions, Pairing, Result, RopeOptions, RopeTables, Var,
    ops::{
        norm::reference::{self as norm, Formula, Kind, Row},
        rope::{backward, forward, reference},
    },
    rms_norm_rope, rope_with,
};
use backfuse_core::Real;
use proptest::{prelude::*, sample::select, strategy::BoxedStrategy};

use super::{same_or_f32, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, column_sums, part, row, shared},
};

/// What each op changes of a plain case.
const VARIANTS: [fn(Rope) -> Rope; 5] = [
    |plain| plain,
    |plain| Rope { pairing: Pairing::Interleaved, ..plain },
    |plain| Rope { rotary: (plain.size / 8).max(1) * 2, per_sample: true, ..plain },
    |plain| Rope {
        axes: Axes::NoBatch,
        batch: 1,
        tokens: plain.batch * plain.tokens,
        table: DType::F32,
        ..plain
    },
    |plain| Rope { norm: Some((NormOptions::default(), plain.dtype)), ..plain },
];

pub const PLAIN: Op = op::<0>("rope");
pub const INTERLEAVED: Op = op::<1>("rope_interleaved");
pub const PARTIAL: Op = Op {
    shapes: |device| {
        if device == Device::Cpu { &[&[2, 2048, 16, 4, 256]] } else { &[&[8, 4096, 16, 4, 256]] }
    },
    ..op::<2>("rope_partial")
};
pub const VISION: Op = Op {
    shapes: |device| {
        if device == Device::Cpu { &[&[1, 8192, 16, 16, 72]] } else { &[&[1, 65_536, 16, 16, 72]] }
    },
    ..op::<3>("rope_vision")
};
/// [`PARTIAL`] for a caller that gives up q, k and their upstream gradients, as Liger-Kernel's callers do.
pub const IN_PLACE: Op = Op {
    name: "rope_in_place",
    cases: |dtype| {
        all([[2, 9, 4, 2, 256], [1, 300, 3, 1, 72]]
            .map(|shape| Rope { in_place: true, ..VARIANTS[2](Rope::plain(shape, dtype)) }))
    },
    arbitrary: |dtype| {
        Rope::arbitrary(dtype).prop_map(|case| shared(Rope { norm: None, in_place: true, ..case })).boxed()
    },
    benchmark: |shape, dtype| {
        let shape @ [batch, tokens, q_heads, k_heads, _] = shape.try_into().ok()?;
        let case = VARIANTS[2](Rope::plain(shape, dtype));
        let bytes = 4 * batch * tokens * (q_heads + k_heads) * case.rotary * dtype.size();
        Some(Benchmark::moving(GivenUp(case), bytes))
    },
    ..PARTIAL
};
pub const NORMED: Op = op::<4>("norm_rope");

const fn op<const VARIANT: usize>(name: &'static str) -> Op {
    Op {
        name,
        cases: |dtype| {
            let shapes = [
                [1, 1, 1, 1, 2],
                [2, 17, 9, 3, 64],
                [2, 130, 5, 2, 128],
                [3, 1, 4, 2, 72],
                [1, 5, 2, 7, 6],
                [1, 3, 2, 0, 1024],
                [1, 2, 1, 1, 1022],
                // With few heads, a weight's gradient has a bound tight enough to show a wrong scale.
                [1, 1, 1, 1, 256],
                [1, 2, 1, 1, 512],
                [2, 0, 2, 1, 8],
                [1, 2, 1000, 999, 2],
            ];
            let base = VARIANTS[VARIANT](Rope::plain([2, 2, 2, 1, 256], dtype));
            let options = [
                Rope { table: DType::F32, half_width: true, ..base },
                Rope { per_sample: true, axes: Axes::TokensFirst, head_axis: true, ..base },
                Rope { size: 160, rotary: 72, in_place: true, ..base },
                Rope { size: 7, rotary: 4, head_axis: true, ..base },
                Rope {
                    size: 88,
                    rotary: 32,
                    norm: base.norm.map(|_| (NormOptions::GEMMA, DType::F32)),
                    ..base
                },
            ];
            all(shapes.map(|shape| VARIANTS[VARIANT](Rope::plain(shape, dtype))).into_iter().chain(options))
        },
        arbitrary: |dtype| {
            Rope::arbitrary(dtype)
                .prop_map(|case| {
                    let variant = VARIANTS[VARIANT](case);
                    shared(Rope { norm: variant.norm.and(case.norm).filter(|_| VARIANT == 4), ..variant })
                })
                .boxed()
        },
        large: |device| {
            let fits = device != Device::Cpu && matches!(VARIANT, 0 | 4);
            all(fits.then(|| VARIANTS[VARIANT](Rope::plain([129, 4096, 64, 8, 128], DType::Bf16))))
        },
        axes: "batch x tokens x q heads x k heads x size",
        shapes: |device| {
            if device == Device::Cpu { &[&[2, 2048, 32, 8, 128]] } else { &[&[4, 4096, 32, 8, 128]] }
        },
        benchmark: |shape, dtype| {
            let shape @ [batch, tokens, q_heads, k_heads, size] = shape.try_into().ok()?;
            let case = VARIANTS[VARIANT](Rope::plain(shape, dtype));
            let heads = (4 + usize::from(case.norm.is_some())) * (q_heads + k_heads) * size * dtype.size();
            Some(Benchmark::moving(case, batch * tokens * heads))
        },
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Axes {
    HeadsFirst,
    TokensFirst,
    /// Tokens first, with a batch of 1.
    NoBatch,
}

#[derive(Clone, Copy, Debug)]
struct Rope {
    batch: usize,
    tokens: usize,
    heads: [usize; 2],
    size: usize,
    rotary: usize,
    dtype: DType,
    pairing: Pairing,
    axes: Axes,
    /// With its weights' dtype.
    norm: Option<(NormOptions, DType)>,
    table: DType,
    per_sample: bool,
    half_width: bool,
    /// Whether tables that have a batch axis, where the heads do, have a head axis too.
    head_axis: bool,
    /// If so, it works on copies, and gets copies of its upstream gradients.
    in_place: bool,
}

impl Rope {
    fn plain([batch, tokens, q_heads, k_heads, size]: [usize; 5], dtype: DType) -> Rope {
        Rope {
            batch,
            tokens,
            heads: [q_heads, k_heads],
            size,
            rotary: size,
            dtype,
            pairing: Pairing::Half,
            axes: Axes::HeadsFirst,
            norm: None,
            table: dtype,
            per_sample: false,
            half_width: false,
            head_axis: false,
            in_place: false,
        }
    }

    fn arbitrary(dtype: DType) -> BoxedStrategy<Rope> {
        let shape = (size(3), size(40), size(9), size(4), width(80), prop_oneof![Just(0), width(40)]);
        let forms = (
            select(&[Axes::HeadsFirst, Axes::TokensFirst][..]),
            select(&[Pairing::Half, Pairing::Interleaved][..]),
        );
        let norm = (super::norm::options(), same_or_f32(dtype));
        (shape, forms, norm, same_or_f32(dtype), any::<[bool; 4]>())
            .prop_map(
                move |(
                    (batch, tokens, q_heads, k_heads, pairs, rest),
                    (axes, pairing),
                    norm,
                    table,
                    flags,
                )| {
                    let ([per_sample, half_width, head_axis, in_place], rotary) = (flags, 2 * pairs);
                    let plain = Rope::plain([batch, tokens, q_heads, k_heads, rotary + rest], dtype);
                    Rope {
                        rotary,
                        pairing,
                        axes,
                        norm: Some(norm),
                        table,
                        per_sample,
                        half_width,
                        head_axis,
                        in_place,
                        ..plain
                    }
                },
            )
            .boxed()
    }

    /// Puts a batch, heads and tokens in this case's order.
    fn arrange<T>(&self, [batch, heads, tokens]: [T; 3]) -> Vec<T> {
        match self.axes {
            Axes::HeadsFirst => vec![batch, heads, tokens],
            Axes::TokensFirst => vec![batch, tokens, heads],
            Axes::NoBatch => vec![tokens, heads],
        }
    }

    /// As `arrange`, for the tables.
    fn arrange_table<T>(&self, [batch, head, tokens]: [T; 3]) -> Vec<T> {
        match (self.per_sample, self.head_axis) {
            (false, _) => vec![tokens],
            (_, false) => vec![batch, tokens],
            _ => self.arrange([batch, head, tokens]),
        }
    }

    fn table_width(&self) -> usize {
        if self.half_width { self.rotary / 2 } else { self.rotary }
    }

    /// The tables' row for the head at `index`, of so many `heads` a token.
    fn table_row(&self, index: usize, heads: usize) -> usize {
        let token = if self.axes == Axes::HeadsFirst { index } else { index / heads } % self.tokens;
        if self.per_sample { index / self.tokens / heads * self.tokens + token } else { token }
    }
}

impl Case for Rope {
    fn operands(&self) -> Vec<Operand> {
        let shape = |leading: Vec<usize>, last| [leading, vec![last]].concat();
        let heads = self.heads.map(|heads| shape(self.arrange([self.batch, heads, self.tokens]), self.size));
        let weight = self.norm.map(|(_, dtype)| Operand::normal(&[self.size], dtype));
        // Random tables: nothing may assume that cos² + sin² is 1.
        let table = shape(self.arrange_table([self.batch, 1, self.tokens]), self.table_width());
        let table = Operand::fixed(&table, self.table, Fill::Normal(1.0));
        let heads = heads.into_iter().map(|shape| Operand::normal(&shape, self.dtype));
        heads.chain(weight.clone()).chain(weight).chain([table.clone(), table]).collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let [.., cos, sin] = inputs else { unreachable!("the tables come last") };
        let tables = RopeTables { cos: cos.value().clone(), sin: sin.value().clone() };
        let (rotary, tokens_first) = (self.half_width.then_some(self.rotary), self.axes != Axes::HeadsFirst);
        let options = RopeOptions { pairing: self.pairing, rotary, tokens_first, in_place: self.in_place };
        let copy = |values: &Var| if self.in_place { values.scale(1.0) } else { Ok(values.clone()) };
        let (q, k) = (copy(&inputs[0])?, copy(&inputs[1])?);
        let (q, k) = match self.norm {
            None => rope_with(&q, &k, &tables, options)?,
            Some((norm, _)) => rms_norm_rope([&q, &k], [&inputs[2], &inputs[3]], norm, &tables, options)?,
        };
        Ok(vec![copy(&q)?, copy(&k)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (mut outputs, mut grads) = (vec![Vec::new(); 2], vec![Vec::new(); inputs.len() - 2]);
        for which in 0..2 {
            for (index, (x, dy)) in
                inputs[which].chunks(self.size).zip(upstream[which].chunks(self.size)).enumerate()
            {
                let at = self.table_row(index, self.heads[which]);
                let [cos, sin] = [2, 1].map(|back| {
                    &row(&inputs[inputs.len() - back], self.table_width(), at)[..self.rotary / 2]
                });
                let (mut head, mut grad) =
                    (x.to_vec(), reference::backward(dy, cos, sin, self.pairing, self.dtype));
                if let Some((options, weights)) = self.norm {
                    let formula = Formula::new(Kind::Rms, options, self.dtype, Some(weights));
                    let (row, terms);
                    row = Row { x, side: &[], weight: &inputs[2 + which] };
                    [head, _] = norm::forward(&formula, row);
                    [grad, terms, _] = norm::backward(&formula, row, [&grad, &[]]);
                    grads[2 + which].extend(terms);
                }
                outputs[which].extend(reference::forward(&head, cos, sin, self.pairing, self.dtype));
                grads[which].extend(grad);
            }
            if let Some((_, weights)) = self.norm {
                grads[2 + which] = column_sums(&grads[2 + which], self.size, weights);
            }
        }
        Expected { outputs, grads }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let (batch, tokens) = (part(self.batch, 1, at), part(self.tokens, 3, at));
        let [q, k] = self.heads.map(|heads| self.arrange([batch.clone(), 0..heads, tokens.clone()]));
        let case = Box::new(Rope { batch: 1, tokens: tokens.len(), ..*self });
        let (weights, table) = (
            vec![Vec::new(); if self.norm.is_some() { 2 } else { 0 }],
            self.arrange_table([batch, 0..1, tokens]),
        );
        Some(Window {
            case,
            inputs: [vec![q.clone(), k.clone()], weights, vec![table; 2]].concat(),
            outputs: vec![Some(q), Some(k)],
        })
    }
}

/// Forward and backward in place, without the engine, which would not overwrite a caller's upstream gradient.
/// Its inputs are q, k, the upstream gradients and the tables.
#[derive(Debug)]
struct GivenUp(Rope);

impl Case for GivenUp {
    fn operands(&self) -> Vec<Operand> {
        let operands = self.0.operands();
        let frozen = [&operands[..2], &operands].concat().into_iter();
        frozen.map(|operand| Operand { differentiable: false, ..operand }).collect()
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let [q, k, of_q, of_k, cos, sin] = std::array::from_fn(|index| inputs[index].value());
        let (ctx, tables) =
            (Context::current(q.device())?, RopeTables { cos: cos.clone(), sin: sin.clone() });
        let options = RopeOptions { in_place: true, ..RopeOptions::default() };
        let (turned, saved) = forward(&ctx, [q, k], None, &tables, options, [true; 4])?;
        let grads = backward(&ctx, &saved, [Some(of_q), Some(of_k)], [true; 2])?;
        Ok(turned.into_iter().chain(grads.into_iter().flatten()).map(Var::from).collect())
    }

    fn reference(&self, inputs: &[Vec<Real>], _: &[Vec<Real>]) -> Expected {
        let Expected { outputs, grads } =
            self.0.reference(&[&inputs[..2], &inputs[4..]].concat(), &inputs[2..4]);
        Expected { outputs: [outputs, grads].concat(), grads: Vec::new() }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let Window { inputs, outputs, .. } = self.0.window(at)?;
        let case = Box::new(GivenUp(Rope { batch: 1, tokens: self.0.tokens.min(3), ..self.0 }));
        Some(Window {
            case,
            inputs: [&inputs[..2], &inputs].concat(),
            outputs: [outputs.clone(), outputs].concat(),
        })
    }
}
