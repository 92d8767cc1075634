use backfuse::{Causal, DType, Device, Result, SdpaOptions, Var, ops::sdpa::reference, sdpa};
use backfuse_core::Real;
use proptest::{option, prelude::*, sample::select};

use super::{size, width};
use crate::{
    Benchmark, Case, Expected, Op, Operand, Window,
    case::{all, part, rounded, row, shared},
};

const CAUSAL: [Causal; 3] = [Causal::No, Causal::TopLeft, Causal::BottomRight];

pub const OP: Op = Op {
    name: "sdpa",
    cases: |dtype| {
        let sizes = [
            [2, 6, 2, 70, 64],
            [1, 2, 1, 321, 128],
            [1, 2, 2, 37, 5],
            [1, 1, 1, 130, 72],
            [1, 2, 1, 67, 256],
            [3, 1, 1, 1, 16],
            [2, 2, 1, 4, 8],
            [1, 258, 2, 3, 4],
        ];
        let base = Sdpa::causal([2, 2, 1, 33, 32], dtype);
        let lengths = [(33, 33), (150, 41), (3, 200), (5, 0), (0, 5)];
        let masks = CAUSAL.into_iter().flat_map(|causal| {
            lengths.map(|(queries, keys)| Sdpa {
                queries,
                keys,
                options: SdpaOptions { causal, scale: None },
                ..base
            })
        });
        let scales = [-0.3, 2.0]
            .map(|scale| Sdpa { options: SdpaOptions { scale: Some(scale), ..base.options }, ..base });
        all(sizes.map(|shape| Sdpa::causal(shape, dtype)).into_iter().chain(masks).chain(scales))
    },
    arbitrary: |dtype| {
        let case = move |(batch, key_heads, group, queries, keys, size, causal, scale)| {
            shared(Sdpa {
                batch,
                key_heads,
                group,
                queries,
                keys,
                size,
                dtype,
                options: SdpaOptions { causal, scale },
            })
        };
        (
            size(2),
            1..3usize,
            1..4usize,
            size(140),
            size(200),
            width(80),
            select(&CAUSAL[..]),
            option::of(0.05..0.6f32),
        )
            .prop_map(case)
            .boxed()
    },
    large: |device| {
        if device == Device::Cpu {
            Vec::new()
        } else {
            all([Sdpa::causal([4100, 32, 8, 256, 128], DType::Bf16)])
        }
    },
    axes: "batch x heads x key heads x tokens x size",
    shapes: |device| match device {
        Device::Cpu => &[&[1, 8, 8, 1024, 64], &[1, 8, 8, 2048, 128]],
        _ => &[&[4, 32, 8, 4096, 128], &[16, 16, 8, 512, 128], &[8, 9, 3, 2048, 64]],
    },
    benchmark: |shape, dtype| {
        let &[batch, heads, key_heads, tokens, size] = shape else { return None };
        heads.is_multiple_of(key_heads).then(|| Benchmark {
            case: shared(Sdpa::causal([batch, heads, key_heads, tokens, size], dtype)),
            bytes: 6 * batch * (heads + key_heads) * tokens * size * dtype.size(),
            flops: 7 * batch * heads * tokens * tokens * size,
        })
    },
};

#[derive(Clone, Copy, Debug)]
struct Sdpa {
    batch: usize,
    key_heads: usize,
    group: usize,
    queries: usize,
    keys: usize,
    size: usize,
    dtype: DType,
    options: SdpaOptions,
}

impl Sdpa {
    fn causal([batch, heads, key_heads, tokens, size]: [usize; 5], dtype: DType) -> Sdpa {
        let options = SdpaOptions { causal: Causal::TopLeft, scale: None };
        Sdpa {
            batch,
            key_heads,
            group: heads / key_heads,
            queries: tokens,
            keys: tokens,
            size,
            dtype,
            options,
        }
    }

    /// Stated apart from the library's own rule, so that a mistake there cannot hide.
    fn seen_by(&self, query: usize) -> usize {
        match self.options.causal {
            Causal::No => self.keys,
            Causal::TopLeft => self.keys.min(query + 1),
            Causal::BottomRight => (self.keys + query + 1).saturating_sub(self.queries),
        }
    }
}

impl Case for Sdpa {
    fn operands(&self) -> Vec<Operand> {
        let keys = Operand::normal(&[self.batch, self.key_heads, self.keys, self.size], self.dtype);
        vec![
            Operand::normal(&[self.batch, self.key_heads * self.group, self.queries, self.size], self.dtype),
            keys.clone(),
            keys,
        ]
    }

    /// Scores stay in f32, where a rounding would be raised to a power.
    fn vendor_may_round(&self, input: usize) -> bool {
        input == 2
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        Ok(vec![sdpa(&inputs[0], &inputs[1], &inputs[2], self.options)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let default_scale = Real::exact(1.0) / Real::exact(self.size as f64).sqrt();
        let (scale, per_key_head) =
            (self.options.scale.map_or(default_scale, Real::exact), self.group * self.queries);
        let (mut out, mut grads) = (Vec::new(), vec![Vec::new(); 3]);
        for key_head in 0..self.batch * self.key_heads {
            let rows = |tensor, count| {
                (0..count).map(|index| row(tensor, self.size, key_head * count + index)).collect::<Vec<_>>()
            };
            let [queries, upstream] = [&inputs[0][..], &upstream[0]].map(|tensor| rows(tensor, per_key_head));
            let [keys, values] = [&inputs[1][..], &inputs[2]].map(|tensor| rows(tensor, self.keys));
            let mut shares = Vec::new();
            for (index, query) in queries.iter().enumerate() {
                let seen = self.seen_by(index % self.queries);
                out.extend(reference::forward(query, &keys[..seen], &values[..seen], scale, self.dtype));
                let share = reference::backward(
                    query,
                    &keys[..seen],
                    &values[..seen],
                    upstream[index],
                    scale,
                    self.dtype,
                );
                grads[0].extend(share.query);
                shares.push([share.key_weights, share.value_weights]);
            }
            for (which, rows) in [&queries, &upstream].into_iter().enumerate() {
                let element = |at: usize| {
                    let term = |(share, row): (&[Vec<Real>; 2], &&[Real])| {
                        Some(*share[which].get(at / self.size)? * row[at % self.size])
                    };
                    Real::sum_in_order(shares.iter().zip(rows).filter_map(term))
                };
                grads[1 + which].extend(rounded((0..self.keys * self.size).map(element), self.dtype));
            }
        }
        Expected { outputs: vec![out], grads }
    }

    /// A few queries of one key head, with the keys up to them.
    fn window(&self, at: f64) -> Option<Window> {
        let (batch, key_head, queries) =
            (part(self.batch, 1, at), part(self.key_heads, 1, at), part(self.queries, 3, at));
        let q = vec![batch.clone(), key_head.start * self.group..key_head.end * self.group, queries.clone()];
        let k = vec![batch, key_head, 0..queries.end];
        let options = SdpaOptions { causal: Causal::BottomRight, ..self.options };
        let case = Box::new(Sdpa {
            batch: 1,
            key_heads: 1,
            queries: queries.len(),
            keys: queries.end,
            options,
            ..*self
        });
        Some(Window { case, inputs: vec![q.clone(), k.clone(), k], outputs: vec![Some(q)] })
    }
}
