use backfuse::{
    DType, Device, Groups, Linear, LowRank, Result, Var,
    ops::matmul::reference::{product, transpose},
};
use backfuse_core::Real;
use proptest::{collection::vec, option, prelude::*, sample::select};

use super::{size, width};
use crate::{
    Benchmark, Case, Expected, Op, Operand, Window,
    case::{all, column_sums, part, rounded, row, shared},
};

const SCALE: f32 = 0.37;
const MAIN_GRAD: f32 = 0.5;

pub const OP: Op = Op {
    name: "linear",
    cases: |dtype| {
        let dense: [(_, _, &[usize], _); 13] = [
            (45, 24, &[512, 256, 40], 8),
            (33, 16, &[256, 256], 16),
            (1, 1, &[1], 1),
            (70, 264, &[272, 40, 40], 8),
            (300, 40, &[24, 24], 16),
            (33, 72, &[8, 8, 16], 32),
            (65, 24, &[40], 96),
            (9, 16, &[16, 8], 64),
            (37, 13, &[5, 0, 9], 4),
            (20, 17, &[7, 6], 3),
            (50, 24, &[32], 0),
            (0, 8, &[8], 8),
            (3, 0, &[8], 8),
        ];
        let grouped: [(&[usize], _, _, _); 5] = [
            (&[0, 130, 64, 1, 0, 33], 72, 40, 8),
            (&[20, 9], 264, 520, 16),
            (&[17, 70], 13, 7, 3),
            (&[5, 40], 24, 16, 80),
            (&[32, 13], 16, 24, 0),
        ];
        let dense = dense.map(|(rows, inputs, parts, rank)| Adapted::dense(rows, inputs, parts, rank, dtype));
        let grouped = grouped.map(|(sizes, inputs, outputs, rank)| Adapted {
            sizes: Some(sizes.into()),
            ..Adapted::dense(sizes.iter().sum::<usize>() + 3, inputs, &[outputs], rank, dtype)
        });
        let both = |plain: Adapted| {
            [Adapted { main_grads: true, bias: plain.sizes.is_none(), ..plain.clone() }, plain]
        };
        all(dense.into_iter().chain(grouped).flat_map(both))
    },
    arbitrary: |dtype| {
        let case = move |(rows, inputs, parts, rank, sizes, [bias, main_grads]): (
            _,
            _,
            Vec<_>,
            _,
            Option<Vec<_>>,
            [bool; 2],
        )| {
            let (grouped, parts) = (
                sizes.iter().flatten().sum::<usize>(),
                &parts[..if sizes.is_some() { 1 } else { parts.len() }],
            );
            let plain = Adapted::dense(rows + grouped, inputs, parts, rank, dtype);
            shared(Adapted { bias: bias && sizes.is_none(), sizes, main_grads, ..plain })
        };
        let ranks = select(&[0, 1, 4, 8, 12, 16][..]);
        (
            size(70),
            width(80),
            vec(width(40), 1..4),
            ranks,
            option::of(vec(size(40), 1..4)),
            any::<[bool; 2]>(),
        )
            .prop_map(case)
            .boxed()
    },
    // Hopper's own kernel takes only products that fill the card.
    large: |device| {
        let rows = if device == Device::Cpu { 530_000 } else { 1_050_000 };
        let filling = |(rows, inputs, parts, rank, dtype): (_, _, &[usize], _, _)| {
            let plain = Adapted::dense(rows, inputs, parts, rank, dtype);
            [Adapted { bias: true, main_grads: true, ..plain.clone() }, plain]
        };
        let shapes: [(_, _, &[usize], _, _); 4] = [
            (8190, 512, &[256, 128, 120], 8, DType::Bf16),
            (8111, 499, &[250, 251], 3, DType::F16),
            (8192, 512, &[256, 128, 128], 32, DType::Bf16),
            (rows, 16, &[2048, 2048], 8, DType::Bf16),
        ];
        all(shapes.into_iter().flat_map(filling))
    },
    axes: "rows x inputs x outputs x rank",
    shapes: |device| if device == Device::Cpu { &[&[1024, 576, 3072, 8]] } else { &[&[8192, 1024, 6144, 8]] },
    benchmark: |shape, dtype| {
        let &[rows, inputs, outputs, rank] = shape else { return None };
        let case = Adapted {
            frozen: rank > 0,
            main_grads: true,
            ..Adapted::dense(rows, inputs, &[outputs], rank, dtype)
        };
        Some(Benchmark {
            forward_flops: 2 * rows * inputs * outputs,
            flops: if case.frozen { 4 } else { 6 } * rows * inputs * outputs,
            bytes: (3 * rows * inputs + 2 * (rows + inputs) * outputs) * dtype.size(),
            case: shared(case),
        })
    },
};

#[derive(Clone, Debug)]
struct Adapted {
    rows: usize,
    inputs: usize,
    parts: Vec<usize>,
    /// 0 for no adapter.
    rank: usize,
    dtype: DType,
    /// Of the groups, which may leave rows over.
    sizes: Option<Vec<usize>>,
    bias: bool,
    main_grads: bool,
    /// Whether the weight is.
    frozen: bool,
}

impl Adapted {
    fn dense(rows: usize, inputs: usize, parts: &[usize], rank: usize, dtype: DType) -> Adapted {
        Adapted {
            rows,
            inputs,
            parts: parts.into(),
            rank,
            dtype,
            sizes: None,
            bias: false,
            main_grads: false,
            frozen: false,
        }
    }

    fn outputs(&self) -> usize {
        self.parts.iter().sum()
    }

    /// The result and the gradient of `x` for one group, and the sums for its weight, A and B.
    fn group(&self, [x, dy, weight, a, b]: [&[Real]; 5], rows: usize) -> [Vec<Real>; 5] {
        let (&Adapted { inputs, rank, dtype, .. }, outputs) = (self, self.outputs());
        // A device may round a product before it scales it, or before it adds another.
        let scaled = |sums: Vec<Real>| {
            rounded(rounded(sums, dtype).into_iter().map(|sum| sum * Real::exact(SCALE)), dtype)
        };
        let plus = |first: Vec<Real>, second: Vec<Real>| {
            Vec::from_iter(rounded(first, dtype).into_iter().zip(rounded(second, dtype)).map(|(a, b)| a + b))
        };
        let mut out = product(x, &transpose(weight, [outputs, inputs]), [rows, inputs, outputs]);
        let mut grad_x = product(dy, weight, [rows, outputs, inputs]);
        let dy_t = transpose(dy, [rows, outputs]);
        let ([mut added, mut grad_low, mut grad_a, mut grad_b], mut start) =
            ([const { Vec::<Real>::new() }; 4], 0);
        for (part, &len) in self.parts.iter().enumerate().filter(|_| rank > 0) {
            let (a, b, dy_t) = (
                row(a, rank * inputs, part),
                &b[start * rank..][..len * rank],
                &dy_t[start * rows..][..len * rows],
            );
            let low_t = scaled(product(a, &transpose(x, [rows, inputs]), [rank, inputs, rows]));
            let grad_low_t = scaled(product(&transpose(b, [len, rank]), dy_t, [rank, len, rows]));
            added.extend(product(b, &low_t, [len, rank, rows]));
            grad_a.extend(product(&grad_low_t, x, [rank, rows, inputs]));
            grad_b.extend(product(dy_t, &transpose(&low_t, [rank, rows]), [len, rows, rank]));
            grad_low.extend(grad_low_t);
            start += len;
        }
        if rank > 0 {
            let ranks = rank * self.parts.len();
            out = plus(out, transpose(&added, [outputs, rows]));
            grad_x = plus(grad_x, product(&transpose(&grad_low, [ranks, rows]), a, [rows, ranks, inputs]));
        }
        [out, grad_x, product(&dy_t, x, [outputs, rows, inputs]), grad_a, grad_b]
    }
}

impl Case for Adapted {
    /// `x`, the weight, the bias, A, B and the groups. Those that are not used are empty.
    fn operands(&self) -> Vec<Operand> {
        let (stack, outputs) = (Vec::from_iter(self.sizes.iter().map(Vec::len)), self.outputs());
        let parameter = |is_trained: bool, shape: &[usize]| Operand {
            differentiable: is_trained,
            main_grad: self.main_grads.then_some(MAIN_GRAD),
            ..Operand::normal(&[&stack, shape].concat(), self.dtype)
        };
        vec![
            Operand::normal(&[self.rows, self.inputs], self.dtype),
            parameter(!self.frozen, &[outputs, self.inputs]),
            parameter(self.bias, &[usize::from(self.bias) * outputs]),
            parameter(self.rank > 0, &[self.parts.len() * self.rank, self.inputs]),
            parameter(self.rank > 0, &[outputs, self.rank]),
            Operand::listed(self.sizes.iter().flatten().map(|&size| size as i64).collect(), DType::I32),
        ]
    }

    fn run(&self, inputs: &[Var]) -> Result<Vec<Var>> {
        let [x, weight, bias, a, b, sizes] = std::array::from_fn(|index| inputs[index].clone());
        let adapter = (self.rank > 0).then(|| LowRank { a, b, scale: SCALE, parts: self.parts.clone() });
        let layer = Linear { weight, bias: self.bias.then_some(bias), adapter };
        Ok(vec![x.linear_with(&layer, self.sizes.as_ref().map(|_| Groups::Counts(sizes.value())))?])
    }

    fn reference(&self, inputs: &[Vec<Real>], upstream: &[Vec<Real>]) -> Expected {
        let (sizes, outputs) = (self.sizes.clone().unwrap_or(vec![self.rows]), self.outputs());
        let (mut results, mut start) = ([const { Vec::new() }; 5], 0);
        for (group, &rows) in sizes.iter().enumerate() {
            let [weight, a, b] =
                [1, 3, 4].map(|index| row(&inputs[index], inputs[index].len() / sizes.len(), group));
            let (x, dy) = (
                &inputs[0][start * self.inputs..][..rows * self.inputs],
                &upstream[0][start * outputs..][..rows * outputs],
            );
            results
                .iter_mut()
                .zip(self.group([x, dy, weight, a, b], rows))
                .for_each(|(all, own)| all.extend(own));
            start += rows;
        }
        let [mut out, mut grad_x, weight, a, b] = results;
        for (sum, &bias) in out.iter_mut().zip(inputs[2].iter().cycle()) {
            *sum = *sum + if self.rank > 0 { bias.rounded(self.dtype) } else { bias };
        }
        out.resize(upstream[0].len(), Real::default());
        grad_x.resize(inputs[0].len(), Real::default());
        // Without groups, what goes into a main gradient is never rounded to 16 bits.
        let parameter = |sums| {
            let sums =
                rounded(sums, if self.main_grads && self.sizes.is_none() { DType::F32 } else { self.dtype });
            let start = Real::exact(if self.main_grads { MAIN_GRAD } else { 0.0 });
            rounded(sums.into_iter().map(|sum| sum + start), DType::F32)
        };
        let parameters =
            [weight, column_sums(&upstream[0], inputs[2].len(), DType::F32), a, b].map(parameter);
        Expected {
            outputs: vec![rounded(out, self.dtype)],
            grads: [rounded(grad_x, self.dtype)].into_iter().chain(parameters).collect(),
        }
    }

    fn window(&self, at: f64) -> Option<Window> {
        let rows = part(self.rows, 3, at);
        self.sizes.is_none().then(|| Window {
            case: Box::new(Adapted { rows: rows.len(), ..self.clone() }),
            inputs: [vec![rows.clone()]].into_iter().chain(vec![Vec::new(); 5]).collect(),
            outputs: vec![Some(vec![rows])],
        })
    }
}
