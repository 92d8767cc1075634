use backfuse::{DType, Device, Result, RopeTables, Var, ops::rope::reference, rope};
use backfuse_core::Real;
use proptest::prelude::*;

use super::{same_or_f32, size, width};
use crate::{
    Benchmark, Case, Expected, Fill, Op, Operand, Window,
    case::{all, part, row, shared},
};

pub const OP: Op = Op {
    name: "rope",
    cases: |dtype| {
        let shapes = [
            [1, 1, 1, 1, 2],
            [2, 17, 9, 3, 64],
            [2, 130, 5, 2, 128],
            [3, 1, 4, 2, 72],
            [1, 5, 2, 7, 6],
            [2, 0, 2, 1, 8],
        ];
        let base = Rope::plain([2, 9, 4, 2, 64], dtype);
        let tables = [Rope { table: DType::F32, ..base }, Rope { per_sample: true, ..base }];
        all(shapes.map(|shape| Rope::plain(shape, dtype)).into_iter().chain(tables))
    },
    arbitrary: |dtype| {
        let case =
            move |(batch, tokens, q_heads, k_heads, half, table, per_sample): (_, _, _, _, usize, _, _)| {
                shared(Rope {
                    table,
                    per_sample,
                    ..Rope::plain([batch, tokens, q_heads, k_heads, 2 * half], dtype)
                })
            };
        (size(3), size(40), size(9), size(4), width(80), same_or_f32(dtype), any::<bool>())
            .prop_map(case)
            .boxed()
    },
    large: |device| {
        if device == Device::Cpu {
            Vec::new()
        } else {
            all([Rope::plain([129, 4096, 64, 8, 128], DType::Bf16)])
        }
    },
    axes: "batch x tokens x q heads x k heads x size",
    shapes: |device| {
        if device == Device::Cpu { &[&[2, 2048, 32, 8, 128]] } else { &[&[4, 4096, 32, 8, 128]] }
    },
    benchmark: |shape, dtype| {
        let &[batch, tokens, q_heads, k_heads, size] = shape else { return None };
        let bytes = 4 * batch * tokens * (q_heads + k_heads) * size * dtype.size();
        Some(Benchmark {
            case: shared(Rope::plain([batch, tokens, q_heads, k_heads, size], dtype)),
            bytes,
            flops: 0,
        })
    },
};

#[derive(Clone, Copy, Debug)]
struct Rope {
    batch: usize,
    tokens: usize,
    heads: [usize; 2],
    size: usize,
    dtype: DType,
    table: DType,
    per_sample: bool,
}

impl Rope {
    fn plain([batch, tokens, q_heads, k_heads, size]: [usize; 5], dtype: DType) -> Rope {
        Rope { batch, tokens, heads: [q_heads, k_heads], size, dtype, table: dtype, per_sample: false }
    }
}

impl Case for Rope {
    fn operands(&self) -> Vec<Operand> {
        // Random tables: nothing may assume that cos² + sin² is 1.
        let table = Operand::fixed(
            &[self.batch, self.tokens, self.size][usize::from(!self.per_sample)..],
            self.table,
            Fill::Normal(1.0),
        );
        let [q, k] =
            self.heads.map(|heads| Operand::normal(&[self.batch, heads, self.tokens, self.size], self.dtype));
        vec![q, k, table.clone(), table]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let tables = RopeTables { cos: inputs[2].value().clone(), sin: inputs[3].value().clone() };
        rope(&inputs[0], &inputs[1], &tables).map(|(q, k)| vec![q, k])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        type Formula = fn(&[Real], &[Real], &[Real], DType) -> Vec<Real>;
        let apply = |formula: Formula, tensors: &[Vec<Real>]| {
            let turn = |(values, heads): (&Vec<Real>, usize)| {
                let one = |(index, head)| {
                    let sample = if self.per_sample { index / self.tokens / heads } else { 0 };
                    let angles = sample * self.tokens + index % self.tokens;
                    formula(
                        head,
                        row(&inputs[2], self.size, angles),
                        row(&inputs[3], self.size, angles),
                        self.dtype,
                    )
                };
                values.chunks(self.size).enumerate().flat_map(one).collect()
            };
            tensors.iter().zip(self.heads).map(turn).collect()
        };
        Expected { outputs: apply(reference::forward, inputs), grads: apply(reference::backward, upstream) }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let tokens = part(self.tokens, 3, at);
        let [q, k] = self.heads.map(|heads| vec![part(self.batch, 1, at), 0..heads, tokens.clone()]);
        let case = Box::new(Rope { batch: 1, tokens: tokens.len(), ..*self });
        Some(Window {
            case,
            inputs: vec![q.clone(), k.clone(), vec![tokens.clone()], vec![tokens]],
            outputs: vec![Some(q), Some(k)],
        })
    }
}
