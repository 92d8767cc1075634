use backfuse::{
    DType, Device, Dispatch, Result, RouteOptions, Tensor, Var, embedding, ops::moe::reference,
    permute_tokens, route, unpermute_tokens,
};
use backfuse_core::Real;
use proptest::prelude::*;

use super::{same_or_f32, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, row, shared},
};

pub const ROUTE: Op = Op {
    name: "route",
    cases: |dtype| {
        let shapes = [(3, 1, 1), (40, 8, 2), (300, 128, 8), (9, 33, 32), (5, 2048, 10), (0, 4, 2)];
        let both = |(tokens, experts, top_k)| {
            [true, false].map(|renormalise| Route {
                tokens,
                experts,
                dtype,
                options: RouteOptions { top_k, renormalise },
            })
        };
        all(shapes.into_iter().flat_map(both))
    },
    arbitrary: |dtype| {
        let case = move |(tokens, experts, top_k, renormalise): (_, usize, usize, _)| {
            shared(Route {
                tokens,
                experts,
                dtype,
                options: RouteOptions { top_k: top_k.min(experts), renormalise },
            })
        };
        (size(30), width(100), 1..10usize, any::<bool>()).prop_map(case).boxed()
    },
    axes: "tokens x experts x chosen",
    shapes: |device| if device == Device::Cpu { &[&[4096, 128, 8]] } else { &[&[32_768, 128, 8]] },
    benchmark: |shape, dtype| {
        let &[tokens, experts, top_k] = shape else { return None };
        let case = Route { tokens, experts, dtype, options: RouteOptions::top(top_k) };
        Some(Benchmark::moving(case, 2 * tokens * (experts + top_k) * dtype.size()))
    },
    ..Op::SMALL
};

pub const DISPATCH: Op = Op {
    name: "dispatch",
    cases: |dtype| {
        let shapes =
            [[1, 1, 1, 1], [9, 40, 2, 33], [700, 16, 8, 24], [5, 3, 5, 2056], [0, 4, 2, 8], [3, 4, 2, 0]];
        all(shapes
            .into_iter()
            .flat_map(|shape| [dtype, DType::F32].map(|weights| Permutes { shape, dtype, weights })))
    },
    arbitrary: |dtype| {
        let case = move |(tokens, experts, top_k, width, weights)| {
            shared(Permutes { shape: [tokens, experts, top_k, width], dtype, weights })
        };
        (size(200), 1..40usize, 1..9usize, width(100), same_or_f32(dtype)).prop_map(case).boxed()
    },
    large: |device| {
        let case = Permutes { shape: [131_073, 64, 4, 4096], dtype: DType::Bf16, weights: DType::Bf16 };
        all((device != Device::Cpu).then_some(case))
    },
    axes: "tokens x experts x chosen x width",
    shapes: |device| {
        if device == Device::Cpu { &[&[1024, 128, 8, 2048]] } else { &[&[16_384, 128, 8, 2048]] }
    },
    benchmark: |shape, dtype| {
        let shape @ [tokens, _, top_k, width] = shape.try_into().ok()?;
        let bytes = (4 + 5 * top_k) * tokens * width * dtype.size();
        Some(Benchmark::moving(Permutes { shape, dtype, weights: dtype }, bytes))
    },
};

fn integers(values: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Real> {
    values.into_iter().map(|value| Real::exact(value as f64))
}

#[derive(Clone, Copy, Debug)]
struct Route {
    tokens: usize,
    experts: usize,
    dtype: DType,
    options: RouteOptions,
}

impl Case for Route {
    fn operands(&self) -> Vec<Operand> {
        vec![Operand::normal(&[self.tokens, self.experts], self.dtype).filled(Fill::Normal(3.0))]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        route(&inputs[0], self.options).map(|(weights, experts)| vec![weights, experts.into()])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let [mut weights, mut experts, mut grad] = [const { Vec::new() }; 3];
        for (logits, upstream) in inputs[0].chunks(self.experts).zip(upstream[0].chunks(self.options.top_k)) {
            let (chosen, own) = reference::route(logits, self.options, self.dtype);
            weights.extend(own);
            experts.extend(integers(chosen));
            grad.extend(reference::route_backward(logits, upstream, self.options, self.dtype));
        }
        Expected { outputs: vec![weights, experts], grads: vec![grad] }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let tokens = vec![part(self.tokens, 3, at)];
        let case = Box::new(Route { tokens: tokens[0].len(), ..*self });
        Some(Window { case, inputs: vec![tokens.clone()], outputs: vec![Some(tokens); 2] })
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }
}

/// A permute and, of other rows, an unpermute.
#[derive(Clone, Copy, Debug)]
struct Permutes {
    /// Tokens, experts, experts a token, and width.
    shape: [usize; 4],
    dtype: DType,
    weights: DType,
}

/// Each sorted row's slot, and each slot's row.
fn order(experts: &[usize]) -> [Vec<usize>; 2] {
    let slots = reference::sorted_slots(experts);
    [slots.clone(), reference::sorted_slots(&slots)]
}

impl Case for Permutes {
    fn operands(&self) -> Vec<Operand> {
        let [tokens, experts, top_k, width] = self.shape;
        vec![
            Operand::normal(&[tokens, width], self.dtype),
            Operand::normal(&[tokens * top_k, width], self.dtype),
            Operand::normal(&[tokens, top_k], self.weights),
            Operand::fixed(&[tokens, top_k], DType::I32, Fill::Indices(experts, None)),
        ]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let dispatch = Dispatch::new(inputs[3].value(), self.shape[1])?;
        let (sorted, summed) =
            (permute_tokens(&inputs[0], &dispatch)?, unpermute_tokens(&inputs[1], &inputs[2], &dispatch)?);
        Ok(vec![sorted, summed, dispatch.offsets.into(), dispatch.experts.into()])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (Permutes { shape: [tokens, count, top_k, width], dtype, .. }, ones) =
            (*self, [Real::exact(1.0); 32]);
        let experts = Vec::from_iter(inputs[3].iter().map(|expert| expert.value as usize));
        let [slots, rows] = order(&experts);
        let combine = |all: &[Real], token: usize, weights: &[Real]| {
            let own = Vec::from_iter(rows[token * top_k..][..top_k].iter().map(|&at| row(all, width, at)));
            reference::combine(&own, weights, dtype)
        };
        let dy = |slot: usize| row(&upstream[1], width, slot / top_k);
        let outputs = vec![
            slots.iter().flat_map(|slot| row(&inputs[0], width, slot / top_k)).copied().collect(),
            (0..tokens).flat_map(|token| combine(&inputs[1], token, row(&inputs[2], top_k, token))).collect(),
            integers((0..count).map(|expert| experts.iter().filter(|&&other| other <= expert).count()))
                .collect(),
            integers(slots.iter().map(|&slot| experts[slot])).collect(),
        ];
        let grads = vec![
            (0..tokens).flat_map(|token| combine(&upstream[0], token, &ones)).collect(),
            slots
                .iter()
                .flat_map(|&slot| reference::combine(&[dy(slot)], &inputs[2][slot..], dtype))
                .collect(),
            (0..slots.len())
                .map(|slot| Real::dot(dy(slot), row(&inputs[1], width, rows[slot])).rounded(self.weights))
                .collect(),
        ];
        Expected { outputs, grads }
    }

    fn run_unfused(&self, inputs: &[Var]) -> Option<Result<Vec<Var>>> {
        let ([tokens, count, top_k, _], device) = (self.shape, inputs[0].device());
        let run = || {
            let experts =
                Vec::from_iter(inputs[3].value().to_vec::<i32>()?.into_iter().map(|expert| expert as usize));
            let upload = |ids: Vec<usize>, shape: &[usize]| {
                Tensor::from_slice(&Vec::from_iter(ids.iter().map(|&id| id as i64)), shape, device)
            };
            let [slots, rows] = order(&experts);
            let sorted = Vec::from_iter(slots.iter().map(|&slot| experts[slot]));
            let offsets = (0..count).map(|expert| sorted.partition_point(|&other| other <= expert)).collect();
            let terms = embedding(&inputs[1], &upload(rows, &[tokens, top_k])?)?;
            Ok(vec![
                embedding(
                    &inputs[0],
                    &upload(slots.iter().map(|slot| slot / top_k).collect(), &[slots.len()])?,
                )?,
                terms.mul(&inputs[2].reshape(&[tokens, top_k, 1])?)?.sum_axes(&[1])?,
                upload(offsets, &[count])?.into(),
                upload(sorted, &[slots.len()])?.into(),
            ])
        };
        Some(run())
    }

    fn differentiable_outputs(&self) -> usize {
        2
    }
}
