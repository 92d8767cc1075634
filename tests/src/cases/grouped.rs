use backfuse::{
    DType, Device, Groups, Result, Var, grouped_matmul,
    ops::matmul::reference::{product, transpose},
};
use backfuse_core::Real;
use proptest::{collection::vec, prelude::*};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{index_dtype, size, width};
use crate::{
    Benchmark, Case, Expected, Op, Operand, Window,
    case::{all, part, rounded, row, shared},
};

pub const OP: Op = Op {
    name: "grouped_matmul",
    cases: |dtype| {
        let shapes: [(&[usize], _, _); 14] = [
            (&[1], 0, [1, 1]),
            (&[2, 0, 3], 0, [16, 16]),
            (&[32, 13], 3, [16, 24]),
            (&[0, 130, 64, 1, 0, 257], 70, [72, 40]),
            (&[20, 9], 0, [264, 520]),
            (&[17, 70], 1, [13, 7]),
            (&[4500], 0, [8, 264]),
            (&[5; 300], 0, [8, 8]),
            (&[0, 0, 0], 0, [16, 16]),
            (&[], 3, [8, 8]),
            (&[2, 2], 0, [0, 8]),
            // Past what one call of an NPU's operator takes.
            (&[2; 2050], 1, [2, 3]),
            (&[1, 2], 0, [65_536, 1]),
            (&[2, 1], 0, [1, 65_536]),
        ];
        let both = |(sizes, spare, [depth, cols]): (&[usize], _, [usize; 2])| {
            let plain = Grouped { spare, ..Grouped::plain(sizes.into(), depth, cols, dtype) };
            [Grouped { transposed: true, counts: true, index: DType::I64, ..plain.clone() }, plain]
        };
        all(shapes.into_iter().flat_map(both))
    },
    arbitrary: |dtype| {
        let case =
            move |(sizes, spare, depth, cols, [transposed, counts], index): (_, _, _, _, [bool; 2], _)| {
                shared(Grouped {
                    spare,
                    transposed,
                    counts,
                    index,
                    ..Grouped::plain(sizes, depth, cols, dtype)
                })
            };
        (vec(size(140), 0..5), size(9), width(80), width(48), any::<[bool; 2]>(), index_dtype())
            .prop_map(case)
            .boxed()
    },
    large: |device| {
        let groups = if device == Device::Cpu { 257 } else { 513 };
        let only_the_last = Vec::from_iter((1..=groups).map(|group| usize::from(group == groups)));
        let mut cases = Vec::from(
            [only_the_last, vec![3; groups]].map(|sizes| Grouped::plain(sizes, 4096, 2048, DType::Bf16)),
        );
        cases.push(Grouped::plain(vec![262_145; groups / 128], 16, 4096, DType::Bf16));
        all(cases)
    },
    axes: "groups x rows x inputs x outputs",
    shapes: |device| {
        if device == Device::Cpu { &[&[8, 4096, 2048, 1536]] } else { &[&[128, 65_536, 2048, 1536]] }
    },
    benchmark: |shape, dtype| {
        let &[groups, rows, depth, cols] = shape else { return None };
        // Each row goes to a random group.
        let (mut sizes, mut random) = (vec![0; groups], Pcg64Mcg::seed_from_u64(0));
        (0..rows).for_each(|_| sizes[random.random_range(0..groups)] += 1);
        let bytes = (3 * (rows + groups * cols) * depth + 2 * rows * cols) * dtype.size();
        Some(Benchmark::product(Grouped::plain(sizes, depth, cols, dtype), bytes, rows * depth * cols))
    },
};

#[derive(Clone, Debug)]
struct Grouped {
    sizes: Vec<usize>,
    /// Rows after the last group.
    spare: usize,
    depth: usize,
    cols: usize,
    dtype: DType,
    /// Whether the weight is `[groups, cols, depth]`.
    transposed: bool,
    counts: bool,
    index: DType,
}

impl Grouped {
    fn plain(sizes: Vec<usize>, depth: usize, cols: usize, dtype: DType) -> Grouped {
        Grouped { sizes, spare: 0, depth, cols, dtype, transposed: false, counts: false, index: DType::I32 }
    }

    fn start(&self, group: usize) -> usize {
        self.sizes[..group].iter().sum()
    }
}

impl Case for Grouped {
    fn operands(&self) -> Vec<Operand> {
        let (groups, &Grouped { depth, cols, .. }) = (self.sizes.len(), self);
        let given = (0..groups)
            .map(|group| if self.counts { self.sizes[group] } else { self.start(group + 1) } as i64);
        vec![
            Operand::normal(&[self.start(groups) + self.spare, depth], self.dtype),
            Operand::normal(
                &if self.transposed { [groups, cols, depth] } else { [groups, depth, cols] },
                self.dtype,
            ),
            Operand::listed(given.collect(), self.index),
        ]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let weight = if self.transposed { &inputs[1].transpose(1, 2)? } else { &inputs[1] };
        let groups = if self.counts { Groups::Counts } else { Groups::Offsets }(inputs[2].value());
        Ok(vec![grouped_matmul(&inputs[0], weight, groups)?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (&Grouped { depth, cols, dtype, .. }, [mut out, mut grad_x, mut grad_weight]) =
            (self, [const { Vec::new() }; 3]);
        for (group, &rows) in self.sizes.iter().enumerate() {
            let x = &inputs[0][self.start(group) * depth..][..rows * depth];
            let (dy, weight) = (
                &upstream[0][self.start(group) * cols..][..rows * cols],
                row(&inputs[1], depth * cols, group),
            );
            let weight = if self.transposed { transpose(weight, [cols, depth]) } else { weight.to_vec() };
            out.extend(product(x, &weight, [rows, depth, cols]));
            grad_x.extend(product(dy, &transpose(&weight, [depth, cols]), [rows, cols, depth]));
            let grad = product(&transpose(x, [rows, depth]), dy, [depth, rows, cols]);
            grad_weight.extend(if self.transposed { transpose(&grad, [depth, cols]) } else { grad });
        }
        out.resize(upstream[0].len(), Real::default());
        grad_x.resize(inputs[0].len(), Real::default());
        Expected {
            outputs: vec![rounded(out, dtype)],
            grads: vec![rounded(grad_x, dtype), rounded(grad_weight, dtype)],
        }
    }

    /// Rows of one group, and the group before it, whose weight then gets no gradient.
    fn window(&self, at: f64) -> Option<Window> {
        let group = (0..self.sizes.len())
            .filter(|&group| self.sizes[group] > 0)
            .min_by_key(|group| group.abs_diff(part(self.sizes.len(), 1, at).start))?;
        let (own, cols, groups) =
            (part(self.sizes[group], 5, at), part(self.cols, 5, at), group.saturating_sub(1)..group + 1);
        let rows = self.start(group) + own.start..self.start(group) + own.end;
        let sizes = groups.clone().map(|other| if other == group { rows.len() } else { 0 }).collect();
        (!self.transposed).then(|| Window {
            case: Box::new(Grouped { sizes, spare: 0, cols: cols.len(), ..*self }),
            inputs: vec![vec![rows.clone()], vec![groups, 0..self.depth, cols.clone()], vec![]],
            outputs: vec![Some(vec![rows, cols])],
        })
    }
}
