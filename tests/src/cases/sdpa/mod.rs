use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use backfuse::{
    Causal, DType, Device, Dropout, Masking, Result, SdpaOptions, Sequences, Var,
    ops::sdpa::reference::{Key, Query},
    sdpa_with,
};
use backfuse_core::Real;

use crate::{
    Case, Expected, Fill, Operand, Window,
    case::{part, rounded, row},
};

mod list;

pub use list::{BIASED, CAPPED, DROPOUT, FULL, FULL_REPEATABLE, MASKED, OP, PACKED, REPEATABLE, WINDOWED};

#[derive(Clone, Debug)]
struct Sdpa {
    batch: usize,
    key_heads: usize,
    group: usize,
    queries: usize,
    keys: usize,
    size: usize,
    value_size: usize,
    dtype: DType,
    options: SdpaOptions,
    /// Its dtype, and a bit for each axis of the scores that it is broadcast along.
    mask: Option<(DType, usize)>,
    packed: Option<Arc<Packed>>,
    /// For a window, its first head, query and key in the large case, on which dropout depends.
    origin: [usize; 3],
}

struct Packed {
    /// Of the queries, and of the keys.
    offsets: [Vec<usize>; 2],
    /// Made once, as a model does for all its layers.
    made: Mutex<Option<(Device, Sequences)>>,
}

impl std::fmt::Debug for Packed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.offsets.fmt(f)
    }
}

impl Packed {
    fn sequences(&self, device: Device) -> Result<Sequences> {
        let mut made = self.made.lock().expect("no test has panicked");
        if let Some((_, sequences)) = made.as_ref().filter(|(owner, _)| *owner == device) {
            return Ok(sequences.clone());
        }
        let sequences = Sequences::with_keys(&self.offsets[0], &self.offsets[1], device)?;
        // Cases outlive an NPU's shutdown, which no tensor may.
        *made = (!matches!(device, Device::Ascend(_))).then(|| (device, sequences.clone()));
        Ok(sequences)
    }
}

impl Sdpa {
    fn causal([batch, heads, key_heads, tokens, size]: [usize; 5], dtype: DType) -> Sdpa {
        Sdpa {
            batch,
            key_heads,
            group: heads / key_heads,
            queries: tokens,
            keys: tokens,
            size,
            value_size: size,
            dtype,
            options: SdpaOptions { causal: Causal::TopLeft, ..Default::default() },
            mask: None,
            packed: None,
            origin: [0; 3],
        }
    }

    fn with(&self, change: impl FnOnce(&mut Sdpa)) -> Sdpa {
        let mut case = self.clone();
        change(&mut case);
        case
    }

    /// Sequences of these numbers of queries and keys, and `spare` tokens after them.
    fn packed(&self, lengths: &[(usize, usize)], spare: usize) -> Sdpa {
        let mut offsets = [vec![0], vec![0]];
        for (at, (queries, keys)) in lengths.iter().enumerate() {
            offsets[0].push(offsets[0][at] + queries);
            offsets[1].push(offsets[1][at] + keys);
        }
        let [queries, keys] = offsets.each_ref().map(|offsets| offsets[lengths.len()] + spare);
        let packed = Some(Arc::new(Packed { offsets, made: Mutex::new(None) }));
        Sdpa { batch: 1, queries, keys, packed, ..self.clone() }
    }

    fn mask_shape(&self, broadcast: usize) -> [usize; 4] {
        let scores = [self.batch, self.key_heads * self.group, self.queries, self.keys];
        std::array::from_fn(|axis| if broadcast >> axis & 1 == 1 { 1 } else { scores[axis] })
    }

    /// The queries and keys of the sequence that a query is in.
    fn sequence_of(&self, query: usize) -> Option<[Range<usize>; 2]> {
        let Some(packed) = &self.packed else { return Some([0..self.queries, 0..self.keys]) };
        let next = packed.offsets[0].iter().position(|&offset| offset > query)?;
        Some(packed.offsets.each_ref().map(|offsets| offsets[next - 1]..offsets[next]))
    }

    /// Stated apart from the library's own rule, so that a mistake there cannot hide.
    fn seen_by(&self, query: usize) -> Vec<usize> {
        let Some([queries, keys]) = self.sequence_of(query) else { return Vec::new() };
        let own = match self.options.causal {
            Causal::BottomRight => keys.end as i128 - (queries.end - query) as i128,
            _ => (keys.start + query - queries.start) as i128,
        };
        let sees = |&key: &usize| {
            let ahead = key as i128 - own;
            (ahead <= 0 || self.options.causal == Causal::No)
                && self
                    .options
                    .window
                    .is_none_or(|it| -ahead <= it.before as i128 && ahead <= it.after as i128)
        };
        keys.filter(sees).collect()
    }

    /// The keys that a query attends to, each with its index. `head` counts through the whole batch.
    fn keys_of<'a>(&self, inputs: &'a [Vec<Real>], head: usize, query: usize) -> (Vec<usize>, Vec<Key<'a>>) {
        let (heads, first) = (self.key_heads * self.group, head / self.group * self.keys);
        let key = |index: usize| {
            let entry = self.mask.map(|(dtype, broadcast)| {
                let place =
                    [head / heads, head % heads, query, index].into_iter().zip(self.mask_shape(broadcast));
                (dtype, inputs[3][place.fold(0, |at, (index, len)| at * len + index % len)])
            });
            let bias = match entry {
                Some((DType::Bool, entry)) => (entry.value != 0.0).then_some(None)?,
                _ => entry.map(|(_, bias)| bias),
            };
            let survival = self.options.dropout.map(|dropout @ Dropout { probability, .. }| {
                let [first_head, first_query, first_key] = self.origin;
                Real::exact(dropout.keeps(first_head + head, first_query + query, first_key + index))
                    / Real::exact(1.0 - f64::from(probability))
            });
            let (key, value) =
                (row(&inputs[1], self.size, first + index), row(&inputs[2], self.value_size, first + index));
            Some((index, Key { key, value, bias, survival }))
        };
        self.seen_by(query).into_iter().filter_map(key).unzip()
    }
}

impl Case for Sdpa {
    fn operands(&self) -> Vec<Operand> {
        let heads = |count, tokens, size| Operand::normal(&[self.batch, count, tokens, size], self.dtype);
        let mask = self.mask.map(|(dtype, broadcast)| {
            let fill = if dtype == DType::Bool { Fill::Indices(2, None) } else { Fill::Normal(2.0) };
            Operand::fixed(&self.mask_shape(broadcast), dtype, fill)
        });
        let inputs = [
            heads(self.key_heads * self.group, self.queries, self.size),
            heads(self.key_heads, self.keys, self.size),
            heads(self.key_heads, self.keys, self.value_size),
        ];
        inputs.into_iter().chain(mask).collect()
    }

    /// Scores stay in f32, where a rounding would be raised to a power.
    fn vendor_may_round(&self, input: usize) -> bool {
        input == 2
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let sequences =
            self.packed.as_ref().map(|packed| packed.sequences(inputs[0].value().device())).transpose()?;
        let masking =
            Masking { mask: inputs.get(3).map(Var::value), sequences: sequences.as_ref(), seed_offset: None };
        Ok(vec![sdpa_with(&inputs[0], &inputs[1], &inputs[2], masking, self.options)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let Sdpa { size, value_size, dtype, .. } = *self;
        let default_scale = Real::exact(1.0) / Real::exact(size as f64).sqrt();
        let (scale, softcap) =
            (self.options.scale.map_or(default_scale, Real::exact), self.options.softcap.map(Real::exact));
        let (mut out, mut grads, per_key_head) = (Vec::new(), vec![Vec::new(); 3], self.group * self.queries);
        for key_head in 0..self.batch * self.key_heads {
            // For each key, the weights that its two gradients give to each query's row.
            let mut shares = vec![Vec::new(); self.keys];
            for at in key_head * per_key_head..(key_head + 1) * per_key_head {
                let (indices, keys) = self.keys_of(inputs, at / self.queries, at % self.queries);
                let query = Query {
                    query: row(&inputs[0], size, at),
                    keys: &keys,
                    value_size,
                    scale,
                    softcap,
                    dtype,
                };
                let share = query.backward(row(&upstream[0], value_size, at));
                out.extend(query.forward());
                grads[0].extend(share.query);
                for (seen, index) in indices.into_iter().enumerate() {
                    shares[index].push((at, [share.key_weights[seen], share.value_weights[seen]]));
                }
            }
            for (which, (rows, size)) in
                [(&inputs[0], size), (&upstream[0], value_size)].into_iter().enumerate()
            {
                let element = |at: usize| {
                    let term = |(query, weights): &(usize, [Real; 2])| {
                        weights[which] * rows[query * size + at % size]
                    };
                    Real::sum_in_order(shares[at / size].iter().map(term))
                };
                grads[1 + which].extend(rounded((0..self.keys * size).map(element), dtype));
            }
        }
        Expected { outputs: vec![out], grads }
    }

    /// A few queries of one key head, with the keys that they see.
    fn window(&self, at: f64) -> Option<Window> {
        let (batch, key_head, queries) =
            (part(self.batch, 1, at), part(self.key_heads, 1, at), part(self.queries, 3, at));
        let queries = queries.start..queries.end.min(self.sequence_of(queries.start)?[0].end);
        let keys = *self.seen_by(queries.start).first()?..self.seen_by(queries.end - 1).last()? + 1;
        let q = vec![batch.clone(), key_head.start * self.group..key_head.end * self.group, queries.clone()];
        let k = vec![batch, key_head, keys.clone()];
        let mask = self.mask.map(|(_, broadcast)| {
            let part = |(axis, range): (usize, &Range<usize>)| {
                if broadcast >> axis & 1 == 1 { 0..1 } else { range.clone() }
            };
            Vec::from_iter(q.iter().chain([&keys]).enumerate().map(part))
        });
        let case = self.with(|case| {
            case.origin = [q[0].start * self.key_heads * self.group + q[1].start, queries.start, keys.start];
            (case.batch, case.key_heads, case.queries, case.keys, case.packed) =
                (1, 1, queries.len(), keys.len(), None);
            if case.options.causal != Causal::No {
                case.options.causal = Causal::BottomRight;
            }
        });
        let inputs = [q.clone(), k.clone(), k].into_iter().chain(mask).collect();
        Some(Window { case: Box::new(case), inputs, outputs: vec![Some(q)] })
    }
}
