use std::ops::Range;

use backfuse_cpu::{
    Floats, FloatsMut,
    parallel::{self, if_wanted},
    simd::{self, Block, READ_AHEAD, Simd, Stores, TypedKernel, Vectors},
};
use backfuse_norm::parts::{Kind, Normaliser, Row, group_height, widened};
use backfuse_tensor::{Context, DType, Reader, Result, Tensor, Walk};

use crate::{
    Pairing,
    plan::{LARGEST_HEAD, Plan, Turn},
};

const HEADS_AHEAD: usize = 16;

pub fn run(ctx: &Context, plan: &Plan, turn: &Turn, direction: f32) -> Result<Option<Tensor>> {
    let (heads, size) = (turn.heads(), plan.size);
    let height = if turn.sums_weight { group_height(heads, size) } else { parallel::rows_per_task(size) };
    let partial = turn.partial(ctx, heads.div_ceil(height))?;
    // In place, the input is read through `out`.
    let input = if turn.in_place { &turn.angles[0] } else { &turn.input };
    let tensors = [input, turn.upstream.as_ref().unwrap_or(input), &turn.angles[0], &turn.angles[1]];
    let walk = Walk::new(&turn.input.shape()[..3], tensors.map(|tensor| &tensor.strides()[..3]));
    let readers = [tensors[0].read()?, tensors[1].read()?, tensors[2].read()?, tensors[3].read()?];
    let gains = plan.norm.map(|norm| widened(ctx, turn.weight.as_ref(), norm.offset, size)).transpose()?;
    let (inputs, gains) =
        (readers.each_ref().map(Reader::floats), gains.as_ref().map(Tensor::read).transpose()?);
    let norm = plan.norm.zip(gains.as_ref()).map(|(formula, gains)| Normaliser {
        formula,
        gains: gains.elements(),
        bias: &[],
        ahead: READ_AHEAD,
    });
    let stores = if turn.in_place { Stores::Cached } else { Stores::for_output(2 * turn.input.bytes()) };
    let fills_lines = (((plan.rotary / 2) | size) * plan.dtype.size()).is_multiple_of(64);
    let is_staged = stores == Stores::Streaming && !fills_lines;

    let mut out = turn.out.as_ref().map(Tensor::write).transpose()?;
    let mut sums = partial.as_ref().map(Tensor::write).transpose()?;
    let outs = if_wanted(out.as_mut().map(|out| out.floats().chunks(height * size)));
    let groups = if_wanted(sums.as_mut().map(|sums| sums.elements().chunks_mut(size)));
    let tasks = (0..heads).step_by(height).zip(outs.zip(groups));
    parallel::for_each(parallel::workers(heads * size), tasks, |(first, (out, sums))| {
        let heads = first..heads.min(first + height);
        let job = Job { plan, norm, direction, in_place: turn.in_place, walk: &walk, inputs };
        let task = Task { job, heads, is_staged, out, sums };
        match norm {
            None => simd::run_typed(stores, plan.dtype, InMode::<ROTATE>(task)),
            Some(_) if direction > 0.0 => simd::run_typed(stores, plan.dtype, InMode::<NORM_FIRST>(task)),
            Some(_) => simd::run_typed(stores, plan.dtype, InMode::<NORM_BACKWARD>(task)),
        }
    });
    drop(sums);
    Ok(partial)
}

/// What is the same for every head.
#[derive(Clone, Copy)]
struct Job<'a> {
    plan: &'a Plan,
    norm: Option<Normaliser<'a>>,
    direction: f32,
    in_place: bool,
    walk: &'a Walk<4>,
    /// The input, the upstream gradient, the cosines and the sines.
    inputs: [Floats<'a>; 4],
}

struct Task<'a> {
    job: Job<'a>,
    heads: Range<usize>,
    /// Streaming pays only for whole cache lines, so heads whose parts do not fill them are gathered first.
    is_staged: bool,
    out: Option<FloatsMut<'a>>,
    sums: Option<&'a mut [f32]>,
}

/// A task in one of the modes below. One function for all three would take minutes to compile.
struct InMode<'a, const MODE: u8>(Task<'a>);

const ROTATE: u8 = 0;
const NORM_FIRST: u8 = 1;
const NORM_BACKWARD: u8 = 2;

/// Room for the largest head.
#[repr(align(64))]
struct Scratch([u8; 4 * LARGEST_HEAD]);

impl<const MODE: u8> TypedKernel for InMode<'_, MODE> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>, dtype: DType) {
        let Task { job, heads: all, is_staged, out: mut whole, sums } = self.0;
        let (size, mut sums) = (job.plan.size, [sums, None]);
        sums.iter_mut().flatten().for_each(|sums| sums.fill(0.0));
        let [mut between, mut staged] = [Scratch([0; _]), Scratch([0; _])];
        let batch = if is_staged { LARGEST_HEAD / size } else { all.len() };
        for first in all.clone().step_by(batch) {
            let heads = first..all.end.min(first + batch);
            let (start, len) = ((first - all.start) * size, heads.len() * size);
            let mut out = whole.as_mut().map(|out| out.slice(start..start + len));
            let mut staged = FloatsMut::new(&mut staged.0, dtype);
            let (inner, to) = match is_staged {
                true => (vectors.cached(), out.is_some().then(|| staged.slice(0..len))),
                false => (vectors, out.take()),
            };
            job.run::<S, MODE>(inner, heads, to, FloatsMut::new(&mut between.0, dtype), &mut sums);
            if let Some(out) = &mut out {
                vectors.convert(staged.read(), 1.0, &mut out.slice(0..len).fixed(dtype, len));
            }
        }
    }
}

impl Job<'_> {
    /// `between` holds one head between the norm and the rotation, or while it is overwritten.
    #[inline(always)]
    fn run<S: Simd, const MODE: u8>(
        self,
        vectors: Vectors<S>,
        heads: Range<usize>,
        out: Option<FloatsMut<'_>>,
        mut between: FloatsMut<'_>,
        sums: &mut [Option<&mut [f32]>; 2],
    ) {
        let (&Plan { size, rotary, pairing, .. }, dtype) = (self.plan, between.read().dtype());
        let (steps, direction, mut outs) =
            (self.walk.steps(), self.direction, out.map(|out| out.chunks(size)));
        for (starts, len) in self.walk.runs(heads) {
            for index in 0..len {
                let own = |input: usize| self.inputs[input].skip(starts[input] + index * steps[input]);
                let (x, out) = (own(0), outs.as_mut().and_then(Iterator::next));
                let rotation = Rotation {
                    dtype,
                    size: if self.in_place { rotary } else { size },
                    pairs: rotary / 2,
                    pairing,
                    angles: [own(2), own(3)],
                    direction,
                };
                if const { MODE == ROTATE } {
                    let out = out.expect("a rotation has no other result");
                    if self.in_place {
                        vectors.blocks(
                            rotary,
                            #[inline(always)]
                            |block| {
                                block.prefetch(out.read(), HEADS_AHEAD * size * dtype.size());
                                block.store(&mut between, block.load(out.read()));
                            },
                        );
                    }
                    rotation.apply(vectors, if self.in_place { between.read() } else { x }, out);
                    continue;
                }
                let norm = self.norm.expect("the mode has a norm").fixed::<{ Kind::Rms as usize }>(dtype);
                if const { MODE == NORM_FIRST } {
                    let outputs = [Some(between.slice(0..size)), None];
                    norm.forward(vectors.cached(), Row { x, side: x, outputs });
                    rotation.apply(vectors, between.read(), out.expect("forward has no other result"));
                } else {
                    rotation.apply(vectors.cached(), own(1), between.slice(0..size));
                    norm.backward(vectors, Row { x, side: x, outputs: [out, None] }, between.read(), sums);
                }
            }
        }
    }
}

struct Rotation<'a> {
    dtype: DType,
    size: usize,
    pairs: usize,
    pairing: Pairing,
    angles: [Floats<'a>; 2],
    direction: f32,
}

impl Rotation<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, vectors: Vectors<S>, head: Floats<'_>, out: FloatsMut<'_>) {
        let Rotation { dtype, size, pairs, .. } = *self;
        let (head, mut out, lanes) = (head.fixed(dtype, size), out.fixed(dtype, size), Vectors::<S>::LANES);
        if pairs >= lanes {
            // A last block that overlaps the one before is quicker than a masked one.
            for start in (0..pairs).step_by(lanes) {
                self.turn(vectors.block(start.min(pairs - lanes)), head, &mut out);
            }
        } else {
            vectors.blocks(
                pairs % lanes,
                #[inline(always)]
                |block| self.turn(block, head, &mut out),
            );
        }
        vectors.blocks(
            size - 2 * pairs,
            #[inline(always)]
            |block| {
                let block = block.moved(2 * pairs);
                block.prefetch(head, READ_AHEAD);
                block.emit(&mut out, block.load(head));
            },
        );
    }

    #[inline(always)]
    fn turn<S: Simd>(&self, block: Block<S>, head: Floats<'_>, out: &mut FloatsMut<'_>) {
        let is_half = self.pairing == Pairing::Half;
        let places = if is_half { [block, block.moved(self.pairs)] } else { block.members() };
        places[0].prefetch(head, READ_AHEAD);
        places[1].prefetch(head, READ_AHEAD);
        let [first, second] =
            if is_half { [places[0].load(head), places[1].load(head)] } else { block.load_pairs(head) };
        let (cos, sin) = (block.load(self.angles[0]), block.load(self.angles[1]) * self.direction);
        let turned = [first * cos - second * sin, first.mul_add(sin, second * cos)];
        if is_half {
            places[0].emit(out, turned[0]);
            places[1].emit(out, turned[1]);
        } else {
            block.emit_pairs(out, turned);
        }
    }
}
