use std::ops::Range;

use backfuse_cpu::{
    Floats, FloatsMut,
    parallel::{self, TASK_ELEMENTS},
    simd::{self, Block, Kernel, READ_AHEAD, Simd, Stores, Vectors, Wide},
    transpose::{BAND, columns_into_rows},
};
use backfuse_tensor::{Reader, Result, Tensor, Walk, Writer};

use super::{Formula, Map, When, transposes};

#[inline]
pub(super) fn run(map: &Map<'_>, mut out: Writer<'_>) -> Result<()> {
    let (tensor, [a, b]) = (out.tensor(), map.operands);
    let count = tensor.numel();
    let copies_bits = map.copies_bits(tensor);
    let (a, b) = (a.map(Tensor::read).transpose()?, b.map(Tensor::read).transpose()?);
    let operands = [a.as_ref().map(Reader::floats), b.as_ref().map(Reader::floats)];
    if count == 0 || map.when == When::UnlessOne && operands[1].is_some_and(|b| b.get(0) == 1.0) {
        return Ok(());
    }
    // For a small tensor, planning a walk or loading the functions' constants would cost more than the arithmetic.
    let is_linear = matches!(
        map.formula,
        Formula::Constant | Formula::Copy | Formula::Scale | Formula::Add | Formula::Mul
    );
    if count <= TASK_ELEMENTS && is_linear && !copies_bits && map.is_flat(tensor) {
        simd::run(Stores::Cached, &mut Flat { map, out: out.floats(), operands: &operands });
    } else {
        run_walk(map, &map.walk(tensor)?, &mut out, &operands, copies_bits);
    }
    Ok(())
}

#[inline(never)]
fn run_walk(map: &Map<'_>, walk: &Walk<3>, out: &mut Writer<'_>, operands: &Operands<'_>, copies_bits: bool) {
    let (count, dtype) = (walk.count(), out.tensor().dtype());
    let (size, updates) = (dtype.size(), map.formula != Formula::Constant && operands[0].is_none());
    let stores = if updates { Stores::Cached } else { Stores::for_output(count * size) };

    // The walk follows `out`'s addresses, so each range of elements owns a range of its memory.
    let (mut rest, mut base) = (out.bytes(), 0);
    let each = match copies_bits && transposes(walk) {
        true => TASK_ELEMENTS.next_multiple_of(walk.axes()[0].0.saturating_mul(BAND)),
        false => TASK_ELEMENTS,
    };
    let tasks = (0..count).step_by(each).map(|start| {
        let elements = start..count.min(start + each);
        let next = (elements.end < count).then(|| walk.runs(elements.end..count).next()).flatten();
        let len = next.map_or(rest.len(), |([next, ..], _)| (next - base) * size);
        let task = (elements, base, rest.split_off_mut(..len).unwrap_or_default());
        base += len / size;
        task
    });
    parallel::for_each(parallel::workers(count), tasks, |(elements, base, out)| match operands[0] {
        Some(a) if copies_bits => match size {
            2 => copy_bits::<2>(walk, elements, base, out, a.bytes()),
            4 => copy_bits::<4>(walk, elements, base, out, a.bytes()),
            _ => copy_bits::<8>(walk, elements, base, out, a.bytes()),
        },
        _ => simd::run(stores, Task { map, walk, elements, base, out: FloatsMut::new(out, dtype), operands }),
    });
}

fn copy_bits<const SIZE: usize>(
    walk: &Walk<3>,
    elements: Range<usize>,
    base: usize,
    out: &mut [u8],
    input: &[u8],
) {
    let (out, input) = (out.as_chunks_mut::<SIZE>().0, input.as_chunks::<SIZE>().0);
    if transposes(walk) {
        let &[(cols, [_, step, _]), (all_rows, [pitch, ..]), ..] = walk.axes() else { unreachable!() };
        let (mut row, end) = (elements.start / cols, elements.end / cols);
        while row < end {
            let ([to, from, _], _) = walk.runs(row * cols..elements.end).next().expect("a row");
            let rows = BAND.min(end - row).min(all_rows - row % all_rows);
            columns_into_rows((&mut out[to - base..], pitch), (&input[from..], step), [rows, cols]);
            row += rows;
        }
        return;
    }
    for ([to, from, _], len) in walk.runs(elements) {
        let (out, input) = (&mut out[to - base..], &input[from..]);
        match walk.steps() {
            [1, 1, _] => out[..len].copy_from_slice(&input[..len]),
            [1, 0, _] => out[..len].fill(input[0]),
            [out_step, step, _] => (0..len).for_each(|at| out[at * out_step] = input[at * step]),
        }
    }
}

type Operands<'a> = [Option<Floats<'a>>; 2];

struct Flat<'a> {
    map: &'a Map<'a>,
    out: FloatsMut<'a>,
    operands: &'a Operands<'a>,
}

// By reference, which is passed in a register.
impl Kernel for &mut Flat<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let len = self.out.read().count();
        apply::<S, true>(vectors, self.map, self.out.slice(0..len), *self.operands, len, [1; 3]);
    }
}

struct Task<'a> {
    map: &'a Map<'a>,
    walk: &'a Walk<3>,
    elements: Range<usize>,
    /// The offset at which `out` starts.
    base: usize,
    out: FloatsMut<'a>,
    operands: &'a Operands<'a>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let steps = self.walk.steps();
        for ([to, a, b], len) in self.walk.runs(self.elements) {
            let out = self.out.slice(to - self.base..to - self.base + (len - 1) * steps[0] + 1);
            let operands = [self.operands[0].map(|all| all.skip(a)), self.operands[1].map(|all| all.skip(b))];
            apply::<S, false>(vectors, self.map, out, operands, len, steps);
        }
    }
}

/// The formula along one run of `len` elements.
#[inline(always)]
fn apply<S: Simd, const ONLY_LINEAR: bool>(
    vectors: Vectors<S>,
    &Map { formula, constants, .. }: &Map<'_>,
    mut out: FloatsMut<'_>,
    [a, b]: Operands<'_>,
    len: usize,
    [out_step, a_step, b_step]: [usize; 3],
) {
    vectors.blocks_after(
        vectors.unaligned_head(out.read()),
        len,
        #[inline(always)]
        |block| {
            let mut value = vectors.splat(constants[0]);
            if formula != Formula::Constant {
                let a = gather(vectors, block, a.unwrap_or(out.read()), a_step);
                let b = if formula >= Formula::Add {
                    gather(vectors, block, b.unwrap_or(out.read()), b_step)
                } else {
                    a
                };
                value = match formula {
                    Formula::Copy => a,
                    Formula::Scale => a * value,
                    Formula::Add => a + b,
                    Formula::Mul => a * b,
                    _ if ONLY_LINEAR => unreachable!("the caller checks the formula"),
                    _ => evaluate(vectors, formula, constants, a, b),
                };
            }
            if out_step == 1 {
                block.emit(&mut out, value);
            } else {
                let mut lanes = [0.0; 32];
                vectors.block(0).keep(&mut lanes, value);
                scatter(&lanes[..block.len], &mut out, block.start, out_step);
            }
        },
    );
}

#[inline(always)]
fn evaluate<S: Simd>(
    vectors: Vectors<S>,
    formula: Formula,
    [low, high]: [f32; 2],
    a: Wide<S>,
    b: Wide<S>,
) -> Wide<S> {
    let (zero, one, high) = (vectors.splat(0.0), vectors.splat(1.0), vectors.splat(high));
    match formula {
        Formula::Exp => a.exp(),
        Formula::Log => a.ln(),
        Formula::Tanh => a.tanh(),
        Formula::Clamp => a.if_below(low, vectors.splat(low), high.if_less(a, high, a)),
        Formula::ClampBackward => a.if_below(low, zero, high.if_less(a, zero, b)),
        Formula::Sub => a - b,
        Formula::Div => a / b,
        Formula::Minimum => a.if_less(b, a, a.if_equal(a, b, a)),
        Formula::MinimumSlope => a.if_equal(b, vectors.splat(0.5), b.if_less(a, zero, one)),
        _ => {
            // At most 1, so nothing overflows.
            let decay = (a.abs() * if formula == Formula::TanhBackward { -2.0 } else { -1.0 }).exp();
            let larger = one / (decay + 1.0);
            match formula {
                Formula::Sigmoid => a.if_below(0.0, decay * larger, larger),
                Formula::LogSigmoid => a.if_below(0.0, a, zero) - decay.ln_1p_near_zero(),
                Formula::LogSigmoidBackward => b * a.if_below(0.0, larger, decay * larger),
                Formula::SigmoidBackward => b * (decay * larger * larger),
                _ => b * (decay * larger * larger * 4.0),
            }
        }
    }
}

#[inline(always)]
fn gather<S: Simd>(vectors: Vectors<S>, block: Block<S>, run: Floats<'_>, step: usize) -> Wide<S> {
    match step {
        1 => {
            block.prefetch(run, READ_AHEAD);
            block.load(run)
        }
        0 => vectors.splat(run.get(0)),
        _ => vectors.block(0).load(&gather_lanes(run.skip(block.start * step), block.len, step)[..]),
    }
}

#[inline(never)]
fn gather_lanes(run: Floats<'_>, len: usize, step: usize) -> [f32; 32] {
    std::array::from_fn(|lane| if lane < len { run.get(lane * step) } else { 0.0 })
}

#[inline(never)]
fn scatter(lanes: &[f32], run: &mut FloatsMut<'_>, start: usize, step: usize) {
    lanes.iter().enumerate().for_each(|(lane, &value)| run.set((start + lane) * step, value));
}
