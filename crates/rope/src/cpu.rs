use std::ops::Range;

use backfuse_cpu::{
    Floats, FloatsMut,
    parallel::{self, if_wanted},
    simd::{self, Kernel, READ_AHEAD, Simd, Stores, Vectors},
};
use backfuse_norm::parts::{Kind, Normaliser, Row, group_height};
use backfuse_tensor::{Context, Reader, Result, Tensor, Walk};

use crate::{
    Pairing,
    plan::{LARGEST_HEAD, Plan, Turn},
};

pub fn run(ctx: &Context, plan: &Plan, turn: &Turn, direction: f32) -> Result<Option<Tensor>> {
    let (heads, size, bytes) = (turn.heads(), plan.size, plan.dtype.size());
    let height = if turn.sums_weight { group_height(heads, size) } else { parallel::rows_per_task(size) };
    let partial = turn.partial(ctx, heads.div_ceil(height))?;
    let tensors =
        [&turn.input, turn.upstream.as_ref().unwrap_or(&turn.input), &turn.angles[0], &turn.angles[1]];
    let walk = Walk::new(&turn.input.shape()[..3], tensors.map(|tensor| &tensor.strides()[..3]));
    let readers = [tensors[0].read()?, tensors[1].read()?, tensors[2].read()?, tensors[3].read()?];
    let weight = turn.weight.as_ref().map(Tensor::read).transpose()?;
    let (inputs, weight) = (readers.each_ref().map(Reader::floats), weight.as_ref().map(Reader::floats));
    let norm = plan.norm.map(|formula| Normaliser { formula, weight, bias: None, ahead: READ_AHEAD });
    // Streaming pays only if each part of a head fills whole cache lines.
    let fills_lines = ((plan.rotary / 2 | size) * bytes).is_multiple_of(64);
    let stores = if fills_lines { Stores::for_output(2 * turn.input.bytes()) } else { Stores::Cached };

    let mut out = turn.out.as_ref().map(Tensor::write).transpose()?;
    let mut sums = partial.as_ref().map(Tensor::write).transpose()?;
    let outs = if_wanted(out.as_mut().map(|out| out.floats().chunks(height * size)));
    let groups = if_wanted(sums.as_mut().map(|sums| sums.elements().chunks_mut(size)));
    let tasks = (0..heads).step_by(height).zip(outs.zip(groups));
    parallel::for_each(parallel::workers(heads * size), tasks, |(first, (out, sums))| {
        let heads = first..heads.min(first + height);
        simd::run(stores, Task { plan, norm, direction, walk: &walk, heads, inputs, out, sums });
    });
    drop(sums);
    Ok(partial)
}

struct Task<'a> {
    plan: &'a Plan,
    norm: Option<Normaliser<'a>>,
    direction: f32,
    walk: &'a Walk<4>,
    heads: Range<usize>,
    /// The input, the upstream gradient, the cosines and the sines.
    inputs: [Floats<'a>; 4],
    out: Option<FloatsMut<'a>>,
    sums: Option<&'a mut [f32]>,
}

/// One head between the norm and the rotation.
#[repr(align(64))]
struct Scratch([u8; 4 * LARGEST_HEAD]);

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let Plan { size, rotary, pairing, dtype, .. } = *self.plan;
        let (steps, direction, mut sums) = (self.walk.steps(), self.direction, [self.sums, None]);
        sums.iter_mut().flatten().for_each(|sums| sums.fill(0.0));
        let (mut outs, mut scratch) = (self.out.map(|out| out.chunks(size)), Scratch([0; _]));
        let mut between = FloatsMut::new(&mut scratch.0, dtype);
        for (starts, len) in self.walk.runs(self.heads) {
            for index in 0..len {
                let at = |input: usize| starts[input] + index * steps[input];
                let (x, out) =
                    (self.inputs[0].slice(at(0)..at(0) + size), outs.as_mut().and_then(Iterator::next));
                let angles = [self.inputs[2].skip(at(2)), self.inputs[3].skip(at(3))];
                let rotation = Rotation { pairs: rotary / 2, pairing, angles, direction };
                let Some(mut norm) = self.norm else {
                    rotation.apply(vectors, x, out.expect("a rotation has no other result"));
                    continue;
                };
                norm.formula.kind = Kind::Rms;
                if direction > 0.0 {
                    let outputs = [Some(between.slice(0..size)), None];
                    norm.forward(vectors.cached(), Row { x, side: x, outputs });
                    rotation.apply(vectors, between.read(), out.expect("forward has no other result"));
                } else {
                    rotation.apply(vectors.cached(), self.inputs[1].skip(at(1)), between.slice(0..size));
                    norm.backward(
                        vectors,
                        Row { x, side: x, outputs: [out, None] },
                        between.read(),
                        &mut sums,
                    );
                }
            }
        }
    }
}

struct Rotation<'a> {
    pairs: usize,
    pairing: Pairing,
    angles: [Floats<'a>; 2],
    direction: f32,
}

impl Rotation<'_> {
    #[inline(always)]
    fn apply<S: Simd>(&self, vectors: Vectors<S>, head: Floats<'_>, mut out: FloatsMut<'_>) {
        let (pairs, size, is_half) = (self.pairs, out.read().count(), self.pairing == Pairing::Half);
        vectors.blocks(
            pairs,
            #[inline(always)]
            |block| {
                let places = if is_half { [block, block.moved(pairs)] } else { block.members() };
                places[0].prefetch(head, READ_AHEAD);
                places[1].prefetch(head, READ_AHEAD);
                let [first, second] = if is_half {
                    [places[0].load(head), places[1].load(head)]
                } else {
                    block.load_pairs(head)
                };
                let (cos, sin) = (block.load(self.angles[0]), block.load(self.angles[1]) * self.direction);
                let turned = [first * cos - second * sin, first.mul_add(sin, second * cos)];
                if is_half {
                    places[0].emit(&mut out, turned[0]);
                    places[1].emit(&mut out, turned[1]);
                } else {
                    block.emit_pairs(&mut out, turned);
                }
            },
        );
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
}
