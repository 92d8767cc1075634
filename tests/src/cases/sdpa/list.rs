//! Which cases of attention are checked and timed.

use std::sync::Arc;

use backfuse::{Causal, DType, Device, Dropout, SdpaOptions, Window};
use proptest::{collection::vec, option, prelude::*, sample::select};

use super::{
    super::{size, width},
    Sdpa,
};
use crate::{
    Benchmark, Case, Op,
    case::{all, shared},
};

const CAUSAL: [Causal; 3] = [Causal::No, Causal::TopLeft, Causal::BottomRight];

pub const OP: Op = Op {
    name: "sdpa",
    cases,
    arbitrary: |dtype| arbitrary(dtype).prop_map(shared).boxed(),
    large: |device| {
        if device == Device::Cpu {
            return Vec::new();
        }
        let long = Sdpa::causal([3, 16, 4, 3000, 64], DType::Bf16);
        all([
            Sdpa::causal([4100, 32, 8, 256, 128], DType::Bf16),
            long.with(|it| it.options.window = Some(Window { before: 700, after: 0 })),
            packed(&long.with(|it| (it.batch, it.queries) = (40, 500))),
        ])
    },
    axes: "batch x heads x key heads x tokens x size",
    shapes: |device| match device {
        Device::Cpu => &[&[1, 8, 8, 1024, 64], &[1, 8, 8, 2048, 128]],
        _ => &[&[4, 32, 8, 4096, 128], &[16, 16, 8, 512, 128], &[8, 9, 3, 2048, 64]],
    },
    benchmark: |shape, dtype| benchmark(shape, dtype, Sdpa::clone),
};

/// An op whose random cases and benchmarks are what `$change` makes of those above.
macro_rules! variant {
    ($name:literal, $change:expr, $cases:expr) => {
        Op {
            name: $name,
            cases: $cases,
            arbitrary: |dtype| arbitrary(dtype).prop_map(|case| shared(($change)(&case))).boxed(),
            large: |_| Vec::new(),
            benchmark: |shape, dtype| benchmark(shape, dtype, $change),
            ..OP
        }
    };
}

const VARIANT_SHAPES: [[usize; 5]; 7] = [
    [1, 2, 1, 200, 72],
    [2, 4, 2, 70, 8],
    [4, 4, 4, 33, 4],
    [8, 4, 4, 4, 8],
    [8, 4, 2, 9, 5],
    [16, 2, 2, 3, 8],
    [16, 4, 4, 5, 4],
];

pub const FULL: Op =
    variant!("sdpa_full", full, |dtype| all(VARIANT_SHAPES.map(|shape| full(&Sdpa::causal(shape, dtype)))));

pub const REPEATABLE: Op = variant!("sdpa_repeatable", repeatable, |dtype| {
    all(VARIANT_SHAPES.map(|shape| repeatable(&Sdpa::causal(shape, dtype))))
});

pub const PACKED: Op = variant!("sdpa_packed", packed, packed_cases);

/// An op that is there to be timed: the cases of `sdpa` check its option.
macro_rules! timed {
    ($name:literal, $change:expr) => {
        Op {
            arbitrary: |dtype| {
                let case = move |tokens| shared(($change)(&Sdpa::causal([1, 2, 1, tokens, 8], dtype)));
                (1..12usize).prop_map(case).boxed()
            },
            ..variant!($name, $change, |_| Vec::new())
        }
    };
}

pub const FULL_REPEATABLE: Op = timed!("sdpa_full_repeatable", |case| repeatable(&full(case)));
pub const WINDOWED: Op = timed!("sdpa_windowed", windowed);
pub const MASKED: Op = timed!("sdpa_masked", |case| masked(case, DType::Bool));
pub const BIASED: Op = timed!("sdpa_biased", |case: &Sdpa| masked(case, case.dtype));
pub const CAPPED: Op = timed!("sdpa_capped", |case: &Sdpa| case.with(|it| it.options.softcap = Some(50.0)));
pub const DROPOUT: Op = timed!("sdpa_dropout", |case: &Sdpa| {
    case.with(|it| it.options.dropout = Some(Dropout { probability: 0.1, seed: 0 }))
});

fn full(case: &Sdpa) -> Sdpa {
    case.with(|it| it.options.causal = Causal::No)
}

fn repeatable(case: &Sdpa) -> Sdpa {
    case.with(|it| it.options.deterministic = true)
}

fn windowed(case: &Sdpa) -> Sdpa {
    case.with(|it| it.options.window = Some(Window { before: case.keys / 4, after: 0 }))
}

/// A mask that the heads share, in place of causality, as transformers passes one.
fn masked(case: &Sdpa, dtype: DType) -> Sdpa {
    full(case).with(|it| it.mask = Some((dtype, 0b0010)))
}

/// The rows of the batch as sequences of 0.1 to 1.7 times their length, with as many scores in all.
fn packed(case: &Sdpa) -> Sdpa {
    let spread =
        Vec::from_iter((0..case.batch).map(|row| 0.1 + 1.6 * (0.3 + 0.618_034 * row as f64).fract()));
    let typical = (spread.iter().map(|share| share * share).sum::<f64>() / case.batch as f64).sqrt();
    let length = |share: &f64| (share / typical * case.queries as f64).round() as usize;
    case.packed(&Vec::from_iter(spread.iter().map(length).map(|tokens| (tokens, tokens))), 0)
}

fn benchmark(shape: &[usize], dtype: DType, change: fn(&Sdpa) -> Sdpa) -> Option<Benchmark> {
    let &[batch, heads, key_heads, tokens, size] = shape else { return None };
    (key_heads > 0 && heads.is_multiple_of(key_heads)).then(|| {
        let case = change(&Sdpa::causal([batch, heads, key_heads, tokens, size], dtype));
        let halves = if case.options.causal == Causal::No { 2 } else { 1 };
        let too_far = case.options.window.map_or(0, |window| tokens - window.before);
        let each_product = batch * heads * (halves * tokens * tokens - too_far * too_far) * size;
        Benchmark {
            bytes: 6 * case.batch * (heads + key_heads) * case.queries * size * dtype.size(),
            flops: 7 * each_product,
            forward_flops: 2 * each_product,
            case: shared(case),
        }
    })
}

/// docs/testing.md picks from these and the packed ones by number, for the race checker.
fn cases(dtype: DType) -> Vec<Arc<dyn Case>> {
    let sizes = [
        [2, 6, 2, 70, 64],
        [1, 2, 1, 321, 128],
        [1, 2, 2, 37, 5],
        [1, 1, 1, 130, 72],
        [1, 2, 1, 67, 256],
        [3, 1, 1, 1, 16],
        [2, 2, 1, 4, 8],
        [1, 258, 2, 3, 4],
        [2, 140, 70, 64, 8],
    ];
    let mut cases = Vec::from(sizes.map(|shape| Sdpa::causal(shape, dtype)));
    let (base, wide) = (Sdpa::causal([2, 2, 1, 33, 32], dtype), Sdpa::causal([1, 2, 1, 300, 8], dtype));
    let window = |before, after| Some(Window { before, after });
    for causal in CAUSAL {
        let lengths = [(33, 33), (150, 41), (3, 200), (70, 300), (5, 0), (0, 5)];
        cases.extend(
            lengths.map(|lengths| {
                base.with(|it| ((it.queries, it.keys), it.options.causal) = (lengths, causal))
            }),
        );
        let windows = [(300, window(40, 7)), (100, window(0, 0)), (420, window(130, usize::MAX))];
        cases.extend(windows.map(|(keys, window)| {
            wide.with(|it| (it.keys, it.options.causal, it.options.window) = (keys, causal, window))
        }));
    }
    cases.push(
        wide.with(|it| (it.group, it.queries, it.keys, it.options.window) = (1, 2100, 2100, window(20, 0))),
    );
    cases.extend([-0.3, 2.0].map(|scale| base.with(|it| it.options.scale = Some(scale))));
    let sizes = [(32, 5), (24, 72), (192, 128), (16, 8), (8, 0)];
    cases.extend(sizes.map(|sizes| base.with(|it| ((it.size, it.value_size), it.queries) = (sizes, 66))));

    let tiled = base.with(|it| (it.queries, it.keys, it.size, it.value_size) = (70, 110, 16, 16));
    let masks = [
        (DType::Bool, 0),
        (DType::Bool, 0b0011),
        (DType::Bool, 0b0110),
        (dtype, 0b0001),
        (DType::F32, 0b1010),
    ];
    cases.extend(masks.map(|mask| full(&tiled).with(|it| it.mask = Some(mask))));
    let (softcap, dropout) = (Some(1.5), Some(Dropout { probability: 0.3, seed: 7 }));
    let everything =
        SdpaOptions { softcap, dropout, window: window(50, 9), causal: Causal::BottomRight, ..tiled.options };
    cases.extend([
        tiled.with(|it| it.options.softcap = softcap),
        tiled.with(|it| it.options.dropout = dropout),
        tiled.with(|it| (it.options, it.mask) = (everything, Some((dtype, 0)))),
    ]);
    // Aligned rows of a mask are read 16 bytes at a time, and wide heads have kernels of their own.
    let aligned = full(&tiled).with(|it| it.keys = 144);
    cases.extend(
        [DType::Bool, dtype, DType::F32].map(|mask| aligned.with(|it| it.mask = Some((mask, 0b0010)))),
    );
    let widest = aligned.with(|it| (it.batch, it.queries, it.size, it.value_size) = (1, 140, 136, 144));
    cases.push(widest.with(|it| (it.options, it.mask) = (everything, Some((dtype, 0b0010)))));
    all(cases)
}

fn packed_cases(dtype: DType) -> Vec<Arc<dyn Case>> {
    let (lengths, mut cases) =
        ([(0, 0), (200, 200), (1, 1), (0, 9), (70, 140), (9, 0), (150, 30), (0, 0)], Vec::new());
    for (causal, size) in CAUSAL.into_iter().zip([8, 72, 16]) {
        let base = Sdpa::causal([1, 2, 1, 0, size], dtype).with(|it| it.options.causal = causal);
        let windowed = base.with(|it| it.options.window = Some(Window { before: 20, after: 3 }));
        cases.extend([
            base.packed(&lengths, 3),
            windowed.packed(&lengths, 0),
            base.packed(&[(3, 3), (5, 2)], 1),
        ]);
    }
    let base = Sdpa::causal([1, 4, 2, 0, 8], dtype);
    let short = Sdpa::causal([1, 16, 16, 0, 4], dtype);
    cases.extend((2..8).map(|queries| full(&short).packed(&[(4, 4), (queries, 3)], 0)));
    let dropout = Some(Dropout { probability: 0.5, seed: 1 });
    let optioned = base.with(|it| (it.mask, it.options.dropout) = (Some((DType::Bool, 0)), dropout));
    cases.extend([
        base.packed(&[], 2),
        optioned.packed(&[(20, 30), (70, 50)], 2),
        repeatable(&base).packed(&lengths, 1),
    ]);
    all(cases)
}

fn arbitrary(dtype: DType) -> impl Strategy<Value = Sdpa> {
    let sometimes = 0.25;
    let options = (
        select(&CAUSAL[..]),
        option::of(0.05..0.6f32),
        option::weighted(
            sometimes,
            (size(150), size(150)).prop_map(|(before, after)| Window { before, after }),
        ),
        option::weighted(0.1, 0.5..30f32),
        option::weighted(
            0.1,
            (0.0..0.9f32, any::<u64>()).prop_map(|(probability, seed)| Dropout { probability, seed }),
        ),
    );
    let options = options.prop_map(|(causal, scale, window, softcap, dropout)| SdpaOptions {
        causal,
        scale,
        window,
        softcap,
        dropout,
        deterministic: false,
    });
    let extras = (
        option::weighted(sometimes, width(80)),
        option::weighted(0.15, (select(vec![DType::Bool, dtype]), 0..16usize)),
        option::weighted(0.15, vec((size(100), size(100)), 0..4)),
    );
    let shape = (size(2), 1..3usize, 1..4usize, size(140), size(200), width(80));
    (shape, options, extras).prop_map(move |(shape, options, (value_size, mask, lengths))| {
        let (batch, key_heads, group, queries, keys, size) = shape;
        let value_size = if size == 0 { 0 } else { value_size.unwrap_or(size) };
        let case = Sdpa {
            batch,
            key_heads,
            group,
            queries,
            keys,
            size,
            value_size,
            dtype,
            options,
            mask,
            packed: None,
            origin: [0; 3],
        };
        lengths.map(|lengths| case.packed(&lengths, batch)).unwrap_or(case)
    })
}
