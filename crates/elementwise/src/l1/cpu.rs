use backfuse_cpu::{
    Floats, FloatsMut,
    parallel::{self, TASK_ELEMENTS, if_wanted},
    simd::{self, Kernel, READ_AHEAD, Simd, Stores, Vectors},
};
use backfuse_tensor::{Reader, Result, Tensor};

use super::{PART, Pass};

pub(super) fn run(pass: &Pass) -> Result<()> {
    let (count, inputs) = (pass.inputs[0].numel(), [pass.inputs[0].read()?, pass.inputs[1].read()?]);
    let upstream = pass.upstream.as_ref().map(Tensor::read).transpose()?;
    let [first, second] =
        pass.outputs.each_ref().map(|output| output.as_ref().map(Tensor::write).transpose());
    let (mut outputs, mut sums) = ([first?, second?], pass.sums.as_ref().map(Tensor::write).transpose()?);
    let [first, second] = outputs
        .each_mut()
        .map(|output| if_wanted(output.as_mut().map(|all| all.floats().chunks(TASK_ELEMENTS))));
    let sums = if_wanted(sums.as_mut().map(|sums| sums.elements().chunks_mut(TASK_ELEMENTS / PART)));
    let tasks = (0..count).step_by(TASK_ELEMENTS).zip(first.zip(second).zip(sums));
    parallel::for_each(parallel::workers(2 * count), tasks, |(start, (outputs, sums))| {
        let own = |all: &'_ Floats<'_>| {
            if all.count() == count { start..count.min(start + TASK_ELEMENTS) } else { 0..1 }
        };
        let inputs = inputs.each_ref().map(Reader::floats).map(|all| all.slice(own(&all)));
        let upstream = upstream.as_ref().map(Reader::floats).map(|all| all.slice(own(&all)));
        let task = Task { inputs, upstream, divisor: pass.divisor, outputs: outputs.into(), sums };
        simd::run(Stores::for_output(pass.inputs[0].bytes()), task);
    });
    Ok(())
}

struct Task<'a> {
    inputs: [Floats<'a>; 2],
    upstream: Option<Floats<'a>>,
    divisor: f32,
    outputs: [Option<FloatsMut<'a>>; 2],
    sums: Option<&'a mut [f32]>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, vectors: Vectors<S>) {
        let ([input, target], zero) = (self.inputs, vectors.splat(0.0));
        let common = self.upstream.filter(|all| all.count() == 1).map(|all| all.get(0) / self.divisor);
        for start in (0..input.count()).step_by(PART) {
            let mut total = zero;
            vectors.blocks(
                PART.min(input.count() - start),
                #[inline(always)]
                |block| {
                    let block = block.moved(start);
                    block.prefetch(input, READ_AHEAD);
                    block.prefetch(target, READ_AHEAD);
                    let difference = block.load(input) - block.load(target);
                    let mut value = difference.abs();
                    total += value;
                    if let Some(upstream) = self.upstream {
                        let sign =
                            zero.if_less(difference, zero + 1.0, difference.if_below(0.0, zero - 1.0, zero));
                        value = if let Some(common) = common {
                            sign * common
                        } else {
                            sign * block.load(upstream)
                        };
                    }
                    if let Some(out) = &mut self.outputs[0] {
                        block.emit(out, value);
                    }
                    if let Some(out) = &mut self.outputs[1] {
                        block.emit(out, value * -1.0);
                    }
                },
            );
            if let Some(sums) = &mut self.sums {
                sums[start / PART] = total.sum();
            }
        }
    }
}
