use backfuse_cpu::{
    Floats, FloatsMut, parallel,
    simd::{self, Kernel, READ_AHEAD, Simd, Stores, Vectors},
};
use backfuse_tensor::{Result, Tensor, Walk};

use crate::Turn;

pub fn rotate(Turn { input, out }: &Turn, [cos, sin]: &[Tensor; 2], direction: f32) -> Result<()> {
    // Heads are visited in the order of `out`'s memory.
    let order = if out.is_contiguous() { [0, 1, 2] } else { [0, 2, 1] };
    let strides = |tensor: &Tensor| {
        tensor.layout().broadcast_to(out.shape()).map(|layout| order.map(|axis| layout.strides()[axis]))
    };
    let walk =
        Walk::new(&order.map(|axis| out.shape()[axis]), [&strides(input)?, &strides(cos)?, &strides(sin)?]);
    let (size, readers, mut heads) =
        (out.shape()[3], [input.read()?, cos.read()?, sin.read()?], out.write()?);
    let per_task = parallel::rows_per_task(size);
    // Streaming pays only if each half of a head fills whole cache lines.
    let stores = if (size * out.dtype().size()).is_multiple_of(128) {
        Stores::for_output(2 * out.bytes())
    } else {
        Stores::Cached
    };
    parallel::for_each(
        parallel::workers(out.numel()),
        heads.floats().chunks(per_task * size).enumerate(),
        |(task, out)| {
            let inputs = readers.each_ref().map(|reader| reader.floats());
            simd::run(stores, Task { walk: &walk, first: task * per_task, size, inputs, out, direction });
        },
    );
    Ok(())
}

struct Task<'a> {
    walk: &'a Walk<3>,
    first: usize,
    size: usize,
    /// The heads, the cosines and the sines.
    inputs: [Floats<'a>; 3],
    out: FloatsMut<'a>,
    direction: f32,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, vectors: Vectors<S>) {
        let ([input, cos, sin], half, steps) = (self.inputs, self.size / 2, self.walk.steps());
        let mut heads = self.out.chunks(self.size);
        for (starts, len) in self.walk.runs(self.first..self.first + heads.len()) {
            for (index, out) in (0..len).zip(&mut heads) {
                let (head, (mut new_first, mut new_second)) =
                    (input.skip(starts[0] + index * steps[0]), out.split_at(half));
                let (cos, sin) =
                    (cos.skip(starts[1] + index * steps[1]), sin.skip(starts[2] + index * steps[2]));
                vectors.blocks(
                    half,
                    #[inline(always)]
                    |block| {
                        block.prefetch(head, READ_AHEAD);
                        block.prefetch(head.skip(half), READ_AHEAD);
                        let (first, second) = (block.load(head), block.load(head.skip(half)));
                        let (cos, sin) = (block.load(cos), block.load(sin) * self.direction);
                        block.emit(&mut new_first, first * cos - second * sin);
                        block.emit(&mut new_second, first.mul_add(sin, second * cos));
                    },
                );
            }
        }
    }
}
